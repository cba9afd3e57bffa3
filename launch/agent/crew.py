"""One torchrun and its ranks. A crew waits as the standby, serves one attempt, and is killed."""

import asyncio
import contextlib
import os
import secrets
import signal
import socket
import struct
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec
import psutil

from ...run.link import messages as rank
from ...run.system.processes import nice_session
from ..channel import Channel
from ..waiting import Condition
from .process import Process
from .torchruns import Torchruns

_CREDENTIALS = struct.Struct("3i")
_LAST_MESSAGES_SECONDS = 1.0
_decoder: msgspec.json.Decoder[rank.FromRank] = msgspec.json.Decoder(rank.FromRank)


@dataclass
class Member:
    local_rank: int
    process: Process
    channel: Channel
    stacks_descriptor: int
    connected: bool = True
    warm: rank.ImportsDone | None = None
    beat: rank.Heartbeat | None = None
    beat_at: float = field(default_factory=time.monotonic)
    failed: rank.Failed | None = None
    probed: rank.ProbeReply | None = None
    evidence_kept: bool = False
    done: bool = False

    @property
    def in_trouble(self) -> bool:
        died = not self.process.alive and self.process.exit_code != 0
        return self.failed is not None or (died and not self.done)


class Crew:
    def __init__(self, torchruns: Torchruns, changes: Condition) -> None:
        self.size, self._torchruns = torchruns.ranks, torchruns
        self.members: dict[int, Member] = {}
        self.on_message: Callable[[Member, rank.FromRank], None] = lambda member, message: None
        self.on_change: Callable[[], None] = lambda: None
        self._changes = changes

    async def start(self, environment: dict[str, str]) -> None:
        # An abstract socket leaves no file behind. The kernel vouches for who connects.
        name = f"outlast-{secrets.token_hex(12)}"
        self._server = await asyncio.start_unix_server(self._serve, "\0" + name)
        self.torchrun = self._torchruns.start(
            environment | {rank.AGENT_SOCKET: name}, self._changed
        )

    @property
    def warm(self) -> bool:
        return sum(member.warm is not None for member in self.members.values()) == self.size

    @property
    def lost_torchrun(self) -> bool:
        return not self.torchrun.alive and self.torchrun.exit_code != 0

    @property
    def broken(self) -> bool:
        return self.lost_torchrun or any(member.in_trouble for member in self.members.values())

    def is_settled(self) -> bool:
        return self.warm or self.broken

    def _changed(self) -> None:
        self._changes.notify_all()
        self.on_change()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        channel, member = Channel(reader, writer), None
        credentials = channel.socket.getsockopt(
            socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size
        )
        pid, user, _ = _CREDENTIALS.unpack(credentials)
        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(channel):
            hello = await channel.receive(_decoder) if user == os.getuid() else None
            if isinstance(hello, rank.ForkServerReady):
                self._torchruns.hold(pid, channel, hello)
                await channel.receive(_decoder)  # it hangs up once it is woken
            elif isinstance(hello, rank.Hello):
                process = Process(pid, self._changed)
                member = Member(hello.local_rank, process, channel, hello.stacks_descriptor)
                self.members[member.local_rank] = member
                while True:
                    self._hear(member, await channel.receive(_decoder))
        if member:
            member.connected = False
            self._changes.notify_all()

    def _hear(self, member: Member, message: rank.FromRank) -> None:
        match message:
            case rank.Heartbeat():
                member.beat, member.beat_at = message, time.monotonic()
                return
            case rank.ImportsDone():
                member.warm = message
            case rank.ProbeReply():
                member.probed = message
            case rank.EvidenceKept():
                member.evidence_kept = True
            case rank.Failed():
                member.failed = message
            case rank.Done():
                member.done = True
                self.on_message(member, message)
            case _:
                self.on_message(member, message)
                return
        self._changed()

    def tell(self, local_rank: int, message: rank.ToRank) -> None:
        if member := self.members.get(local_rank):
            member.channel.send(message)

    def tell_all(self, message: rank.ToRank) -> None:
        for member in self.members.values():
            member.channel.send(message)

    def _family(self) -> list[psutil.Process]:
        family: list[psutil.Process] = []
        for root in [self.torchrun, *(member.process for member in self.members.values())]:
            with contextlib.suppress(psutil.Error):
                if root.alive and all(root.pid != known.pid for known in family):
                    parent = psutil.Process(root.pid)
                    family += [parent, *parent.children(recursive=True)]
        return family

    def pids(self) -> list[int]:
        return [process.pid for process in self._family()]

    def hurry(self) -> bool:
        """Lifts imports that were giving way. False where that is not allowed, or no help."""
        usual = os.getpriority(os.PRIO_PROCESS, 0)
        for process in self._family():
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

    async def kill(self, seconds: float) -> list[int]:
        """Kills them all at once, stopped ones too. Gives the pids that would not die."""
        self.on_change = lambda: None
        self._server.close()
        members, family = list(self.members.values()), self._family()
        # Each leads a process group, which also holds what a dead rank left behind.
        leaders = [self.torchrun, *(member.process for member in members)]
        for leader in leaders:
            leader.signal(signal.SIGKILL)  # a reserve may be woken before it has its group
            with contextlib.suppress(ProcessLookupError):
                os.killpg(leader.pid, signal.SIGKILL)
        others = []
        for process in family:
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                if all(process.pid != leader.pid for leader in leaders):
                    others.append(Process(process.pid, self._changes.notify_all))
                    process.kill()
        everyone = leaders + others
        await self._changes.until(lambda: not any(each.alive for each in everyone), seconds)
        # A rank's last message may say that its snapshot is complete.
        await self._changes.until(
            lambda: not any(member.connected for member in members), _LAST_MESSAGES_SECONDS
        )
        self.on_message = lambda member, message: None
        for each in everyone:
            each.reap()
        return [each.pid for each in everyone if each.alive]
