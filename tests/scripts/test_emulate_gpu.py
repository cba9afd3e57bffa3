"""The emulated GPU itself: what the tests of the GPU path take on trust."""

import pytest

from support.emulator import PROGRAMS, run_emulated

pytestmark = pytest.mark.slow


def test_streams_nccl_and_errors_behave_like_a_gpus(tmp_path):
    ended = run_emulated("python", PROGRAMS / "two_ranks.py", tmp_path / "store")
    assert len(ended.stdout.split()) == 8, ended.stdout + ended.stderr
    assert "somebodys_kernel cannot be computed here. Try --dry." in ended.stderr


def test_a_dry_run_computes_small_tensors_and_leaves_large_ones_zero():
    code = """
import torch
large, small = torch.ones(10**10, device="cuda"), torch.ones(10, device="cuda")
print(torch.cuda.device_count(), large.sum().item(), small.sum().item())
"""
    assert run_emulated("--dry", "--gpus", 3, "python", "-c", code).stdout == "3 0.0 10.0\n"


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "a command is needed"),
        (["--gpus", "0", "true"], "must be from 1 to 64"),
        (["--python", "nowhere", "true"], "--python nowhere: no such program"),
        (["--python", "true", "true"], "has no CUDA build of torch"),
        (["no-such-command"], "no-such-command"),
    ],
)
def test_bad_usage_is_named(arguments, complaint):
    stderr = run_emulated(*arguments, status=2).stderr
    assert complaint in stderr and "Traceback" not in stderr
