"""Situations beyond the cases. The logs are synthetic, and their answers model-labelled."""
# ruff: noqa: E501

import shlex

import pytest

from outlast.launch.diagnosis import verify_command
from support.failure_logs import STEP, cancelled, died, judge, raised, step, timeout, xid


def counters(rank, group, enqueued, completed):
    return (
        f"[rank{rank}]:[E314 10:10:01.1 x.cpp:1] [PG ID 1 PG GUID {group}(g) Rank 0] Received a dump"
        f" signal. Last enqueued NCCL work: {enqueued}, last completed NCCL work: {completed}.\n"
    )


def nccl(host, text):
    return f"{host}:11:12 [0] transport/net_ib.cc:1 NCCL WARN NET/IB : {text}\n"


def retries(host, peer):
    return nccl(host, f"Got completion from peer {peer}<1> with status=12 opcode=0 vendor err 129")


CLOSED = raised(
    1, "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [n2]:1"
)
ECC = raised(9, "RuntimeError: CUDA error: uncorrectable ECC error encountered")
ILLEGAL = raised(9, "torch.AcceleratorError: CUDA error: an illegal memory access was encountered")
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
EXIT = died("10:00:09", 9, "n2", 1)
HUNG = STEP + timeout("10:10:01", 0) + timeout("10:10:01", 1) + died("10:11:05", 1, "n1", -6)
PORT = "mlx5_4:1 Got async event : port error"
LIMIT = " DUE TO TIME LIMIT"
RERUN = "ERROR:megatron.core.rerun_state_machine:Rank 9, node n2, device 1, iteration #71: "

# name: (job's log, other files, cause, nodes to exclude, initiating rank)
SITUATIONS = {
    "a bug": (STEP + CLOSED + raised(9, "KeyError: 'text'") + EXIT, {}, "user_error", [], 9),
    "a wrapped lost connection is no bug": (
        STEP + CLOSED + raised(1, "RuntimeError: step failed") + died("10:00:09", 9, "n2", -11),
        {}, "crash", [], 9),
    "a kill with no reason": (STEP + CLOSED + died("10:00:09", 9, "n2", -9), {}, "crash", [], 9),
    "a kill by the kernel": (
        STEP + CLOSED + died("10:00:09", 9, "n2", -9),
        {"dmesg-n2.log": "[500.000001] Out of memory: Killed process 79 (python)\n"},
        "host_oom", [], 9),
    "a segfault with one task per rank": (
        STEP + " 1: " + CLOSED.splitlines()[1] + "\nsrun: error: n2: task 9: Segmentation fault\n"
        "srun: Terminating StepId=41.0\nsrun: error: n1: task 3: Killed\n", {}, "crash", [], 9),
    "an error that was survived": (
        OOM + "\n" + STEP + died("10:00:09", 9, "n2", -11), {}, "crash", [], 9),
    "an earlier attempt": (
        ECC + died("08:00:00", 9, "n2", 1) + STEP + cancelled("10:00:03", LIMIT),
        {"dmesg-n2.log": xid("07:59:58", 48)}, "time_limit", [], None),
    "an earlier attempt's placement": (
        died("08:00:00", 9, "n7", 1) + STEP + ECC + CLOSED, {}, "gpu_hardware", [], 9),
    "steps flushed after the failure": (
        ECC + EXIT + step("09:59:56", 69) + STEP, {}, "gpu_hardware", ["n2"], 9),
    "an ignored exception": (
        STEP + "Exception ignored in: <function f>\nAttributeError: no\n"
        + cancelled("10:00:03", LIMIT), {}, "time_limit", [], None),
    "out of memory everywhere": (STEP + raised(1, OOM) + raised(9, OOM) + EXIT, {}, "gpu_oom", [], None),
    "a contained memory error": (
        STEP + ECC + EXIT, {"dmesg-n2.log": xid("10:00:03", 94)}, "gpu_hardware", [], 9),
    "an application's Xid": (
        STEP + ILLEGAL + EXIT, {"dmesg-n2.log": xid("10:00:03", 13)}, "user_error", [], 9),
    "a fatal Xid behind a bad access": (
        STEP + ILLEGAL + EXIT, {"n2/dmesg.txt": xid("10:00:03", 95)}, "gpu_hardware", ["n2"], 9),
    "an old Xid on the same host": (
        STEP + ILLEGAL + EXIT, {"dmesg-n2.log": xid("03:21:47", 79)}, "crash", [], 9),
    "an old Xid and a hang": (HUNG, {"dmesg-n2.log": xid("03:21:47", 79)}, "hang", [], None),
    "an old Xid by uptime": (
        HUNG, {"dmesg-n2.log": "[100.000001] NVRM: Xid (PCI:0:1): 79, x\n[900000.000001] audit\n"},
        "hang", [], None),
    "an Xid caused by the teardown": (
        STEP + cancelled("10:00:03", " DUE TO PREEMPTION"), {"dmesg-n2.log": xid("10:00:40", 119)},
        "preempted", [], None),
    "a kernel log of no known host": (HUNG, {"dmesg.log": xid("10:00:03", 79)}, "gpu_hardware", [], None),
    "a kernel log alone": ("", {"dmesg-n2.log": xid("10:00:03", 79)}, "gpu_hardware", ["n2"], None),
    "link errors on the lost GPU's peers": (
        HUNG, {"dmesg-n2.log": xid("10:00:03", 79), "dmesg-n1.log": xid("10:00:04", 145, "Fatal")},
        "gpu_hardware", ["n2"], None),
    "a fatal NVSwitch error": (
        HUNG, {"dmesg-n2.log": "[9.000001] nvidia-nvswitch0: SXid (PCI:0:5): 12020, Fatal, x\n"},
        "interconnect", ["n2"], None),
    "a stall until the time limit": (STEP + cancelled("14:00:00", LIMIT), {}, "hang", [], None),
    "a stall that an Xid explains": (
        STEP + cancelled("14:00:00", LIMIT), {"dmesg-n2.log": xid("10:00:03", 119)},
        "gpu_hardware", ["n2"], None),
    "a cancellation": (STEP + cancelled("10:00:03") + CLOSED, {}, "none", [], None),
    "a kill in the teardown": (
        STEP + cancelled("10:00:03", LIMIT) + died("10:00:35", 9, "n2", -9), {}, "time_limit", [], None),
    "stalled storage": (
        HUNG, {"syslog": "Mar 14 10:01:00 n2 kernel: nfs: server fs1 not responding, still trying\n"},
        "storage", [], None),
    "a switch": (STEP + nccl("n1", PORT) + nccl("n2", PORT) + EXIT, {}, "interconnect", [], None),
    "one pair": (STEP + retries("n1", "n2") + retries("n2", "n1"), {}, "interconnect", [], None),
    "one end of every pair": (
        STEP + retries("n1", "n2") + retries("n3", "n2"), {}, "interconnect", ["n2"], None),
    "retries against a rank that had died": (
        STEP + retries("n1", "n2") + retries("n3", "n2") + died("10:00:09", 9, "n2", -11),
        {}, "crash", [], 9),
    "retries against a node that left first": (
        STEP + retries("n1", "n2") + retries("n3", "n2") + EXIT, {}, "interconnect", [], None),
    "retries after a timeout": (
        HUNG + retries("n2", "n1") + retries("n3", "n1"), {}, "hang", [], None),
    "a file for each rank, with no times": (
        STEP + cancelled("10:00:10"), {"rank-9.log": OOM}, "gpu_oom", [], 9),
    "teardown in another file": (
        STEP + cancelled("10:00:03", LIMIT), {"rank-9.log": "ValueError: closed file"},
        "time_limit", [], None),
    "a daemon's trouble": (
        HUNG, {"syslog": "Mar 14 10:01:00 n2 rsyslogd[7]: No space left on device"}, "hang", [], None),
    "an old message over three lines": (
        HUNG, {"syslog": "Mar 02 10:00:03 n2 kernel: NVRM: The NVIDIA GPU 0000:db:00.0\n"
               "NVRM: (PCI ID: 10de:2330) installed in this system has\nNVRM: fallen off the bus\n"},
        "hang", [], None),
    "uneven throughput": (
        STEP + "MnEtpt/Rnk: 150.02TF/13 | MxEtpt/Rnk: 297.32TF/8\n", {}, "straggler", [], 13),
    "an idle port and a bug": (
        STEP + nccl("n1", PORT) + raised(9, "ValueError: x") + EXIT, {}, "user_error", [], 9),
    "another job's node": (
        HUNG, {"slurmctld.log": "[2026-03-14T10:05:00.1] Killing JobId=7 on failed node n8\n"},
        "hang", [], None),
    "several lost nodes": (
        STEP + "srun: error: Node failure on n[08-09]\n", {}, "node_lost", ["n08", "n09"], None),
    "a lost node with no name": (
        STEP + cancelled("10:05:00", " DUE TO NODE FAILURE"), {}, "node_lost", [], None),
    "another collective": (
        STEP + timeout("10:10:01", 0) + timeout("10:10:01", 1) + timeout("10:10:01", 2, "BROADCAST"),
        {}, "hang", [], 2),
    "waiting across groups": (
        STEP + counters(0, 3, 8, 7) + counters(1, 3, 7, 7) + counters(1, 5, 4, 3)
        + counters(2, 5, 3, 3), {}, "hang", [], 2),
    "a result that does not repeat": (
        STEP + RERUN + "Possible transient error!!\n", {}, "gpu_hardware", ["n2"], 9),
    "a NaN that repeats elsewhere": (
        RERUN + "Correct result (but possible Application error) (nan)!\n", {}, "numerics", [], 9),
    "a loss that stays NaN": (step("10:00:00", loss="nan"), {}, "numerics", [], None),
    "a failed last save": (
        step("10:00:00", 500) + raised(9, "OSError: [Errno 122] Disk quota exceeded") + EXIT,
        {}, "storage", [], 9),
    "a straggler": (
        STEP + "STRAGGLER DETECTION WARNING: Affected ranks: {StragglerId(rank=5, node='n1')}\n",
        {}, "straggler", [], 5),
    "New Year": (
        STEP.replace("2026-03-14 10:00:00", "2026-12-31 23:59:59") + ECC
        + EXIT.replace("0314 10", "0101 00").replace("2026-03-14_10", "2027-01-01_00"),
        {}, "gpu_hardware", ["n2"], 9),
}  # fmt: skip


@pytest.mark.parametrize("name", SITUATIONS)
def test_situation(name, tmp_path):
    job, others, *answer = SITUATIONS[name]
    verdict = judge(tmp_path, job, others)
    assert [verdict.cause, verdict.nodes, verdict.rank] == answer
    assert verdict.known and verdict.evidence


def test_victims_alone_explain_nothing_and_their_peer_is_not_excluded(tmp_path):
    verdict = judge(tmp_path, STEP + CLOSED, {})
    assert (verdict.cause, verdict.nodes, verdict.known) == ("crash", [], False)
    assert verdict.collateral == [1] and "n2" in verdict.advice


@pytest.mark.parametrize("text", ["", "hello\n", STEP])
def test_a_log_that_shows_nothing_is_not_called_healthy(text, tmp_path):
    verdict = judge(tmp_path, text, {})
    assert (verdict.cause, verdict.known) == ("none", False)


@pytest.mark.parametrize("cause", ["gpu_hardware", "node_lost"])
def test_a_host_name_stays_one_word_in_the_command(cause):
    words = shlex.split(verify_command(cause, ["n1; echo $(x)'"]))
    assert any(word.endswith("=n1; echo $(x)'") for word in words)
