"""Reads the stacks of a node's ranks while they run, without harming a healthy one."""

import asyncio
import contextlib
import time
from pathlib import Path

import psutil

from ...run.link import messages as link
from ...run.link.stacks import ThreadStack, parse_dump
from ...run.stack_dump import group_stacks
from .. import protocol as wire
from .workers import Worker, WorkerGroup

_ANSWER_SECONDS = 5.0
_DUMP_SECONDS = 0.3


async def read_stacks(group: WorkerGroup) -> wire.StacksRead:
    """Asks each rank for its stacks. Those of a rank that is stuck with the GIL take a signal."""
    workers = group.by_rank()
    for worker in workers.values():
        worker.stacks = None
    group.tell_all(link.SendStacks())
    await group.changed.until(
        lambda: all(each.stacks is not None or not each.connected for each in workers.values()),
        _ANSWER_SECONDS,
    )
    found = {rank: each.stacks for rank, each in workers.items() if each.stacks is not None}
    unanswered = dict.fromkeys(set(group.ranks) - set(workers), "it has yet to start")
    silent = [rank for rank in workers if rank not in found]
    examined = await asyncio.gather(*(_examine(workers[rank]) for rank in silent))
    for rank, (why, stacks) in zip(silent, examined, strict=True):
        unanswered[rank], found[rank] = why, stacks
    groups = group_stacks((stack, [rank]) for rank, stacks in found.items() for stack in stacks)
    return wire.StacksRead(groups, unanswered)


async def _examine(worker: Worker) -> tuple[str, list[ThreadStack]]:
    """Gives why a rank has not answered, and its stacks if a signal can safely get them.

    The signal's handler reads frames without the GIL, and can crash if a thread runs meanwhile.
    So only a rank that has run no Python for seconds gets it. One that is stopped or waits for a
    device does not, since it would handle the signal just as all its threads wake.
    """
    try:
        state = psutil.Process(worker.process.pid).status() if worker.process.alive else None
    except psutil.Error:
        state = None
    if state is None or worker.done:
        return "it has ended", []
    if state not in (psutil.STATUS_RUNNING, psutil.STATUS_SLEEPING):
        return f"its process is in state {state}", []
    if worker.heartbeat is None:
        return "it is busy starting", []
    if time.monotonic() - worker.heartbeat_at < _ANSWER_SECONDS:
        return "it is alive, but was too slow", []
    why = "a call holds Python's GIL"
    with contextlib.suppress(OSError):
        if _handles_the_signal(worker) and (stacks := await _dump_by_signal(worker)):
            return f"{why}, so the stacks were read by a signal", stacks
    return why, []


def _handles_the_signal(worker: Worker) -> bool:
    """Reads whether the rank still has a handler. A script may have reset it, and would die."""
    status = Path(f"/proc/{worker.process.pid}/status").read_text()
    caught = int(status.partition("SigCgt:")[2].split()[0], 16)
    return bool(caught >> (link.STACKS_SIGNAL - 1) & 1)


async def _dump_by_signal(worker: Worker) -> list[ThreadStack]:
    worker.process.signal(link.STACKS_SIGNAL)
    await asyncio.sleep(_DUMP_SECONDS)
    return parse_dump(worker.take_dumped_stacks().decode(errors="replace"))
