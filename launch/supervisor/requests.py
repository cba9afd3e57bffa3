"""Answers people's requests. Each stays in its file until then, so that no failure loses one."""

import asyncio
import contextlib
import itertools
from dataclasses import dataclass
from typing import Literal, NoReturn

from ...run import requests
from ...run.control.applying import EditApplier
from ...run.control.scoring import record_scores
from ...run.errors import UserError
from ...run.journal import events as ev
from ...run.link import messages as rank
from ...run.requests import PendingRequest
from ...run.saving.readers import readers_after
from ...run.text import duration
from .. import protocol as wire
from ..policy.verdict import PlannedRestart
from ..waiting import in_thread
from . import clock
from .connections import TICK_SECONDS, AgentConnections
from .nodes import NodePool
from .operations import Operations
from .services import Services
from .shutdown import GracefulShutdown
from .versions import Versions


@dataclass
class _Open:
    """A request that has been read, and has yet to be answered."""

    asked: PendingRequest
    after: int
    """The step that the run had made when it was asked."""
    save_failed: bool = False
    """A save has failed since."""
    told: int | None = None
    """The attempt whose ranks have been told."""
    refusal: str = ""
    waits_for: str = ""
    """For a rewind: who is reading a checkpoint that it would move. Training goes on meanwhile."""


class RequestHandler:
    """Reads the requests that commands leave in the run's folder, and sees each to its answer.

    Saves, norms and stops are served while the ranks train. Swaps and edits (changes and rewinds)
    need a restart, for which `RestartPlanner` asks.
    """

    def __init__(
        self,
        services: Services,
        connections: AgentConnections,
        shutdown: GracefulShutdown,
        pool: NodePool,
    ) -> None:
        self.operations = Operations(services, connections)
        self._services = services
        self._connections = connections
        self._shutdown = shutdown
        self._pool = pool
        self._state = services.state
        self.versions = Versions(services, connections)
        self._open: dict[str, _Open] = {}
        self._lock = asyncio.Lock()

    @property
    def _applier(self) -> EditApplier:
        return EditApplier(self._services.run, self._services.settings, self._services.journal)

    async def watch_for_stop(self) -> ev.Ended:
        """Watches for `outlast stop`, and returns if another supervisor has taken over.

        It runs apart from the other requests, any of which may be stuck on storage.
        """
        services = self._services
        while True:
            with contextlib.suppress(OSError):  # the journal's writer reports failing storage
                if await in_thread(services.journal.is_superseded):
                    return ev.Ended("failed", "another supervisor has taken over")
                if not self._shutdown.is_final and (
                    by := await in_thread(requests.who_asked_to_stop, services.run)
                ):
                    services.journal.write(ev.Answered("stop", by, True, "stopping"))
                    self._shutdown.request()
            await asyncio.sleep(TICK_SECONDS)

    async def serve(self) -> NoReturn:
        while True:
            await self.poll()
            await asyncio.sleep(TICK_SECONDS)

    async def poll(self) -> None:
        """Reads the waiting requests, and answers those that can be answered by now."""
        async with self._lock:
            try:
                waiting = await in_thread(requests.waiting, self._services.run)
                readers = await in_thread(self._readers_in_the_way, waiting)
            except OSError:  # the journal's writer reports failing storage
                return
            for name in self._open.keys() - {asked.name for asked in waiting}:
                self.versions.withdraw(name)
            self._open = {a.name: self._open[a.name] for a in waiting if a.name in self._open}
            for asked in waiting:
                if asked.name not in self._open:
                    await self._admit(asked, awaits_reader=asked.name in readers)
            for name, each in self._open.items():
                reader = readers.get(name, "")
                if reader and reader != each.waits_for:
                    self._services.inform(f"the rewind waits, since {reader}")
                each.waits_for = reader
            for each in list(self._open.values()):
                if answer := self._pursue(each):
                    await self._answer(each.asked, *answer)

    def _readers_in_the_way(self, waiting: list[PendingRequest]) -> dict[str, str]:
        """Gives, by a rewind's name, who is reading a checkpoint that it would move."""
        return {
            asked.name: str(readers[0])
            for asked in waiting
            if isinstance(asked.request, requests.Rewind)
            and (readers := readers_after(self._services.run, asked.request.step))
        }

    def _ready_edits(self) -> list[PendingRequest]:
        """Gives the changes and rewinds, in order, up to the first that must wait."""
        ready = itertools.takewhile(lambda each: not each.waits_for, self._open.values())
        return [each.asked for each in ready if each.asked.is_edit]

    def needed_restart(self) -> PlannedRestart | None:
        """Gives a restart for the first request that needs the ranks to stop between steps."""
        for each in filter(lambda each: not each.refusal, self._open.values()):
            by, request = each.asked.by, each.asked.request
            if isinstance(request, requests.Swap) and request.node in self._pool.active:
                return PlannedRestart(
                    f"{by} asked for {request.node} to be swapped", suspect=request.node
                )
            if each.asked in self._ready_edits():
                kind = type(request).__name__.lower()
                return PlannedRestart(f"{by} asked for a {kind}")
        return None

    @property
    def has_edits(self) -> bool:
        return any(each.asked.is_edit for each in self._open.values())

    @property
    def rewind_waits(self) -> bool:
        return any(isinstance(each.asked.request, requests.Rewind) for each in self._open.values())

    @property
    def can_rewind(self) -> bool:
        """Whether a rewind waits for nothing but the ranks' end."""
        return any(isinstance(asked.request, requests.Rewind) for asked in self._ready_edits())

    async def refuse_rewinds(self, why: str) -> None:
        async with self._lock:
            for asked in self._ready_edits():
                if isinstance(asked.request, requests.Rewind):
                    await self._answer(asked, False, why)

    async def apply_edits(self, *, rewinds: bool = True) -> None:
        """Applies or refuses the edits that are ready, and stops at a rewind unless `rewinds`.

        Call it only while no rank is training. For rewinds, no save may be under way either.
        """
        async with self._lock:
            for asked in self._ready_edits():
                if isinstance(asked.request, requests.Rewind) and not rewinds:
                    return
                self._services.journal.write(outcome := await self._consider(asked))
                if not isinstance(outcome, ev.Answered):
                    self._services.journal.write(await self._carry_out(outcome))
                await self._close(asked)

    async def _consider(self, asked: PendingRequest) -> ev.Changed | ev.Rewound | ev.Answered:
        timeout = self._services.settings.watchdog.startup_seconds
        try:
            return await asyncio.wait_for(in_thread(self._applier.consider, asked), timeout)
        except TimeoutError:
            why = f"its files could not be read within {duration(timeout)}"
            return ev.Answered(asked.name, asked.by, False, why)

    async def _carry_out(self, edit: ev.Changed | ev.Rewound) -> ev.Answered:
        """Carries out an edit that has been journalled, and waits out stalled storage."""
        services, warned = self._services, False
        deadline = clock.monotonic() + services.settings.watchdog.storage_seconds
        while True:
            try:
                return await in_thread(self._applier.carry_out, edit)
            except UserError as error:
                if clock.monotonic() > deadline or self._shutdown.is_stopping:
                    raise
                if not warned:
                    services.warn(f"waiting for storage: {error}")
                warned = True
            await asyncio.sleep(TICK_SECONDS)

    def note_failed_save(self) -> None:
        for each in self._open.values():
            each.save_failed = True

    def refuse_swap(self, node: str) -> None:
        for each in self._open.values():
            if each.asked.request == requests.Swap(node):
                each.refusal = f"no spare can take {node}'s place, within recovery.max_exclusions"

    async def _admit(self, asked: PendingRequest, *, awaits_reader: bool) -> None:
        """Opens a new request, unless it has been answered before or is refused at once."""
        if asked.name in self._state.answers:
            return await self._close(asked)
        # Refused now, it costs no restart. Behind another edit, it can be judged only after that.
        if asked.is_edit and not (self.has_edits or awaits_reader):
            outcome = await self._consider(asked)
            if isinstance(outcome, ev.Answered):
                return await self._answer(asked, False, outcome.text)
        ranks = len(self._pool.active) * self._services.settings.cluster.ranks_per_node
        await self.versions.admit(asked, ranks)
        self._open[asked.name] = _Open(asked, self._state.step)
        return None

    def _pursue(self, each: _Open) -> tuple[bool, str] | None:
        """Moves a request along. Once there is an answer, gives if it is granted, and its text."""
        services, state, request = self._services, self._state, each.asked.request
        if each.refusal:
            return False, each.refusal
        match request:
            case str():
                return False, f"{each.asked.name} is no request: {request}"
            case requests.Adjust() | requests.Profile() | requests.DumpStacks():
                return self.operations.pursue(each.asked)
            case requests.Restart() | requests.Stage():
                return self.versions.take_answer(each.asked.name)
            case requests.Score():
                return record_scores(services.journal, each.asked, request)
            case requests.StopJob():
                this_job = state.started.job if state.started else None
                if not self._shutdown.can_requeue or request.job not in (None, this_job):
                    return False, "it was meant to stop an earlier job"
                self._shutdown.request()
                return True, "stopping"
            case requests.RecordNorms() if not services.workload.uses_recipe:
                return False, f"{services.run.root} supervises a script, which has its own norms"
            case requests.Save() | requests.Swap() if not services.workload.has_snapshots:
                return False, (
                    f"{services.run.root} supervises a script, which takes no requests "
                    "until it has given Tracker its state"
                )
            case requests.Save():
                if state.saved_step > each.after:
                    return True, f"saved step {state.saved_step}"
                if each.save_failed:
                    return False, "the save failed; the run's output says why"
                self._tell_ranks(each, "save")
            case requests.RecordNorms():
                if state.norms and state.norms.step > each.after:
                    return True, f"measured the norms at step {state.norms.step}"
                self._tell_ranks(each, "norms")
            case requests.Swap() if self._pool.active:
                return self._pursue_swap(request.node, each.asked.by)
        return None

    def _pursue_swap(self, node: str, by: str) -> tuple[bool, str] | None:
        if node not in self._pool.names:
            return False, f"{node[:100]} is not one of the run's nodes; `outlast status` lists them"
        if node in self._pool.active:
            return None
        self._pool.exclude(node, f"as {by} asked")
        return True, f"{node} is out for the rest of this job"

    def _tell_ranks(self, each: _Open, what: Literal["save", "norms"]) -> None:
        if self._state.state == "training" and each.told != self._state.attempt:
            each.told = self._state.attempt
            each.after = min(each.after, self._state.step)
            message = wire.TellRanks(rank.Requested(what, each.after))
            self._connections.send(self._pool.active, message)

    async def _answer(self, asked: PendingRequest, granted: bool, text: str) -> None:
        self._services.journal.write(ev.Answered(asked.name, asked.by, granted, text))
        await self._close(asked)

    async def _close(self, asked: PendingRequest) -> None:
        self._open.pop(asked.name, None)
        await in_thread(self._applier.remove_request, asked)
