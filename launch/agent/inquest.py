"""Gathers what a node knows about a stall or a death. Every wait in here is bounded."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from ...run.directory import RunDirectory
from ...run.link import messages as rank
from .. import protocol as wire
from ..waiting import Condition, in_thread
from .crew import Member
from .shift import Shift

_SILENT_SECONDS = 1.0
_ANSWER_SECONDS = 5.0
_STORAGE_SECONDS = 1.5
_RAS_SECONDS = 4.0
_LOG_BYTES = 16_000
_POLL_SECONDS = 0.05
_DUMP_SECONDS = 0.3


async def probe(shift: Shift, run: RunDirectory, changes: Condition) -> wire.ProbeResults:
    members = {number: member for number, member in shift.members().items() if not member.done}
    for member in members.values():
        member.probed = None
    shift.crew.tell_all(rank.Probe())
    storage = asyncio.create_task(_bounded(_touch, run.root, shift.ranks[0]))
    await _await_answers(list(members.values()), lambda member: member.probed, changes)
    answers = {number: member.probed for number, member in shift.members().items() if member.probed}
    silent = {number: _silence(member) for number, member in members.items() if not member.probed}
    return wire.ProbeResults(answers, silent, await storage is not None)


async def keep_evidence(
    shift: Shift, run: RunDirectory, changes: Condition, ask_nccl: bool
) -> None:
    members = shift.members()
    for member in members.values():
        member.process.signal(rank.STACKS_SIGNAL)
    # The handler reads frames without the GIL, and can crash if this wakes a thread meanwhile.
    await asyncio.sleep(_DUMP_SECONDS)
    shift.crew.tell_all(rank.KeepEvidence())
    files = {"nccl-ras.txt": await nccl_report()} if ask_nccl else {}
    await _await_answers(list(members.values()), lambda member: member.evidence_kept, changes)
    for number, member in members.items():
        with contextlib.suppress(OSError):
            stacks = Path(f"/proc/{member.process.pid}/fd/{member.stacks_descriptor}")
            files[f"rank-{number}.stacks.txt"] = stacks.read_bytes()  # noqa: ASYNC240 (in memory)
    await _bounded(_write_all, run.evidence(shift.attempt), files)


async def nccl_report() -> bytes:
    """From NCCL's RAS service, which NCCL 2.24 and later run inside the ranks."""
    host, _, port = os.environ.get("NCCL_RAS_ADDR", "localhost:28028").rpartition(":")
    report = b""
    with contextlib.suppress(OSError, ValueError):
        async with asyncio.timeout(_RAS_SECONDS):
            reader, writer = await asyncio.open_connection(host, int(port))
            with contextlib.closing(writer):
                writer.write(b"TIMEOUT 2\nVERBOSE STATUS\n")
                while part := await reader.read(1 << 16):
                    report += part
    return report


async def add_logs(
    rank_exits: list[wire.RankExit], attempt: int, run: RunDirectory, node: str
) -> None:
    """A rank that NCCL or the C++ runtime aborted has said why in its log alone."""
    for rank_exit in rank_exits:
        if rank_exit.failed is None:
            log = (
                run.node_log(node)
                if rank_exit.rank is None
                else run.rank_log(attempt, rank_exit.rank)
            )
            rank_exit.log = await _bounded(_tail, log) or ""


async def _await_answers(
    members: list[Member], answered: Callable[[Member], object], changes: Condition
) -> None:
    def settled() -> bool:
        now = time.monotonic()
        return all(answered(each) or now - each.beat_at > _SILENT_SECONDS for each in members)

    deadline = time.monotonic() + _ANSWER_SECONDS
    while time.monotonic() < deadline and not await changes.until(settled, _POLL_SECONDS):
        pass


def _silence(member: Member) -> wire.SilentRank:
    state = "gone"
    with contextlib.suppress(psutil.Error):
        state = psutil.Process(member.process.pid).status()
    phase = member.beat.phase if member.beat else "starting"
    return wire.SilentRank(time.monotonic() - member.beat_at, state, phase)


async def _bounded[T](work: Callable[..., T], *arguments: object) -> T | None:
    with contextlib.suppress(OSError):
        return await asyncio.wait_for(in_thread(work, *arguments), _STORAGE_SECONDS)
    return None


def _touch(folder: Path, name: int) -> bool:
    """Any answer from the file system will do, even a refusal."""
    with contextlib.suppress(OSError):
        (folder / f".probe-{name}").touch()
        (folder / f".probe-{name}").unlink()
    return True


def _write_all(folder: Path, files: dict[str, bytes]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        if content:
            (folder / name).write_bytes(content)


def _tail(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _LOG_BYTES))
        return file.read().decode(errors="replace")
