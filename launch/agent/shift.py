"""A crew's part in one attempt: relays between its ranks, the keeper and the supervisor."""

import signal
import time
from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from ...run.journal.events import Step
from ...run.link import messages as rank
from .. import protocol as wire
from ..waiting import Tasks
from .crew import Crew, Member
from .machine import out_of_memory_kills
from .snapshots import SnapshotReplicator

_SETTLING_SECONDS = 10.0
_START_UP = ("starting", "indexing", "restoring", "first_step")


class Shift:
    def __init__(
        self,
        crew: Crew,
        claim: wire.WarmUp,
        keeper: SnapshotReplicator,
        tasks: Tasks,
        steps: deque[Step],
        tell_supervisor: Callable[[wire.ControlMessage], None],
    ) -> None:
        self.crew, self.attempt = crew, claim.attempt
        self.ranks = range(claim.first_rank, claim.first_rank + crew.size)
        self.config: rank.AttemptConfig | None = None
        self._steps, self._has_stepped = steps, False
        self._keeper, self._tasks, self._tell_supervisor = keeper, tasks, tell_supervisor
        self._reported: set[int | None] = set()
        self._kills_before = out_of_memory_kills()
        crew.on_message, crew.on_change = self._hear, self._report_trouble
        self._report_trouble()

    def launch(self, config: rank.AttemptConfig, node: str) -> None:
        self.config, self._launched_at = config, time.monotonic()
        for local_rank, number in enumerate(self.ranks):
            self.crew.tell(local_rank, rank.Assignment(number, node, config))

    @property
    def settled(self) -> bool:
        """Whether start-up is over, so that warming a standby no longer delays it."""
        if self.config is None:
            return False
        stepless = any(beat.phase == "script" for beat in self.beats().values())
        return self._has_stepped or (
            stepless and time.monotonic() - self._launched_at > _SETTLING_SECONDS
        )

    @property
    def failed_to_start(self) -> bool:
        """Whether a rank failed before the end of its first step, with no known cause."""
        return not self._has_stepped and any(
            member.in_trouble
            and (member.beat is None or member.beat.phase in _START_UP)
            and member.process.exit_code != -signal.SIGKILL
            and not (member.failed and member.failed.cause)
            for member in self.crew.members.values()
        )

    def members(self) -> dict[int, Member]:
        return {self.ranks[local]: member for local, member in self.crew.members.items()}

    def beats(self) -> dict[int, rank.Heartbeat]:
        now = time.monotonic()
        return {
            number: replace(beat, still_seconds=beat.still_seconds + now - member.beat_at)
            for number, member in self.members().items()
            if (beat := member.beat)
        }

    def rank_exits(self) -> list[wire.RankExit]:
        rank_exits = [
            wire.RankExit(number, member.failed, member.process.exit_code)
            for number, member in self.members().items()
            if member.in_trouble
        ]
        for rank_exit in rank_exits:
            killed = rank_exit.exit_code == -signal.SIGKILL
            rank_exit.out_of_memory = killed and out_of_memory_kills() > self._kills_before
        if self.crew.lost_torchrun and not rank_exits:
            rank_exits.append(wire.RankExit(None, exit_code=self.crew.torchrun.exit_code))
        return rank_exits

    def _report_trouble(self) -> None:
        for member in self.crew.members.values():
            if member.process.exit_code == 0 and not member.done:  # a script's os._exit(0)
                member.done = True
                self._hear(member, rank.Done(member.beat.step if member.beat else 0))
        for rank_exit in self.rank_exits():
            if rank_exit.rank not in self._reported:
                self._reported.add(rank_exit.rank)
                self._tell_supervisor(wire.RankFailed(self.attempt, rank_exit))

    def _hear(self, member: Member, message: rank.FromRank) -> None:
        number = self.ranks[member.local_rank]
        match message:
            case rank.NeedSlots():
                self._tasks.start(self._keeper.lend(number, message))
            case rank.Staging():
                self._keeper.staging(number, message.slot)
            case rank.Staged() if self.config:
                key = wire.SnapshotKey(message.step, self.attempt, self.config.ranks, number)
                self._keeper.staged(key, message)
                if member.local_rank == 0:
                    self._tell_supervisor(wire.RankMessage(self.attempt, number, message))
            case (
                rank.JournalEvent()
                | rank.Paused()
                | rank.NotFinite()
                | rank.Rejected()
                | rank.Done()
            ):
                self._tell_supervisor(wire.RankMessage(self.attempt, number, message))
                if isinstance(message, rank.JournalEvent) and isinstance(message.event, Step):
                    self._steps.append(message.event)
                    self._has_stepped = True
