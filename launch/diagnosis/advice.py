"""What to do about each cause, and a command that confirms it."""

import shlex
from collections.abc import Sequence

from ...run.journal.causes import Cause

_ADVICE: dict[Cause, str] = {
    "gpu_hardware": "Resume without the faulty node, and have its GPU reset and diagnosed.",
    "interconnect": "Check the links, cables and fabric settings, then resume.",
    "node_lost": "Resume on another node, and have the lost one checked before it returns.",
    "hang": "Restart from the last checkpoint. If it hangs again, read the stack of the rank that "
    "the others wait for; suspect its node only if the hang stays with it.",
    "straggler": "Check the slow rank's clocks, temperature and links; swap its node if it lasts.",
    "crash": "Restart from the last checkpoint. Suspect the node if it crashes there again, "
    "and the software if the crash follows the rank.",
    "gpu_oom": "Lower the micro-batch, recompute activations, or split the model further. "
    "A restart alone will fail again.",
    "host_oom": "Ask for more memory, or use fewer data workers and smaller checkpoint buffers. "
    "The node is sound.",
    "numerics": "Replay the step from the last checkpoint. If it recurs on other GPUs, look at "
    "the batch, the learning rate and the precision.",
    "storage": "Check the file system's space, quota and servers, then resume. Exclude no node.",
    "preempted": "Resume from the last checkpoint.",
    "time_limit": "Resume from the last checkpoint, and save shortly before the limit next time.",
    "user_error": "Fix the code, the settings or the environment. A restart alone will fail again.",
    "none": "Nothing needs fixing.",
}

_ACCOUNTING = "sacct --format=JobID,State%24,ExitCode,Elapsed,Timelimit,MaxRSS,ReqMem,NodeList"
_ON_THE_NODE: dict[Cause, str] = {
    "gpu_hardware": "dcgmi diag -r 2",
    "interconnect": "sh -c 'ibstat; nvidia-smi nvlink --errorcounters'",
    "hang": "outlast health",
    "straggler": "nvidia-smi -q -d PERFORMANCE,TEMPERATURE",
    "crash": "dmesg -T --level=err,warn",
    "gpu_oom": "nvidia-smi --query-compute-apps=pid,name,used_memory --format=csv",
    "numerics": "dcgmi diag -r 3",
    "storage": "df -h",
}


def advice_for(cause: Cause) -> str:
    """Gives what a user should do about a failure with this cause."""
    return _ADVICE[cause]


def verify_command(cause: Cause, hosts: Sequence[str] = (), job: str | None = None) -> str:
    """Gives a shell command that confirms the cause, on the suspected hosts if any are known."""
    nodes = ",".join(hosts)
    if cause == "node_lost":
        return (
            f"sinfo --list-reasons {shlex.quote(f'--nodes={nodes}')}"
            if hosts
            else "sinfo --list-reasons"
        )
    if command := _ON_THE_NODE.get(cause):
        place = (
            f"srun --label {shlex.quote(f'--nodelist={nodes}')} --ntasks-per-node=1 --exclusive "
        )
        return place + command if hosts else command
    return f"{_ACCOUNTING} {shlex.quote(f'--jobs={job}')}" if job else _ACCOUNTING
