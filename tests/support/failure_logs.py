"""Lines of synthetic job and kernel logs, and the diagnosis of a folder of them."""

from outlast.launch.diagnosis import diagnose, read_logs


def step(time, number=70, loss="2.4E+00"):
    return f" [2026-03-14 {time}] iteration {number:8}/     500 | lm loss: {loss} |\n"


def died(time, rank, host, code):
    return (
        f"E0314 {time}.1 9 api.py:874] failed (exitcode: {code}) local_rank: 1 (pid: 7{rank})\n"
        f"  time      : 2026-03-14_{time}\n  host      : {host}\n"
        f"  rank      : {rank} (local_rank: 1)\n  exitcode  : {code} (pid: 7{rank})\n"
        f"srun: error: {host}: task 1: Exited with exit code 1\n"
    )


def timeout(time, rank, operation="ALLREDUCE"):
    return (
        f"[rank{rank}]:[E314 {time}.1 ProcessGroupNCCL.cpp:632] [Rank 0] Watchdog caught collective"
        f" operation timeout: WorkNCCL(SeqNum=9, OpType={operation}, NumelIn=1) ran for 600015\n"
    )


def raised(rank, error):
    return f"[rank{rank}]: Traceback (most recent call last):\n[rank{rank}]: {error}\n"


def xid(time, code, detail="pid=1"):
    return f"[Sat Mar 14 {time} 2026] NVRM: Xid (PCI:0000:9b:00): {code}, {detail}\n"


def cancelled(time, reason=""):
    return f"slurmstepd: error: *** JOB 41 ON n1 CANCELLED AT 2026-03-14T{time}{reason} ***\n"


def judge(folder, job, others=None):
    for name, text in {"job.log": job, **(others or {})}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return diagnose(read_logs([folder])[0])


STEP = step("10:00:00")
