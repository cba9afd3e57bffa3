"""Gives the ranks new code and settings, and goes back to the old ones if those make no step.

`outlast restart` freezes them in a numbered folder, and asks for that number. Then:

    WAITING -> the new ranks import, beside the old -> the old stop and save -> ON TRIAL

The first step of the trial journals `Restarted`, which makes the folder the run's version. Until
then the attempt is void, so nothing that it saves is ever loaded, by this supervisor or the next.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from ...run import requests
from ...run.control.restarting import plan_restart
from ...run.errors import UserError
from ...run.frozen import FrozenRun
from ...run.journal import events as ev
from ...run.link import messages as rank
from ...run.requests import PendingRequest
from ...run.schedule.in_force import settings_in_force, with_restarts
from ...run.settings import Settings, store_settings
from ...run.text import duration
from .. import protocol as wire
from ..policy.verdict import PlannedRestart, Verdict
from ..waiting import in_thread
from . import clock
from .connections import AgentConnections
from .services import Services


@dataclass
class Candidate:
    """New code and settings that have passed their checks, and have yet to make a step."""

    asked: PendingRequest
    frozen: FrozenRun
    event: ev.Restarted
    """What the journal gets if they do."""
    warming: asyncio.Task[None] | None = None


@dataclass
class Trial:
    """The attempt in which a candidate has to make a step."""

    candidate: Candidate
    settings: Settings
    saved_step: int
    """The step that it must go on from. That is on disk, whatever it does to the snapshots."""
    began: float
    needs_step: bool
    """A script that reports none has only to last."""
    failure: Verdict | None = None
    """Set if the supervisor has seen it go wrong in a way that no rank reports."""

    def changes(self, prefix: str) -> bool:
        """Whether it changes a setting whose key begins like this."""
        return any(key.startswith(prefix) for key in self.candidate.event.values)


def running_folder(services: Services) -> FrozenRun | None:
    """Gives the run's version in this job. None if the supervisor was given no frozen code."""
    if restarted := services.state.restarted:
        return FrozenRun.numbered(services.run, restarted.submission)
    return services.frozen


def program_of(services: Services, trial: Trial | None = None) -> wire.Program | None:
    """Gives what the ranks are to run: the run's version, unless another is on trial."""
    if trial:
        return _program(trial.candidate.frozen, trial.settings)
    frozen = running_folder(services)
    return _program(frozen, services.settings) if frozen else None


def _program(frozen: FrozenRun, settings: Settings) -> wire.Program:
    return wire.Program(str(frozen.folder), settings.model_dump_json())


class Versions:
    """Takes each request for a restart, or for another next job, from its check to its answer."""

    def __init__(self, services: Services, connections: AgentConnections) -> None:
        self.waiting: Candidate | None = None
        self.trial: Trial | None = None
        self._services = services
        self._connections = connections
        self._is_open = False
        self._can_preload = False
        self._answers: dict[str, tuple[bool, str]] = {}

    def open(self, *, can_preload: bool) -> None:
        """Begins to take restarts. `can_preload` says if two groups of ranks fit in memory."""
        self._is_open = True
        self._can_preload = can_preload

    def close(self) -> None:
        """Takes no more restarts, and refuses the one that is under way."""
        self._is_open = False
        self.refuse("the job ended before the new code had made a step, so it is not used")

    def take_answer(self, name: str) -> tuple[bool, str] | None:
        """Gives whether the request was granted and a text, once that is known."""
        return self._answers.pop(name, None)

    async def admit(self, asked: PendingRequest, ranks: int) -> None:
        """Checks a new request. It is answered at once, unless it is a restart that may go on."""
        try:
            if isinstance(asked.request, requests.Stage):
                await self._stage(asked, asked.request.submission)
            elif isinstance(asked.request, requests.Restart):
                await self._admit_restart(asked, asked.request.submission, ranks)
        except (UserError, OSError) as error:
            self._answers[asked.name] = False, str(error)

    def withdraw(self, name: str) -> None:
        """Forgets a restart whose request has been deleted, unless its trial has begun."""
        if self.waiting and self.waiting.asked.name == name:
            self._drop_waiting()

    def refuse(self, why: str) -> None:
        """Gives up the restart that waits or is on trial. The next attempt runs the old code."""
        candidate = self.trial.candidate if self.trial else self.waiting
        if candidate:
            self._answers[candidate.asked.name] = False, why
            self._drop_waiting()
            self.trial = None

    def needed_restart(self, active: Sequence[str]) -> PlannedRestart | None:
        """Has the new ranks import, and gives a restart once they have. Call it at each tick."""
        if (candidate := self.waiting) is None:
            return None
        if self._can_preload and candidate.warming is None:
            candidate.warming = self._services.tasks.start(self._preload(candidate, active))
        if candidate.warming and not candidate.warming.done():
            return None
        return PlannedRestart(f"{candidate.asked.by} asked for a restart with new code")

    def note_halt(self) -> None:
        """Call it as an attempt ends. Ranks that are still importing go on in the trial."""
        if self.waiting and self.waiting.warming:
            self.waiting.warming.cancel()

    async def begin_trial(self, saved_step: int, ranks: int) -> Trial | None:
        """Puts the waiting restart on trial in the next attempt, if it still suits the run."""
        if (candidate := self.waiting) is None:
            return None
        try:
            candidate.event = await self._plan(candidate.frozen, ranks)
        except (UserError, OSError) as error:
            self.refuse(str(error))
        if self.waiting is candidate:
            settings, needs_step = self._settings_of(candidate), self._services.state.reports_steps
            self.waiting = None
            self.trial = Trial(candidate, settings, saved_step, clock.monotonic(), needs_step)
        return self.trial

    def heeds(self, message: rank.Message) -> bool:
        """Whether to act on what a rank says. The trial's first step makes it the run's version."""
        if (trial := self.trial) is None:
            return True
        if trial.failure:
            return False
        match message:
            case rank.Rejected():  # broken code would have every checkpoint set aside
                return False
            case rank.NotFinite(step=step, loss=loss):
                self._fail(trial, f"step {step} has loss {loss}")
            case rank.JournalEvent(event=ev.Restored(step=step)) if (
                self._services.workload.has_snapshots and step != trial.saved_step
            ):
                self._fail(trial, f"it loaded step {step}, and not step {trial.saved_step}")
            case rank.JournalEvent(event=ev.Step(step=step)) if step > self._services.state.step:
                self._adopt(trial)
        return trial.failure is None

    def review(self, *, complete: bool) -> None:
        """Judges a script's trial by the clock, since nothing else bounds its wait for a step.

        `complete` says whether every rank has ended well.
        """
        trial, services = self.trial, self._services
        if trial is None or trial.failure or services.workload.always_reports_steps:
            return
        limit = services.settings.watchdog.startup_seconds
        is_due = bool(services.state.pids) and clock.monotonic() - trial.began > limit
        if not trial.needs_step and (is_due or complete):
            self._adopt(trial)
        elif is_due:
            self._fail(trial, f"it has reported no step in {duration(limit)}")

    async def _admit_restart(self, asked: PendingRequest, number: int, ranks: int) -> None:
        frozen = await self._owners_folder(asked, number)
        event = await self._plan(frozen, ranks)
        if not self._is_open:
            raise UserError("the run is between two jobs. Ask again once it trains.")
        if self.waiting or self.trial:
            raise UserError("another restart is under way. Ask again once that has ended.")
        self.waiting = Candidate(asked, frozen, event)

    async def _stage(self, asked: PendingRequest, number: int) -> None:
        services = self._services
        frozen = await self._owners_folder(asked, number)
        if number <= (services.state.newest_submission or 0):
            raise UserError(f"the run has a newer submission than {frozen.folder}")
        await in_thread(frozen.read_known_settings)  # this job's code has to submit it
        services.journal.write(ev.Staged(number, asked.by))
        await in_thread(services.journal.sync)  # whoever queues the next job reads it from there
        services.changes.notify_all()
        self._answers[asked.name] = True, f"the next job will run {frozen.folder}"

    async def _owners_folder(self, asked: PendingRequest, number: int) -> FrozenRun:
        """Gives the folder, unless anyone but the run's owner has had a hand in the request."""
        if not asked.is_owners:
            raise UserError(f"only the run's owner can give it new code, and {asked.by} has asked")
        frozen = FrozenRun.numbered(self._services.run, number)
        await in_thread(frozen.refuse_unless_mine)
        return frozen

    async def _plan(self, frozen: FrozenRun, ranks: int) -> ev.Restarted:
        if (running := running_folder(self._services)) is None:
            raise UserError("this supervisor has no frozen code to go back to")
        return await in_thread(plan_restart, running, frozen, self._services.state.copy(), ranks)

    def _settings_of(self, candidate: Candidate) -> Settings:
        """Gives the settings that would be in force with the candidate."""
        state = self._services.state.copy()
        state.apply(candidate.event)
        return settings_in_force(self._services.given, state)

    async def _preload(self, candidate: Candidate, active: Sequence[str]) -> None:
        """Has the nodes import the new code. If it fails there, training is never interrupted."""
        timeout = self._services.settings.watchdog.startup_seconds
        request = wire.Preload(_program(candidate.frozen, self._settings_of(candidate)))
        asked = dict.fromkeys(active, request)
        replies = await self._connections.ask(asked, wire.Preloaded, timeout)
        problems = [f"on {node}: {reply.error}" for node, reply in replies.items() if reply.error]
        late = [n for n in asked if n not in replies and self._connections.is_present(n)]
        problems += [f"on {node} within {duration(timeout)}" for node in late]
        if problems:
            self.refuse(f"the run trains on, since the new code does not import {problems[0]}")

    def _drop_waiting(self) -> None:
        """Forgets the waiting restart, and has its standby replaced by one with the old code."""
        candidate, self.waiting = self.waiting, None
        if candidate and candidate.warming and (program := program_of(self._services)):
            candidate.warming.cancel()
            self._connections.send(self._services.state.pids, wire.Preload(program))

    def _fail(self, trial: Trial, evidence: str) -> None:
        trial.failure = Verdict("user_error", (evidence,))
        self._services.changes.notify_all()

    def _adopt(self, trial: Trial) -> None:
        services, candidate = self._services, trial.candidate
        event = candidate.event
        event.step, event.by = services.state.step, candidate.asked.by
        event.request = candidate.asked.name
        self.trial = None
        services.journal.write(event)
        self._connections.announce_settings(services.settings)
        services.tasks.start(self._store_settings(candidate))

    async def _store_settings(self, candidate: Candidate) -> None:
        """Brings the run's settings.yaml up to date, and then answers."""
        services, event = self._services, candidate.event
        try:
            settings = with_restarts(services.given, services.state)
            await in_thread(store_settings, services.run.root, settings)
        except OSError as error:
            services.warn(f"{services.run.settings} still has the old settings: {error}")
        await in_thread(services.journal.sync)
        after = f" after step {event.step}" if services.state.reports_steps else ""
        self._answers[event.request] = True, f"restarted{after} with {candidate.frozen.folder}"
