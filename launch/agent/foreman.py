"""Takes a node's ranks through each attempt: warmed, launched and halted."""

import asyncio
import signal
from collections import deque
from collections.abc import Callable, Sequence

from ...run.directory import RunDirectory
from ...run.journal.events import Step
from ...run.link import messages as rank
from .. import protocol as wire
from ..health.findings import UNKILLABLE, HealthFinding
from ..protocol import KILL_SECONDS
from ..waiting import Tasks
from . import inquest
from .crew import Crew
from .crews import Crews
from .shift import Shift
from .snapshots import SnapshotReplicator

_REMEMBERED_STEPS = 10_000


class Foreman:
    def __init__(
        self,
        node: str,
        run: RunDirectory,
        keeper: SnapshotReplicator,
        tasks: Tasks,
        tell_supervisor: Callable[[wire.ControlMessage], None],
    ) -> None:
        self._node, self._run, self._keeper = node, run, keeper
        self._tasks, self._tell_supervisor = tasks, tell_supervisor
        self.crews: Crews | None = None
        """None until the supervisor has chosen the device."""
        self.shift: Shift | None = None
        self.steps: deque[Step] = deque(maxlen=_REMEMBERED_STEPS)
        """Of earlier attempts too: a supervisor may die before it can journal them."""
        self._warming: asyncio.Task[object] | None = None
        self._idle = False

    @property
    def ranks(self) -> Sequence[int]:
        return self.shift.ranks if self.shift else ()

    def heartbeat(self) -> wire.Heartbeat:
        shift = self.shift
        return wire.Heartbeat(shift.attempt, shift.beats()) if shift else wire.Heartbeat(0, {})

    def keep_standby_warm(self) -> None:
        if self.crews and (self.shift.settled if self.shift else self._idle):
            self._tasks.start(self.crews.keep_warm())

    async def warm_up(self, claim: wire.WarmUp, host: str) -> wire.WarmedUp | None:
        assert self.crews
        self._warming, self._idle = asyncio.current_task(), False

        def begin_shift(crew: Crew) -> None:
            self.shift = Shift(
                crew, claim, self._keeper, self._tasks, self.steps, self._tell_supervisor
            )

        crew = await self.crews.await_warm(begin_shift)
        if not crew.warm:
            return None
        self.crews.bind(crew)
        await self.crews.await_free_gpus()
        members = [crew.members[local_rank] for local_rank in range(crew.size)]
        port = members[0].warm.store_port if members[0].warm else None
        return wire.WarmedUp([member.process.pid for member in members], (host, port or 0))

    async def launch(self, launch: wire.Launch) -> None:
        assert self.crews
        self._keeper.buddy = launch.buddy
        self._keeper.begin(launch.resumed, self.ranks)
        self._idle = launch.config is None and not launch.excluded
        if launch.config and self.shift:
            self.crews.employ()
            self.shift.launch(launch.config, self._node)
        elif launch.excluded:
            await self.crews.dismiss()

    async def halt(self, drop_unready: bool) -> wire.Halted:
        if self._warming:
            self._warming.cancel()
        shift, rank_exits, findings = self.shift, [], []
        if shift:
            rank_exits, failed_to_start = shift.rank_exits(), shift.failed_to_start
            if shift.config and (stuck := await shift.crew.kill(KILL_SECONDS)):
                message = f"processes {stuck} outlived SIGKILL by {KILL_SECONDS:g} s"
                findings.append(HealthFinding(UNKILLABLE, "exclude", "hang", None, message))
            shift.crew.on_change = lambda: None
            if failed_to_start and self.crews:
                await self.crews.dismiss()  # the fault may lie in the imports that forks inherit
            elif drop_unready and self.crews and not shift.crew.warm:
                await self.crews.drop_standby()
            await inquest.add_logs(rank_exits, shift.attempt, self._run, self._node)
        self.shift = None
        return wire.Halted(rank_exits, await self._keeper.settle(), findings)

    async def dismiss(self) -> None:
        if self.shift and self.shift.config:
            await self.shift.crew.kill(KILL_SECONDS)
        if self.crews:
            await self.crews.dismiss()

    def tell(self, number: int, message: rank.ToRank) -> None:
        if self.shift and number in self.ranks:
            self.shift.crew.tell(self.ranks.index(number), message)

    def signal_ranks(self, number: signal.Signals) -> None:
        for member in self.shift.crew.members.values() if self.shift else ():
            member.process.signal(number)
