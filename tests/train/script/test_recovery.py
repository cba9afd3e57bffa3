"""A script with plain DDP, FSDP2 and HSDP, through real failures."""

import os
import subprocess
import sys

import pytest
import torch

from support.disturbed import ScriptRun
from support.runs import PATIENCE, SCRIPTS

pytestmark = pytest.mark.slow

SCRIPT, STEPS, RANKS = SCRIPTS / "stateful.py", 11, 3


def without_outlast(folder, ranks, *arguments):
    """Runs the script as torchrun would, but with a rendezvous that listens nowhere."""
    shared = {"INIT_METHOD": f"file://{folder}/store", "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": str(ranks), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, SCRIPT, folder / "plain", *map(str, arguments)]
    processes = [
        subprocess.Popen(command, env=os.environ | shared | {"RANK": n, "LOCAL_RANK": n})
        for n in map(str, range(ranks))
    ]
    assert [each.wait(PATIENCE) for each in processes] == [0] * ranks
    return ended(folder / "plain", ranks)


def ended(prefix, ranks):
    return [torch.load(f"{prefix}-{rank}.pt") for rank in range(ranks)]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def without_names(state):
    return {k: v["state"] if k.endswith("_optimizer") else v for k, v in state.items()}


def test_failures_and_a_stop_change_no_bit(tmp_path):
    expected = without_outlast(tmp_path, RANKS, STEPS)
    with ScriptRun(tmp_path / "run", [SCRIPT, tmp_path / "out", STEPS], nodes=RANKS) as run:
        run.disturb()
    for found, plain in zip(ended(tmp_path / "out", RANKS), expected, strict=True):
        assert_same(without_names(found), without_names(plain))
