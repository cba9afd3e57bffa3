"""Finds out what a node has, whether it can train, and why its ranks have stalled or died.

What is asked about ranks is asked when something is already wrong, so each such wait has a limit.
"""

import asyncio
import contextlib
import os
import socket
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import psutil

from ...run.directory import RunDirectory
from ...run.errors import UserError
from ...run.link import messages as link
from ...run.system import linux
from .. import protocol as wire
from ..health.findings import DATA, HealthFinding
from ..health.monitor import HealthMonitor
from ..waiting import in_thread
from .workers import Worker, WorkerGroup

# A worker whose heartbeats have stopped for this long is not waited for.
_SILENT_SECONDS = 1.0
_ANSWER_SECONDS = 5.0
_STORAGE_SECONDS = 1.5
_RAS_SECONDS = 4.0
_LOG_BYTES = 16_000
_POLL_SECONDS = 0.05
_DUMP_SECONDS = 0.3


# The node.


def topology_address() -> str | None:
    """Gives the path from the top switch down to this node, which Slurm tells each task."""
    return os.environ.get("SLURM_TOPOLOGY_ADDR")


def address_of(interface: str) -> str:
    """Gives a network interface's IPv4 address, or else its IPv6 address.

    An IPv6 address with a % is left out, since it is good only on its own link.
    """
    usable = {
        name: address.address
        for family in (socket.AF_INET6, socket.AF_INET)
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if address.family == family and "%" not in address.address
    }
    if interface not in usable:
        raise UserError(
            f"checkpoint.interface={interface}: no such interface with an IP address. "
            f"Try one of {', '.join(usable)}."
        )
    return usable[interface]


def require_pidfds() -> None:
    """Raises UserError if the kernel lacks pidfds, through which the agent watches processes."""
    try:
        os.close(linux.pidfd_open(os.getpid()))
    except OSError as error:
        raise UserError(f"pidfd_open: {error.strerror}. It needs Linux 5.3 or later.") from None


def require_readable(files: Sequence[str]) -> None:
    """Raises UserError if a file is missing here, or may not be read.

    Any other error may be the storage's own, and says nothing about this node.
    """
    for file in files:
        try:
            Path(file).open("rb").close()
        except (FileNotFoundError, PermissionError) as error:
            raise UserError(f"it cannot open {file}: {error.strerror}. Is it mounted?") from None
        except OSError:
            pass


def check_health(monitor: HealthMonitor, request: wire.CheckHealth) -> wire.HealthReport:
    """Checks the hardware, and that the data can be opened. This blocks."""
    ours = [process.pid for process in psutil.Process().children(recursive=True)]
    findings = monitor.check(ours, diagnostics=request.thorough)
    try:
        require_readable(request.data_files)
    except UserError as error:
        findings.append(HealthFinding(DATA, "exclude", "storage", None, str(error)))
    return wire.HealthReport(findings, port_rates=monitor.port_rates)


# Its ranks.


async def probe(group: WorkerGroup, run: RunDirectory) -> wire.ProbeResults:
    """Asks each rank where it is, and tests whether the run's storage answers."""
    running = {rank: worker for rank, worker in group.by_rank().items() if not worker.done}
    for worker in running.values():
        worker.probe_reply = None
    group.tell_all(link.Probe())
    storage = asyncio.create_task(_try_storage(_touch, run.root / f".probe-{group.ranks[0]}"))
    await _await_answers(group, running.values(), lambda worker: worker.probe_reply)
    answers = {
        rank: worker.probe_reply for rank, worker in group.by_rank().items() if worker.probe_reply
    }
    silent = {
        rank: _describe_silent(worker) for rank, worker in running.items() if not worker.probe_reply
    }
    return wire.ProbeResults(answers, silent, await storage is not None)


async def collect_evidence(group: WorkerGroup, run: RunDirectory, ask_nccl: bool) -> None:
    """Saves the ranks' stacks and flight recorders, and NCCL's report if asked, before a halt."""
    workers = group.by_rank()
    group.signal_all(link.STACKS_SIGNAL)
    # The signal's handler reads frames without the GIL, and can crash if a thread wakes meanwhile.
    await asyncio.sleep(_DUMP_SECONDS)
    group.tell_all(link.KeepEvidence())
    files = {"nccl-ras.txt": await nccl_report()} if ask_nccl else {}
    await _await_answers(group, workers.values(), lambda worker: worker.evidence_kept)
    for rank, worker in workers.items():
        with contextlib.suppress(OSError):
            files[f"rank-{rank}.stacks.txt"] = worker.take_dumped_stacks()
    await _try_storage(_write_all, run.evidence(group.attempt), files)


async def nccl_report() -> bytes:
    """Asks NCCL's RAS service, which NCCL 2.24 and later run inside the ranks, for its status."""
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


async def attach_logs(
    exits: list[wire.RankExit], attempt: int, run: RunDirectory, node: str
) -> None:
    """Adds the end of its log to each exit that came with no report.

    A rank that NCCL or the C++ runtime aborted has said why only there.
    """
    for rank_exit in exits:
        if rank_exit.failed is not None:
            continue
        if rank_exit.rank is None:
            path = run.node_log(node)
        else:
            path = run.rank_log(attempt, rank_exit.rank)
        rank_exit.log = await _try_storage(_tail, path) or ""


async def _await_answers(
    group: WorkerGroup, workers: Collection[Worker], has_answered: Callable[[Worker], object]
) -> None:
    """Waits until each of the workers has answered or fallen silent, or the time is up."""

    def nobody_is_awaited() -> bool:
        now = time.monotonic()
        return all(
            has_answered(worker) or now - worker.heartbeat_at > _SILENT_SECONDS
            for worker in workers
        )

    deadline = time.monotonic() + _ANSWER_SECONDS
    while time.monotonic() < deadline:
        if await group.changed.until(nobody_is_awaited, _POLL_SECONDS):
            return


def _describe_silent(worker: Worker) -> wire.SilentRank:
    state = "gone"
    with contextlib.suppress(psutil.Error):
        state = psutil.Process(worker.process.pid).status()
    phase = worker.heartbeat.phase if worker.heartbeat else "starting"
    return wire.SilentRank(time.monotonic() - worker.heartbeat_at, state, phase)


async def _try_storage[T](work: Callable[..., T], *arguments: object) -> T | None:
    """Calls `work` in a thread. Gives None if the storage fails, or does not answer in time."""
    with contextlib.suppress(OSError):
        return await asyncio.wait_for(in_thread(work, *arguments), _STORAGE_SECONDS)
    return None


def _touch(path: Path) -> bool:
    """Creates and removes a file. Any answer from the file system will do, even a refusal."""
    with contextlib.suppress(OSError):
        path.touch()
        path.unlink()
    return True


def _write_all(folder: Path, files: dict[str, bytes]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        if content:
            (folder / name).write_bytes(content)


def _tail(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _LOG_BYTES))
        return file.read().decode(errors="replace")
