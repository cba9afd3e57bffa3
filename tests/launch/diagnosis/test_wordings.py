"""Each kind of failure in the words of other launchers, libraries and file systems.

The logs are synthetic, and their answers model-labelled. Open MPI's and Hydra's follow the output
of Open MPI 4.1 and 5.0 and of MPICH 4.2.
"""
# ruff: noqa: E501

import pytest

from outlast.launch.diagnosis import classify
from support.failure_logs import STEP, cancelled, died, judge, raised, step, timeout, xid

HUNG = STEP + timeout("10:10:01", 0) + timeout("10:10:01", 1) + died("10:11:05", 1, "n1", -6)
ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
DEEPSPEED = "[2026-03-14 10:00:09,1] [ERROR] [launch.py:325:sigkill_handler] ['python', 't.py', '--local_rank=7'] exits with return code = "
KILLING = "[2026-03-14 10:00:08,1] [INFO] [launch.py:319:sigkill_handler] Killing subprocess 71\n"
ACCELERATE = "subprocess.CalledProcessError: Command '['/env/bin/python3', 't.py']' "
ACTOR_DIED = (
    "ray.exceptions.ActorDiedError: The actor died unexpectedly before finishing this task.\n"
)
NVLS = "{}:11:12 [0] transport/nvls.cc:244 NCCL WARN Cuda failure {}\n"


def traceback(last, prefix=""):
    lines = ["Traceback (most recent call last):", '  File "t.py", line 9, in f', "    g()", last]
    return "".join(f"{prefix}{line}\n" for line in lines)


def intel(rank, signal):
    return (
        "=   BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES\n"
        f"=   RANK {rank} PID 7{rank} RUNNING AT n2\n=   KILLED BY SIGNAL: {signal}\n"
    )


def daemon_lost(host):
    return (
        "PRTE has lost communication with a remote daemon.\n\n"
        "  HNP daemon   : [prterun-n1-7@0,0] on node n1\n"
        f"  Remote daemon: [prterun-n1-7@0,1] on node {host}\n"
    )


def launch_failed(hosts, reason="Socket timed out on send/recv operation"):
    return "".join(
        f"srun: error: Task launch for 41.0 failed on node {h}: {reason}\n" for h in hosts
    )


def blocked(*frames, time="10:02:30"):
    lines = ["INFO: task python:71 blocked for more than 120 seconds.", "Call Trace:", *frames]
    return {"dmesg-n2.log": "".join(f"[Sat Mar 14 {time} 2026]  {line}\n" for line in lines)}


# name: (job's log, cause, nodes to exclude, initiating rank, other files)
WORDINGS = {
    "Open MPI 5 wraps its line": (
        "prterun noticed that process rank 3 with PID 7 on node n2 exited on\nsignal 11 (Segmentation fault).\n", "crash", [], 3),
    "Open MPI labels an exception": (
        traceback("Oops: no", "[1,3]<stderr>:") + "mpirun detected that one or more processes exited with non-zero status, thus causing\n"
        "  Process name: [[97,1],3]\n  Exit code:    1\n", "user_error", [], 3),
    "mpirun starts torchrun": (
        "".join(f"[1,1]<stderr>:{line}\n" for line in died("10:00:09", 9, "n2", -11).splitlines()[:5])
        + "mpirun detected that one or more processes exited with non-zero status\n  Process name: [[97,1],1]\n  Exit code:    1\n", "crash", [], 9),
    "Hydra labels an exception": (traceback("Oops: no", "[3] "), "user_error", [], 3),
    "Hydra names a process that it killed": (
        "=   BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES\n=   PID 7 RUNNING AT n2\n=   EXIT CODE: 9\n"
        "YOUR APPLICATION TERMINATED WITH THE EXIT STRING: Segmentation fault (signal 11)\n", "crash", [], None),
    "Intel MPI lists every rank": (intel(0, 9) + intel(1, 11) + intel(2, 9), "crash", [], 1),
    "PALS": ("n2.hsn: rank 9 died from signal 11\nn1.hsn: rank 0 died from signal 15\n", "crash", [], 9),
    "too few slots": ("There are not enough slots available in the system to satisfy the 8\n", "user_error", [], None),
    "mpirun's own limit": (STEP + "The user-provided time limit for job execution has been reached:\n", "time_limit", [], None),
    "DeepSpeed reports an exception": (raised(2, "KeyError: 1") + KILLING + DEEPSPEED + "1\n", "user_error", [], 2),
    "DeepSpeed and the OOM killer": (
        STEP + DEEPSPEED + "-9\n", "host_oom", [], None, {"dmesg-n2.log": "[Sat Mar 14 10:00:05 2026] Out of memory: Killed process 71 (python)\n"}),
    "pdsh names the host": (f"n2: {ECC}\nn2: {DEEPSPEED}1\nn1: {DEEPSPEED}1\n", "gpu_hardware", ["n2"], None),
    "a word before a colon is no host": (f"gpu0: {ECC}\n", "gpu_hardware", [], None),
    "Accelerate reports a signal": (traceback(ACCELERATE + "died with <Signals.SIGKILL: 9>."), "crash", [], None),
    "Accelerate reports an exception": (
        traceback("CUDA out of memory.") + traceback(ACCELERATE + "returned non-zero exit status 1."), "gpu_oom", [], None),
    "a compiler that fails is no launcher": (
        traceback("subprocess.CalledProcessError: Command '['ninja', '-v']' returned non-zero exit status 1."), "user_error", [], None),
    "spawned processes": (
        traceback("torch.multiprocessing.spawn.ProcessExitedException: process 0 terminated with signal SIGSEGV"), "crash", [], None),
    "Lightning": ("[rank: 2] Child process with PID 7 terminated with code -9. Forcefully terminating\n", "crash", [], 2),
    "the shell, after a progress bar": ("5/9 [00:01<00:01, 2it/s]Killed\n", "crash", [], None),
    "Ray relays an exception": (
        traceback("ray.exceptions.RayTaskError(Oops): ray::W.f() (pid=7)") + '  File "w.py", line 3, in f\n    g()\nOops: no\n', "user_error", [], None),
    "Ray relays a timeout": (
        timeout("10:10:01", 0) + traceback("ray.exceptions.RayTaskError(DistBackendError): ray::W.f()") + ACTOR_DIED, "hang", [], None),
    "Ray loses a node": (
        "The node with node id: a1 and address: 192.0.2.2 and node name: n2 has been marked dead because the detector\n" + ACTOR_DIED, "node_lost", ["n2"], None),
    "Ray loses an address": (
        ACTOR_DIED + "The node with node id: a1 and ip: 192.0.2.2 has been marked dead because the detector\n", "node_lost", [], None),
    "Ray is preempted": (ACTOR_DIED + "\tthe actor's node was preempted: spot\n", "preempted", [], None),
    "several tasks on a node": ("srun: error: n2: task 13: Killed\nsrun: error: n1: tasks 0-7: Terminated\n", "crash", [], 13),
    "one task on a node": (
        "using world size: 16,\nsrun: error: n2: task 1: Killed\nsrun: error: n1: task 0: Terminated\n", "crash", [], None),
    "a task's own abort": ("srun: error: n2: task 13: Aborted (core dumped)\n", "crash", [], 13),
    "a bar is redrawn after the traceback": (
        traceback("Oops: no") + "Epoch 0: 7%|# | 7/99 [00:04<00:50, loss=2.1]\n", "user_error", [], None),
    "a logged exception ends the job": (
        traceback("Oops: no", "03-14 INFO - ") + "srun: error: n1: task 0: Exited with exit code 1\n", "user_error", [], None),
    "an exception in the last save": ("Training completed.\n" + traceback("Oops: no"), "user_error", [], None),
    "a kill in the last save": (step("10:00:00", 500) + died("10:00:09", 9, "n2", -9), "crash", [], 9),
    "the time limit in the last save": (
        "{'train_runtime': 9.0}\n" + cancelled("10:00:03", " DUE TO TIME LIMIT"), "time_limit", [], None),
    "Cray's MPI": ("MPIDI_OFI_handle_cq_error(1062): OFI poll failed (ofi_events.c:1064:Input/output error - UNDELIVERABLE)\n", "interconnect", [], None),
    "a full table in the NIC": ("n1:1:2 [0] NCCL WARN NET/OFI Unable to register memory. RC: -28, Error: No space left on device\n", "interconnect", [], None),
    "verbs": ("n1:1:2 [0] NCCL WARN Call to ibv_reg_mr failed with error Input/output error\n", "interconnect", [], None),
    "UCX aborts": (
        "[n1:7:0:7] ib_mlx5_log.c:145  Transport retry count exceeded on mlx5_2:1/IB\n"
        "mpirun noticed that process rank 3 with PID 7 on node n1 exited on signal 6 (Aborted).\n", "interconnect", [], None),
    "a file's I/O error": (raised(3, "OSError: [Errno 5] Input/output error: '/data/a.bin'"), "storage", [], 3),
    "multicast fails on one node": (NVLS.format("n2", "1 'invalid argument'"), "interconnect", ["n2"], None),
    "multicast fails on every node": ("".join(NVLS.format(n, "1 'invalid argument'") for n in ("n1", "n2")), "interconnect", [], None),
    "multicast lacks memory": (NVLS.format("n2", "2 'out of memory'"), "gpu_oom", [], None),
    "blocked in Lustre": (HUNG, "storage", [], None, blocked("cl_sync_io_wait+0x2b/0x3d0 [obdclass]")),
    "blocked in NFS": (HUNG, "storage", [], None, blocked("[<ffffffffa0558c3f>] rpc_wait_bit_killable+0x1/0x2 [sunrpc]")),
    "blocked in FUSE": (HUNG, "storage", [], None, blocked("request_wait_answer+0x1/0x2")),
    "blocked in an unknown file system": (HUNG, "storage", [], None, blocked("x_wait+0x1/0x2 [newfs]", "vfs_read+0x1/0x2")),
    "blocked in the GPU's driver": (HUNG, "hang", [], None, blocked("nvidia_open+0x1/0x2 [nvidia]", "path_openat+0x1/0x2")),
    "a left-over frame": (HUNG, "hang", [], None, blocked("? vfs_read+0x1/0x2", "do_exit+0x1/0x2")),
    "blocked long ago": (HUNG, "hang", [], None, blocked("vfs_read+0x1/0x2", time="06:41:10")),
    "mpirun loses a daemon": (STEP + daemon_lost("n2"), "node_lost", ["n2"], None),
    "a daemon follows its rank": (raised(9, "KeyError: 1") + daemon_lost("n2"), "user_error", [], 9),
    "a daemon is lost to the time limit": (STEP + daemon_lost("n2") + cancelled("10:00:03", " DUE TO TIME LIMIT"), "time_limit", [], None),
    "a daemon is lost as mpirun cleans up": (
        timeout("10:10:01", 3) + "mpirun noticed that process rank 3 with PID 7 on node n1 exited on signal 6 (Aborted).\n" + daemon_lost("n2"), "hang", [], None),
    "ssh": (STEP + "n2: Connection to n2 closed by remote host.\n", "node_lost", ["n2"], None),
    "a launch times out": (launch_failed(["n2"]), "node_lost", ["n2"], None),
    "a launch reaches no node": (launch_failed(["n1", "n2"]), "node_lost", [], None),
    "a launch is refused": (launch_failed(["n2"], "Unable to layout tasks on given cpus"), "user_error", [], None),
    "scontrol": ("JobState=NODE_FAIL Reason=NodeDown FailedNode=n2\n", "node_lost", ["n2"], None),
    "the controller's log alone": ("[2026-03-14T10:05:00.1] Killing JobId=41 on failed node n2\n", "node_lost", ["n2"], None),
    "a rack is lost": (STEP + "srun: error: Node failure on n[1-8]\n", "node_lost", [], None),
    "one Xid on many nodes": (HUNG, "gpu_hardware", [], None, {f"dmesg-n{n}.log": xid("10:00:03", 119) for n in (1, 2, 3)}),
    "one node differs from the many": (
        HUNG, "gpu_hardware", ["n4"], None, {f"dmesg-n{n}.log": xid("10:00:03", 79 if n == 4 else 119) for n in (1, 2, 3, 4)}),
    "one GPU error on many nodes": ("".join(f"n{n}:1:2 [0] {ECC}\n" for n in (1, 2, 3)), "gpu_hardware", [], None),
    "clean-up after a lost GPU": (HUNG, "gpu_hardware", ["n2"], None, {"dmesg-n2.log": xid("10:00:03", 45, "Ch 08 caused by previous Xid 79")}),
    "clean-up after a bug": (HUNG, "hang", [], None, {"dmesg-n2.log": xid("10:00:03", 45, "Ch 08 caused by previous Xid 31")}),
    "clean-up after a link error that was not fatal": (
        HUNG, "hang", [], None, {"dmesg-n2.log": xid("10:00:03", 145, "RLW Nonfatal") + xid("10:00:03", 45, "Ch 08 caused by previous Xid 145")}),
    "an application's Xid alone": ("", "user_error", [], None, {"dmesg-n2.log": xid("10:00:03", 31)}),
    "a victim's death is reported first": (
        f"{ECC}\nRuntimeError: Connection closed by peer\n" + died("10:00:09", 1, "n1", 1) + died("10:00:10", 9, "n2", 1), "gpu_hardware", [], None),
    "the summary names the rank behind an Xid": (
        STEP + "RuntimeError: CUDA error: unknown error\n" + died("10:00:09", 9, "n2", 1) + died("10:00:10", 1, "n1", 1),
        "gpu_hardware", ["n2"], 9, {"dmesg-n2.log": xid("10:00:03", 79)}),
    "the summary names the rank behind a local one": (
        "[default1]:KeyError: 1\n" + died("10:00:09", 9, "n2", 1) + "[default1]:ncclRemoteError\n" + died("10:00:10", 1, "n1", 1), "user_error", [], 9),
    "torchrun names a neighbour": (
        raised(8, ECC) + timeout("10:00:08", 1) + died("10:00:09", 9, "n2", 1), "gpu_hardware", ["n2"], 8),
}  # fmt: skip


@pytest.mark.parametrize("name", WORDINGS)
def test_wording(name, tmp_path):
    job, cause, nodes, rank, *others = WORDINGS[name]
    verdict = judge(tmp_path, job, *others)
    assert (verdict.cause, verdict.nodes, verdict.rank) == (cause, nodes, rank)
    assert verdict.known and verdict.evidence


PREFIXES = [
    "",
    "2026-03-14T10:00:01.12Z ",
    "2026-03-14T10:00:01.123456789+01:00 stderr F ",
    "[pod/train-worker-0/pytorch] ",
    "train-worker-0 pytorch ",
    "trainer-1  | ",
    "worker-a: ",
    "(TrainWorker pid=7, ip=192.0.2.2) ",
    "[default3]:",
    "Sat Mar 14 10:00:01 2026[1,3]<stderr>:",
    "ERROR 03-14 10:00:01 [core.py:12] ",
    "2026-03-14 10:00:01,120 - root - ERROR - ",
    "Mar 14 10:00:01 n2 python[71]: ",
]


@pytest.mark.parametrize("prefix", PREFIXES)
@pytest.mark.parametrize(
    ("exception", "cause"),
    [
        ("triton.runtime.errors.OutOfResources: shared memory", "user_error"),
        ("Oops", "user_error"),
        ("struct.error: bad", "user_error"),
        ("MemoryError", "host_oom"),
        ("ConnectionRefusedError: [Errno 111]", "crash"),
        ("KeyboardInterrupt", "none"),
    ],
)
def test_an_exception_of_any_name_behind_any_prefix(prefix, exception, cause, tmp_path):
    verdict = judge(tmp_path, STEP + traceback(exception, prefix))
    assert (verdict.cause, verdict.known) == (cause, True)
    assert verdict.evidence[0].endswith(f"job.log:5: {prefix}{exception}")


def test_tracebacks_that_are_interleaved_all_count(tmp_path):
    lines = zip(
        *(traceback("Oops: no", f"[rank{n}]: ").splitlines(True) for n in (1, 2)), strict=True
    )
    verdict = judge(tmp_path, "".join(first + second for first, second in lines))
    assert (verdict.cause, verdict.rank, len(verdict.evidence)) == ("user_error", None, 2)


@pytest.mark.parametrize(
    "ending",
    [
        "srun: error: Something new went wrong\n",
        "slurmstepd: error: *** STEP 41.0 ON n1 CANCELLED AT 2026-03-14T10:00:03 DUE TO TASK FAILURE ***\n",
        "terminate called without an active exception\n",
        "Primary job  terminated normally, but 1 process returned\n",
        "torch.distributed.elastic.multiprocessing.errors.ChildFailedError:\n",
        'Traceback (most recent call last):\n  File "t.py", line 9, in f\n',
        "2026-03-14 10:00:02 | ERROR | the loader gave up\n",
        "worker-0 exited with code 3\n",
        KILLING,
        DEEPSPEED + "1\n",
        raised(1, "RuntimeError: Connection closed by peer") + cancelled("10:00:30"),
    ],
)
def test_a_failure_that_no_rule_explains_is_not_none(ending, tmp_path):
    verdict = judge(tmp_path, STEP + ending)
    assert (verdict.cause, verdict.nodes, verdict.known) == ("crash", [], False)
    assert verdict.evidence


NOISE = (
    "ERROR: ld.so: object 'libx.so' cannot be preloaded: ignored.\n"
    "srun: error: ioctl(TIOCGWINSZ): Inappropriate ioctl for device\n"
    + NVLS.format("n2", "1 'invalid argument'")
    + traceback("Oops: optional kernels are missing")
    + "Epoch 1 | Iter 100/196 | Loss 2.5\nEpoch 1 | Iter 196/196 | Loss 2.4\n"
)


@pytest.mark.parametrize(
    "ending",
    [
        "",
        "validation error: 0.03, 0 failed\n",
        traceback(
            "torch._dynamo.exc.Unsupported: x", "[rank0]:W0314 10:00:01.1 7 convert_frame.py:12] "
        ),
        "UserWarning: Failed to load image extension\n",
        "slurmstepd: error: task 0 left a process behind\n",
        "srun: error: eio_message_socket_accept: slurm_receive_msg: Zero Bytes were transmitted\n",
        "Exception ignored in: <function f>\n" + traceback("Oops: no"),
        "Training finished.\nException in thread Sender:\n" + traceback("Oops: no"),
        "srun: Job step aborted: Waiting up to 32 seconds\n"
        + cancelled("10:00:03")
        + "srun: error: n1: task 0: Killed\n",
        KILLING + "[INFO] [launch.py:328:sigkill_handler] Main process received SIGINT, exiting\n",
    ],
)
def test_a_healthy_job_is_none_however_noisy(ending, tmp_path):
    assert judge(tmp_path, NOISE + ending).cause == "none"


def test_a_rank_whose_fabric_gives_an_io_error_is_a_victim_of_the_network():
    reading = classify("NCCL WARN NET/OFI Request completed with error. Error: Input/output error")
    assert (reading.cause, reading.collateral, reading.hardware) == ("interconnect", True, False)


def test_a_ranks_final_output_may_start_inside_a_traceback():
    assert classify(traceback("Oops: no").partition("\n")[2]).evidence == "Oops: no"


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        (daemon_lost("n2"), "node_lost"),
        ("srun: error: io error with slurmstepd on node 1\n", "node_lost"),
        ("State: FAILED (exit code 1)\n", "crash"),
        ("terminate called after throwing an instance of 'c10::Error'\n", "crash"),
        (raised(1, "RuntimeError: Connection closed by peer [10.0.0.1]:1"), "crash"),
    ],
)
def test_a_job_that_fails_in_its_last_save_has_not_run_to_its_end(ending, cause, tmp_path):
    assert judge(tmp_path, step("10:00:00", 500) + ending).cause == cause


@pytest.mark.parametrize(
    "log",
    [
        "slurm_script: line 9: /env/bin/activate: No such file or directory\n",
        "slurm_script: line 9: ./train.sh: Permission denied\n",
        "slurm_script: line 9: syntax error near unexpected token `fi'\n",
        "slurm_script: line 9: MASTER_ADDR: unbound variable\n",
        "slurm_script: line 9: /env/bin/python: cannot execute binary file: Exec format error\n",
        "bash: /env/bin/torchrun: /env/bin/python: bad interpreter: No such file or directory\n",
        "/usr/bin/python3: No module named torch.distributed.run\n",
        "Lmod has detected the following error: unknown module\n" + "Please check it.\n" * 4,
    ],
)
def test_a_batch_script_that_cannot_start_its_program_has_failed(log, tmp_path):
    assert judge(tmp_path, log).cause == "user_error"
    assert judge(tmp_path, log + STEP).cause == "none"


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (STEP + "ERROR: training failed\n" + "wandb: Run summary\nwandb:\n" * 9, "crash"),
        (STEP + "Exited with exit code 1.\n\nResource usage summary:\n" + " CPU: 1\n" * 4, "crash"),
        (
            "Key 'b' is not in struct\n\n"
            "Set the environment variable HYDRA_FULL_ERROR=1 for a complete stack trace.\n",
            "user_error",
        ),
        (
            step("10:00:00", 500) + "n1:4:5 [0] NCCL WARN NET/IB: Got completion from peer "
            "10.0.0.2<1> with status=12 opcode=0 len=0 vendor err 129 (Recv)\n",
            "interconnect",
        ),
    ],
)
def test_a_failure_is_found_behind_whatever_is_printed_last(log, cause, tmp_path):
    assert judge(tmp_path, log).cause == cause
