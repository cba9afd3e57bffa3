"""One torchrun and its workers, as in torchelastic. A worker is the process that serves a rank."""

import asyncio
import contextlib
import os
import secrets
import signal
import socket
import struct
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import psutil

from ...run.journal.events import Step
from ...run.link import messages as link
from ...run.link.stacks import ThreadStack
from ...run.system.processes import nice_session
from .. import protocol as wire
from ..channel import Channel
from ..waiting import Condition, Tasks
from .processes import ForkServer, WatchedProcess
from .snapshots import SnapshotReplicator

# The pid, user and group in Linux's struct ucred.
_CREDENTIALS = struct.Struct("3i")
_LAST_MESSAGES_SECONDS = 1.0
# A script that reports no steps is taken to have started up this long after its launch.
_STEPLESS_START_UP_SECONDS = 10.0
_START_UP_PHASES = ("starting", "indexing", "restoring", "first_step")
_decoder: msgspec.json.Decoder[link.FromRank] = msgspec.json.Decoder(link.FromRank)


@dataclass
class Worker:
    """One rank's process, its connection to the agent, and the last things that it has said."""

    local_rank: int
    process: WatchedProcess
    channel: Channel
    stacks_descriptor: int
    """The descriptor, in the worker's process, of the file to which it dumps its stacks."""
    connected: bool = True
    imports_done: link.ImportsDone | None = None
    heartbeat: link.Heartbeat | None = None
    heartbeat_at: float = field(default_factory=time.monotonic)
    failure: link.Failed | None = None
    probe_reply: link.ProbeReply | None = None
    stacks: list[ThreadStack] | None = None
    evidence_kept: bool = False
    done: bool = False
    _dumped_bytes: int = 0

    def take_dumped_stacks(self) -> bytes:
        """Reads what STACKS_SIGNAL has had it write since the last call. The file is in memory."""
        dumps = Path(f"/proc/{self.process.pid}/fd/{self.stacks_descriptor}").read_bytes()
        new, self._dumped_bytes = dumps[self._dumped_bytes :], len(dumps)
        return new

    @property
    def has_failed(self) -> bool:
        """Whether it has reported an exception, or died before it was done."""
        died = not self.process.alive and self.process.exit_code != 0
        return self.failure is not None or (died and not self.done)

    @property
    def failed_to_start(self) -> bool:
        """Whether it failed before the end of its first step, with no known cause."""
        starting = self.heartbeat is None or self.heartbeat.phase in _START_UP_PHASES
        killed = self.process.exit_code == -signal.SIGKILL
        explained = self.failure is not None and self.failure.cause is not None
        return self.has_failed and starting and not killed and not explained


class WorkerGroup:
    """A node's workers and the torchrun that started them. A group is launched at most once.

    `start` begins the workers' imports, and the group is warm when they are done. `assign` gives
    it ranks in an attempt: from then on it passes their snapshots to the replicator, and their
    messages and failures to the supervisor. `launch` sets them training, and `kill` ends them.
    If the attempt is halted before the launch, `unassign` keeps the group for the next one.
    """

    def __init__(
        self,
        size: int,
        fork_server: ForkServer,
        replicator: SnapshotReplicator,
        tasks: Tasks,
        tell_supervisor: Callable[[wire.ControlMessage], None],
        on_step: Callable[[Step], None],
    ) -> None:
        self.size = size
        self.workers: dict[int, Worker] = {}
        """Those that have connected, by local rank."""
        self.changed = Condition()
        """Notified when a process exits, or a worker says something that `Worker` records."""
        self.attempt = 0
        self.ranks = range(0)
        self._fork_server = fork_server
        self._replicator = replicator
        self._tasks = tasks
        self._tell_supervisor = tell_supervisor
        self._on_step = on_step
        self._assigned = False
        self._killed = False
        self._config: link.AttemptConfig | None = None
        self._launched_at = 0.0
        self._has_stepped = False
        self._reported_exits: set[int | None] = set()
        self._oom_kills_before = 0

    async def start(self, environment: Mapping[str, str], *, standby: bool) -> None:
        """Starts the torchrun. A standby does its imports at the lowest priority."""
        # An abstract socket leaves no file behind, and the kernel vouches for who connects.
        name = f"outlast-{secrets.token_hex(12)}"
        self._server = await asyncio.start_unix_server(self._serve, "\0" + name)
        extra = {link.AGENT_SOCKET: name}
        if standby:
            extra[link.STANDBY] = "1"
        self._torchrun = self._fork_server.start_torchrun(environment, extra, self._on_change)

    def assign(self, attempt: int, first_rank: int) -> None:
        """Gives the group its ranks in an attempt, and reports any that has already failed."""
        self.attempt = attempt
        self.ranks = range(first_rank, first_rank + self.size)
        self._assigned = True
        self._reported_exits = set()
        self._oom_kills_before = _oom_kills()
        self._report_exits()

    def unassign(self) -> None:
        """Stops passing on the workers' messages and failures."""
        self._assigned = False

    def launch(self, config: link.AttemptConfig, node: str) -> None:
        """Tells each worker its rank, at which it begins to train."""
        self._config = config
        self._launched_at = time.monotonic()
        for rank in self.ranks:
            self.tell(rank, link.Assignment(rank, node, config))

    async def kill(self) -> list[int]:
        """Kills all its processes at once, stopped ones too. Gives the pids that would not die."""
        self._killed = True
        self._server.close()
        workers = list(self.workers.values())
        tree = self._process_tree()
        # Each of these leads a process group, which also holds what a dead rank left behind.
        leaders = [self._torchrun, *(worker.process for worker in workers)]
        for leader in leaders:
            leader.signal(signal.SIGKILL)  # A fork server may be woken before it has its group.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(leader.pid, signal.SIGKILL)
        others = []
        for process in tree:
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                if all(process.pid != leader.pid for leader in leaders):
                    others.append(WatchedProcess(process.pid, self.changed.notify_all))
                    process.kill()
        killed = leaders + others
        await self.changed.until(lambda: not any(each.alive for each in killed), wire.KILL_SECONDS)
        # A rank's last message may say that its snapshot is complete.
        await self.changed.until(
            lambda: not any(worker.connected for worker in workers), _LAST_MESSAGES_SECONDS
        )
        self.unassign()
        for each in killed:
            each.reap()
        return [each.pid for each in killed if each.alive]

    def tell(self, rank: int, message: link.ToRank) -> None:
        """Sends a message to the worker that serves `rank`, if there is one here."""
        if rank in self.ranks and (worker := self.workers.get(self.ranks.index(rank))):
            worker.channel.send(message)

    def tell_all(self, message: link.ToRank) -> None:
        for worker in self.workers.values():
            worker.channel.send(message)

    def signal_all(self, number: int) -> None:
        for worker in self.workers.values():
            worker.process.signal(number)

    def restore_priority(self) -> bool:
        """Restores the usual CPU priority to a standby's threads that are still importing.

        Gives False if that is not allowed, or if a process is stopped. A new group is then faster.
        """
        usual = os.getpriority(os.PRIO_PROCESS, 0)
        for process in self._process_tree():
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                if process.status() == psutil.STATUS_STOPPED:
                    return False
                for thread in process.threads():
                    if os.getpriority(os.PRIO_PROCESS, thread.id) <= usual:
                        continue
                    try:
                        os.setpriority(os.PRIO_PROCESS, thread.id, usual)
                    except PermissionError:
                        return False
                    nice_session(process.pid, 0)
        return True

    @property
    def is_warm(self) -> bool:
        """Whether every worker has done its imports."""
        ready = [worker for worker in self.workers.values() if worker.imports_done]
        return len(ready) == self.size

    @property
    def is_launched(self) -> bool:
        return self._config is not None

    @property
    def is_past_start_up(self) -> bool:
        """Whether training is under way, so that warming a standby no longer delays it."""
        if not self.is_launched:
            return False
        if self._has_stepped:
            return True
        stepless = any(heartbeat.phase == "script" for heartbeat in self.heartbeats().values())
        return stepless and time.monotonic() - self._launched_at > _STEPLESS_START_UP_SECONDS

    @property
    def has_failed(self) -> bool:
        return self._torchrun_died or any(worker.has_failed for worker in self.workers.values())

    @property
    def failed_to_start(self) -> bool:
        """Whether a worker failed with no known cause before the attempt had made a step."""
        if self._has_stepped:
            return False
        return any(worker.failed_to_start for worker in self.workers.values())

    def by_rank(self) -> dict[int, Worker]:
        return {self.ranks[local_rank]: worker for local_rank, worker in self.workers.items()}

    def heartbeats(self) -> dict[int, link.Heartbeat]:
        """Gives each rank's last heartbeat, with its age added to the time without progress."""
        now = time.monotonic()
        aged = {}
        for rank, worker in self.by_rank().items():
            if heartbeat := worker.heartbeat:
                still_seconds = heartbeat.still_seconds + now - worker.heartbeat_at
                aged[rank] = msgspec.structs.replace(heartbeat, still_seconds=still_seconds)
        return aged

    def rank_exits(self) -> list[wire.RankExit]:
        """Describes each rank that has failed, or the torchrun if it alone has died."""
        exits = []
        for rank, worker in self.by_rank().items():
            if worker.has_failed:
                code = worker.process.exit_code
                out_of_memory = code == -signal.SIGKILL and _oom_kills() > self._oom_kills_before
                exits.append(wire.RankExit(rank, worker.failure, code, out_of_memory))
        if self._torchrun_died and not exits:
            exits.append(wire.RankExit(None, exit_code=self._torchrun.exit_code))
        return exits

    @property
    def _torchrun_died(self) -> bool:
        return not self._torchrun.alive and self._torchrun.exit_code != 0

    def _process_tree(self) -> list[psutil.Process]:
        """Finds the torchrun, the workers and all their descendants."""
        tree: list[psutil.Process] = []
        for root in [self._torchrun, *(worker.process for worker in self.workers.values())]:
            with contextlib.suppress(psutil.Error):
                if root.alive and all(root.pid != known.pid for known in tree):
                    parent = psutil.Process(root.pid)
                    tree += [parent, *parent.children(recursive=True)]
        return tree

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Serves one connection from this user: a worker's, or the torchrun's fork server's."""
        channel = Channel(reader, writer)
        credentials = channel.socket.getsockopt(
            socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size
        )
        pid, user, _ = _CREDENTIALS.unpack(credentials)
        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(channel):
            first = await channel.receive(_decoder) if user == os.getuid() else None
            if isinstance(first, link.ForkServerReady):
                self._fork_server.register(pid, channel, first)
                await channel.receive(_decoder)  # It hangs up once it is woken.
            elif isinstance(first, link.Hello):
                process = WatchedProcess(pid, self._on_change)
                await self._listen(
                    Worker(first.local_rank, process, channel, first.stacks_descriptor)
                )

    async def _listen(self, worker: Worker) -> None:
        self.workers[worker.local_rank] = worker
        try:
            while True:
                self._receive(worker, await worker.channel.receive(_decoder))
        finally:
            worker.connected = False
            self.changed.notify_all()

    def _receive(self, worker: Worker, message: link.FromRank) -> None:
        """Records what a worker says about its own state, and relays everything else."""
        match message:
            case link.Heartbeat():
                worker.heartbeat = message
                worker.heartbeat_at = time.monotonic()
                return
            case link.ImportsDone():
                worker.imports_done = message
            case link.ProbeReply():
                worker.probe_reply = message
            case link.Stacks():
                worker.stacks = message.threads
            case link.EvidenceKept():
                worker.evidence_kept = True
            case link.Failed():
                worker.failure = message
            case link.Done():
                worker.done = True
                self._relay(worker, message)
            case _:
                self._relay(worker, message)
                return
        self._on_change()

    def _relay(self, worker: Worker, message: link.FromRank) -> None:
        """Passes a rank's message to the replicator or the supervisor."""
        if not self._assigned:
            return
        rank = self.ranks[worker.local_rank]
        match message:
            case link.NeedSlots():
                self._tasks.start(self._replicator.lend(rank, message))
            case link.Staging():
                self._replicator.staging(rank, message.slot)
            case link.Staged() if self._config:
                key = wire.SnapshotKey(message.step, self.attempt, self._config.ranks, rank)
                self._replicator.staged(key, message)
                if worker.local_rank == 0:
                    self._tell_supervisor(wire.RankMessage(self.attempt, rank, message))
            case link.JournalEvent():
                self._tell_supervisor(wire.RankMessage(self.attempt, rank, message))
                if isinstance(message.event, Step):
                    self._on_step(message.event)
                    self._has_stepped = True
            case (
                link.StepParts() | link.Paused() | link.NotFinite() | link.Rejected() | link.Done()
            ):
                self._tell_supervisor(wire.RankMessage(self.attempt, rank, message))

    def _on_change(self) -> None:
        self.changed.notify_all()
        if self._assigned and not self._killed:
            self._report_exits()

    def _report_exits(self) -> None:
        """Tells the supervisor, once each, of the ranks that have ended by themselves."""
        for worker in self.workers.values():
            if worker.process.exit_code == 0 and not worker.done:  # A script called os._exit(0).
                worker.done = True
                self._relay(worker, link.Done(worker.heartbeat.step if worker.heartbeat else 0))
        for rank_exit in self.rank_exits():
            if rank_exit.rank not in self._reported_exits:
                self._reported_exits.add(rank_exit.rank)
                self._tell_supervisor(wire.RankFailed(self.attempt, rank_exit))


def _oom_kills() -> int:
    """Reads how many processes the kernel has killed for want of memory since it booted."""
    counters = dict(line.split() for line in Path("/proc/vmstat").read_text().splitlines())
    return int(counters.get("oom_kill", 0))
