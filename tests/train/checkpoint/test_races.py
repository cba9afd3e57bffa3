"""A snapshot is copied on a stream of its own, beside the next step. On the emulated GPU."""

import pytest

from support.emulator import PROGRAMS, run_emulated
from support.runs import TINY

pytestmark = pytest.mark.slow


def sanitized(folder, *options, status):
    settings = [*TINY, "train.precision=bf16", "train.steps=4", "checkpoint.every_steps=1"]
    script = PROGRAMS / "sanitized_steps.py"
    command = ["python", script, *options, f"run.dir={folder}", *settings]
    return run_emulated(*command, status=status)


def test_the_stream_sanitizer_finds_no_race_in_steps_with_snapshots(tmp_path):
    ended = sanitized(tmp_path, status=0)
    assert ended.stdout.count("snapshot begun") >= 3
    assert "data race" not in ended.stderr


def test_it_finds_one_when_the_update_does_not_wait_for_the_snapshot(tmp_path):
    report = sanitized(tmp_path, "--without-wait", status=1).stderr
    assert "CSAN detected a possible data race" in report
    assert "_fused_adamw_" in report and "_foreach_copy_" in report
