"""Kernel logs that keep another time zone than the job. The logs are synthetic."""

import pytest

from support.failure_logs import STEP, cancelled, died, judge, raised, timeout, xid

HUNG = STEP + timeout("10:10:01", 0) + died("10:11:05", 9, "n2", -6)
LOST_GPU = "n2 kernel: NVRM: Xid (PCI:0000:9b:00): 79, pid=1\n"


def answer(folder, job, kernel):
    verdict = judge(folder, job, {"dmesg-n2.log": kernel})
    return verdict.cause, verdict.nodes


@pytest.mark.parametrize(
    ("stamp", "expected"),
    [
        ("02:00:03-0800", ("gpu_hardware", ["n2"])),
        ("15:45:03.1+05:45", ("gpu_hardware", ["n2"])),
        ("10:00:03+02:00", ("hang", [])),
    ],
)
def test_stated_zones_are_honoured(stamp, expected, tmp_path):
    job = f"2026-03-14T10:00:00Z step 7 loss 2.0\n2026-03-14T10:10:01Z {timeout('02:10:01', 0)}"
    assert answer(tmp_path, job, f"2026-03-14T{stamp} {LOST_GPU}") == expected


def test_an_event_that_names_the_jobs_process_counts_in_any_zone(tmp_path):
    assert answer(tmp_path, HUNG, xid("03:21:47", 79, "pid=79,")) == ("gpu_hardware", ["n2"])
    killed = "[Sat Mar 14 03:21:47 2026] Out of memory: Killed process 79 (python)\n"
    assert answer(tmp_path, STEP + died("10:00:09", 9, "n2", -9), killed) == ("host_oom", [])


def test_a_gpu_error_on_the_same_host_confirms_the_zone(tmp_path):
    job = STEP + raised(9, "RuntimeError: CUDA error: unknown error") + died("10:00:09", 9, "n2", 1)
    assert answer(tmp_path, job, xid("19:00:05", 79)) == ("gpu_hardware", ["n2"])


def test_minutes_and_seconds_alone_give_the_cause_and_exclude_no_node(tmp_path):
    verdict = judge(tmp_path, HUNG, {"dmesg-n2.log": xid("03:00:04", 79)})
    assert (verdict.cause, verdict.nodes) == ("gpu_hardware", [])
    assert "7 h behind" in verdict.advice
    stalled = "[Sat Mar 14 12:03:00 2026] nfs: server fs1 not responding\n"
    assert answer(tmp_path, HUNG, stalled) == ("storage", [])


def test_another_zone_never_overrules_the_jobs_own_explanation(tmp_path):
    bug = STEP + raised(9, "KeyError: 1") + died("10:00:09", 9, "n2", 1)
    assert answer(tmp_path, bug, xid("03:00:04", 79)) == ("user_error", [])
    limit = STEP + cancelled("10:00:05", " DUE TO TIME LIMIT")
    assert answer(tmp_path, limit, xid("03:00:04", 79)) == ("time_limit", [])


def test_the_controller_names_the_job_in_any_zone(tmp_path):
    job = STEP + cancelled("10:05:00", " DUE TO NODE FAILURE")
    controller = {"slurmctld.log": "[2026-03-14T18:05:00.1] Killing JobId=41 on failed node n2\n"}
    assert judge(tmp_path, job, controller).nodes == ["n2"]
