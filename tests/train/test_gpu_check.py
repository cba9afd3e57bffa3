import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.emulator import emulated

SCRIPT = Path(__file__).parents[2] / "scripts" / "gpu-check"


def gpu_check(folder, *options, on=(SCRIPT, "--cpu")):
    command = [*on, "--output", folder, *options]
    ended = subprocess.run(command, capture_output=True, text=True)
    record = folder / "record.json"
    results = json.loads(record.read_text())["results"] if record.exists() else []
    return ended, {each["check"]: each["status"] for each in results}


@pytest.mark.slow
def test_every_part_runs_on_a_cpu(tmp_path):
    halves = [["recovery", "replay"], ["standby", "slice", "stock", "gradients", "toy", "health"]]
    statuses = {}
    with ThreadPoolExecutor() as pool:
        checks = [pool.submit(gpu_check, tmp_path / half[0], "--only", *half) for half in halves]
    for ended, found in (check.result() for check in checks):
        assert ended.returncode == 0, ended.stdout + ended.stderr
        statuses |= found
    assert {check for check, status in statuses.items() if status == "pass"} == {
        *("fused attention", "snapshot", "known answer", "gradients", "toy", "resume", "kill"),
        *("stuck stream", "final weights", "forked", "health", "burn-in"),
        *("replay, real", "replay, fixed", "replay, low bit", "replay, again"),
    }
    assert statuses["our layers"] == statuses["stock layers"] == statuses["matmul"] == "figure"


@pytest.mark.slow
def test_a_standby_holds_no_memory_on_the_emulated_gpu(tmp_path):
    ended, statuses = gpu_check(tmp_path, "--only", "standby", on=emulated(SCRIPT))
    assert statuses["standby"] == "pass", ended.stdout
    assert "say nothing of a real GPU" in ended.stdout


def test_it_goes_on_after_a_part_fails(tmp_path):
    ended, statuses = gpu_check(
        tmp_path, "--kernels", "transformer_engine", "--only", "slice", "standby"
    )
    assert ended.returncode == 1
    assert statuses == {"slice": "FAIL", "standby": "skipped", "duration": "figure"}
    assert "needs a GPU. Try train.kernels=torch" in ended.stdout


def test_it_leaves_a_used_folder_alone(tmp_path):
    (tmp_path / "notes").touch()
    ended, statuses = gpu_check(tmp_path)
    assert (ended.returncode, statuses) == (2, {})
    assert "is not empty" in ended.stderr
