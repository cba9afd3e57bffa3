"""Where a run stands, as worked out from its journal. A supervisor and `status` share it."""

from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, fields
from typing import Any, Literal

import msgspec

from ..settings.stored import with_dotted
from ..system.processes import ProcessId
from ..workload import Workload
from . import events as ev
from .causes import Cause
from .coverage import Coverage
from .pace import Pace
from .recent import RecentSteps

FOLD = "fold.json"
_FOLD_VERSION = 2
_KEPT_ANSWERS = 100
_KEPT_BESTS = 32


@dataclass(frozen=True)
class Adjustment:
    """What the last `Adjusted` event for one setting said of it."""

    value: Any
    instead_of: Any
    step: int


@dataclass
class RunState:
    """The result of applying each of a journal's events in order.

    Unlike the ledger's accounts, it does not grow with the number of steps. Only events change
    it, so the journal's writer and every reader arrive at the same state.
    """

    state: Literal["starting", "training", "recovering", ev.Ending] = "starting"
    step: int = 0
    furthest_step: int = 0
    """The highest step that has been made since the last rewind."""
    attempt: int = 0
    started: ev.Started | None = None
    restored: ev.Restored | None = None
    ended: ev.Ended | None = None
    leaving: Cause | None = None
    """Why the present job is ending, until an incident has recorded that."""
    pids: dict[str, list[int]] = field(default_factory=dict)
    """The process ids of the ranks that are running now, by node."""
    active: list[str] = field(default_factory=list)
    agents: dict[str, ProcessId] = field(default_factory=dict)
    addresses: dict[str, tuple[str, int] | None] = field(default_factory=dict)
    """Where each agent listens for its buddies."""
    excluded: set[str] = field(default_factory=set)
    released: set[str] = field(default_factory=set)
    """The nodes that the run has had in this job, and has no longer."""
    spare_jobs: dict[str, str | None] = field(default_factory=dict)
    """The spare jobs that wait or run, each with its node once it has one."""
    spare_jobs_refused: str | None = None
    """Why no spare job can be had, if none can."""
    move: ev.MoveQueued | None = None
    """The full-size job that waits to take the run over."""
    pace: Pace = field(default_factory=Pace)
    best_steps: dict[str, ev.StepTimes] = field(default_factory=dict)
    """The fastest steps so far, by the digest of their work."""
    slowdown: ev.Slowdown | None = None
    """What this supervisor has last found of a slowdown that is not over."""
    fired_faults: list[dict[str, Any]] = field(default_factory=list)
    corrupt_devices: list[tuple[int, str, int]] = field(default_factory=list)
    """The index, the node and the local rank of each `corrupt` fault that has happened."""
    check_answers: list[ev.Answer] = field(default_factory=list)
    """What devices have answered in checks for silent corruption, as far as it still counts."""
    coverage: Coverage = field(default_factory=Coverage)
    edits: list[ev.Changed | ev.Skipped] = field(default_factory=list)
    """The changes and skips that make up the `TrainingSchedule`, in the order they were decided."""
    adjustments: dict[str, Adjustment] = field(default_factory=dict)
    """The operational settings that were changed, by dotted key. See `settings_in_force`."""
    settings_revision: int = 0
    """Counts the events that may have altered the settings in force."""
    submission: int | None = None
    """The folder in `jobs/` whose code and settings the ranks last had, other than on trial."""
    staged: int | None = None
    """The folder that was last staged for a next job."""
    restarted: ev.Restarted | None = None
    """The last restart under this supervisor, with the values of all of them."""
    unproven: set[int] = field(default_factory=set)
    """The attempts whose new code has made no step."""
    rewound: ev.Rewound | None = None
    answers: dict[str, ev.Answered] = field(default_factory=dict)
    """The answers to the latest requests, by the request's name."""
    saved_step: int = 0
    """The newest step that the journal knows to have been committed, and not since undone.

    It says how much work a resumed run is owed. Only the disk says which checkpoints exist, through
    `CheckpointFolder.steps`. The two differ after a kill between a commit and its event, and from
    the loss of the newest checkpoint until the ranks restore an older one.
    """
    saved: ev.Saved | None = None
    """The commit of the newest checkpoint, which is that of `saved_step` unless it was undone."""
    recent: RecentSteps = field(default_factory=RecentSteps)
    last_incident: ev.Incident | None = None
    last_failure: ev.Incident | None = None
    """The last incident that was not planned."""
    evaluated_step: int = 0
    norms: ev.Norms | None = None
    traces: dict[int, ev.Traced] = field(default_factory=dict)
    """The last trace of each rank in this attempt."""
    failures: int = 0
    step_seconds: float = 0.0
    """The time spent on steps, whether or not they were kept."""
    forked_at: int = 0
    """The step of another run after which this one began."""
    software: dict[str, str] = field(default_factory=dict)
    """The versions and hashes that were last recorded."""

    @classmethod
    def of(cls, events: Iterable[ev.AnyEvent]) -> "RunState":
        state = cls()
        for event in events:
            state.apply(event)
        return state

    def copy(self) -> "RunState":
        return deepcopy(self)

    @property
    def workload(self) -> Workload:
        """What the run last started with. A script's arguments are not journalled."""
        return self.workload_of(self.started.script if self.started else ())

    def workload_of(self, script: Sequence[str]) -> Workload:
        """Gives the workload with what its ranks have last shown: whether Outlast restores them."""
        has_state = self.restored is not None and self.restored.source != "script"
        return Workload.of(script, has_state=has_state)

    @property
    def reports_steps(self) -> bool:
        """Whether steps show the run's progress. Not for a script that has yet to use `Tracker`."""
        return self.workload.always_reports_steps or self.restored is not None

    @property
    def known_step(self) -> int | None:
        """`step`, or None if the run does not report steps."""
        return self.step if self.reports_steps else None

    @property
    def step_under_way(self) -> int | None:
        """The step after `step`, or None if the run does not report steps.

        The final check and save count as part of the run's last step.
        """
        if self.known_step is None:
            return None
        return self.step if self.step == self.recent.last_step else self.step + 1

    @property
    def newest_submission(self) -> int | None:
        """The folder in `jobs/` that a next job should run."""
        return max(filter(None, (self.submission, self.staged)), default=None)

    @property
    def checks_are_on(self) -> bool:
        """Whether the ranks look for silent corruption. Earlier releases journalled no checks."""
        numerics = self.started.settings.get("numerics", {}) if self.started else {}
        if "replay_every_steps" not in numerics or not self.workload.uses_recipe:
            return False
        return any(
            each.value if (each := self.adjustments.get(f"numerics.{key}")) else numerics.get(key)
            for key in ("replay_every_steps", "matmul_every_steps")
        )

    def is_in_doubt(self, step: int) -> bool:
        """Whether a check has failed or tied, and the rollback of that step is not over."""
        limits = [*self.coverage.disputed.values(), self.coverage.spoiled_after]
        rewound = self.rewound
        if rewound and rewound.spoiled_after is not None and self.attempt <= rewound.attempt:
            limits.append(rewound.step)  # a kill may have left later checkpoints in place
        return any(limit is not None and step > limit for limit in limits)

    def may_load(self, attempt: int, step: int) -> bool:
        """Whether that attempt's snapshot or unfinished save of `step` may be used."""
        return not (self.is_void(attempt) or self.coverage.is_spoiled(step))

    def is_void(self, attempt: int) -> bool:
        """Whether that attempt's snapshots and unfinished saves must never be loaded.

        That is so after a rewind, and for as long as its code is on trial.
        """
        return attempt in self.unproven or bool(self.rewound and attempt <= self.rewound.attempt)

    def apply(self, event: ev.AnyEvent) -> None:
        """Brings the state up to date with the journal's next event."""
        if isinstance(event, ev.Step):
            self.apply_steps([event])
        else:
            self._apply_other(event)

    def apply_steps(self, steps: Sequence[ev.Step]) -> None:
        """Does as `apply` for one or more steps in a row, which is quicker than one at a time."""
        furthest, seconds = self.furthest_step, self.step_seconds
        for step in steps:
            seconds += step.seconds
            if step.step > furthest:
                furthest = step.step
        self.step, self.furthest_step, self.step_seconds = steps[-1].step, furthest, seconds
        self.recent.add(steps)
        self.pace.count_steps(steps)

    def _apply_other(self, event: ev.AnyEvent) -> None:
        self.pace.apply(event)
        match event:
            case ev.Started():
                self._apply_start(event)
            case ev.NodeJoined():
                self.agents[event.node] = event.agent
                self.addresses[event.node] = event.address
                self.released.discard(event.node)
            case ev.NodeExcluded():
                self.excluded.add(event.node)
            case ev.NodeReadmitted():
                self.excluded.discard(event.node)
            case ev.NodeReleased():
                self.released.add(event.node)
            case ev.SpareJobSubmitted():
                self.spare_jobs[event.job] = None
                self.spare_jobs_refused = None
            case ev.SpareJobStarted():
                self.spare_jobs[event.job] = event.node
            case ev.SpareJobEnded():
                self.spare_jobs.pop(event.job, None)
            case ev.SpareJobsRefused():
                self.spare_jobs_refused = event.reason
            case ev.MoveQueued():
                self.move = event
            case ev.MoveWithdrawn():
                self.move = None
            case ev.Launched():
                self.attempt = event.attempt
                self.pids = event.pids
                self.traces = {}
                self.coverage.launch()
                self.active = list(event.pids)
                self.recent.launch(event)
                if event.on_trial:
                    self.unproven.add(event.attempt)
                else:
                    self.submission = event.submission
                if self.known_step is None:  # it may never report a step
                    self.state = "training"
            case ev.Restored():
                self.state = "training"
                self.step = event.step
                self.restored = event
                self.recent.restore(event)
                self.saved_step = min(self.saved_step, event.step)  # a newer one was damaged
                self.evaluated_step = min(self.evaluated_step, event.step)
                self.software |= event.software
                self.coverage.restore(self.active, event.step)
                self._follow_checks()
            case ev.Incident():
                self._apply_incident(event)
            case ev.Leaving():
                self.leaving = event.cause
            case ev.FaultFired():
                self.fired_faults.append(event.fault)
                if event.device:
                    self.corrupt_devices.append((event.index, *event.device))
            case ev.Checked():
                if event.answers is not None:
                    self.check_answers = event.answers
                usable = {*self.active, *(self.agents.keys() - self.excluded - self.released)}
                self.coverage.check(event, self.active, usable)
                if (
                    self.started and not self.checks_are_on
                ):  # it was under way as they were turned off
                    self.coverage.pause()
            case ev.Ended():
                self.state = event.state
                self.ended = event
                self.move = None
                self.spare_jobs = {}
                self.pids = {}
            case ev.Saved() if event.step >= self.saved_step:
                self.saved_step = event.step
                self.saved = event
                self.coverage.first_saved = self.coverage.first_saved or event.step
            case ev.Evaluated():
                self.evaluated_step = event.step
            case ev.BestSteps():
                self.best_steps[event.work] = event.times
                self.best_steps = dict(list(self.best_steps.items())[-_KEPT_BESTS:])
            case ev.Slowdown():
                self.slowdown = None if event.cause == "over" else event
            case ev.Norms():
                self.norms = event
            case ev.Traced():
                self.traces[event.rank] = event
            case ev.Changed():
                self.edits.append(event)
                self.recent.change(event)
                self._note_granted(event)
            case ev.Adjusted():
                self._apply_adjustment(event)
            case ev.Restarted():
                self._apply_restart(event)
            case ev.Staged():
                self.staged = event.submission
            case ev.Rewound():
                self._go_to(event.step)
                self.rewound = event
                self.coverage.rewind(event)
                if event.skip:
                    self.edits.append(event.skip)
                self._note_granted(event)
            case ev.Forked():
                self._go_to(event.step)
                self.edits = list(event.edits)
                self.forked_at = event.step
                self.coverage.fork(event)
            case ev.Answered():
                self.answers[event.request] = event
                self.answers = dict(list(self.answers.items())[-_KEPT_ANSWERS:])

    def _apply_start(self, event: ev.Started) -> None:
        """Forgets the last supervisor's nodes and ranks. The run's progress stays."""
        self.state = "starting"
        self.started = event
        self.restarted = None
        self.slowdown = None
        self.ended = None
        self.move = None
        self.leaving = None
        self.pids = {}
        self.active = []
        self.agents = {}
        self.addresses = {}
        self.excluded = set()
        self.released = set()
        self.spare_jobs = {}
        self.spare_jobs_refused = None
        self.software |= event.software
        self._drop_overridden(event.settings)

    def _apply_restart(self, event: ev.Restarted) -> None:
        """Goes on as if the supervisor had started with the restart's code and settings."""
        earlier = self.restarted.values if self.restarted else {}
        self.restarted = msgspec.structs.replace(event, values=earlier | event.values)
        self.submission = event.submission
        self.unproven.discard(self.attempt)
        self.software |= event.software
        if started := self.started:
            settings = with_dotted(started.settings, event.values)
            software = started.software | event.software
            self.started = msgspec.structs.replace(started, settings=settings, software=software)
            self._drop_overridden(settings)
        self._note_granted(event)
        if self.state == "training":
            self._follow_checks()

    def _apply_adjustment(self, event: ev.Adjusted) -> None:
        self.adjustments = self.adjustments | {
            key: Adjustment(value, event.instead_of.get(key), event.step)
            for key, value in event.values.items()
        }
        self.settings_revision += 1
        self._note_granted(event)
        if self.state == "training":
            self._follow_checks()

    def _follow_checks(self) -> None:
        if self.checks_are_on:
            self.coverage.begin(self.active, self.step)
        else:
            self.coverage.pause()

    def _drop_overridden(self, settings: dict[str, Any]) -> None:
        """Ends the adjustment of each key that the user has since edited in their own settings."""

        def stands(key: str, replaced: Any) -> bool:
            section, _, name = key.partition(".")
            return bool(settings.get(section, {}).get(name, replaced) == replaced)

        adjusted = self.adjustments.items()
        self.adjustments = {key: each for key, each in adjusted if stands(key, each.instead_of)}
        self.settings_revision += 1

    def _apply_incident(self, event: ev.Incident) -> None:
        self.state = "recovering"
        self.pids = {}
        self.last_incident = event
        if not event.planned:
            self.last_failure = event
            self.failures += 1
        if event.action in ("requeue", "stop"):
            self.leaving = None
        if event.cause == "numerics" and event.step is not None:
            # A script's rank whose own loss was finite may have reported that step.
            if event.step != self.step_under_way:
                self.step = min(self.step, event.step - 1)
            if event.action == "skip_batch":
                self.edits.append(ev.Skipped(event.step, event.step))

    def _go_to(self, step: int) -> None:
        """Puts the run at a checkpoint, as if no later step had been made."""
        self.step = self.furthest_step = self.saved_step = self.evaluated_step = step
        self.norms = None

    def _note_granted(self, event: ev.Changed | ev.Adjusted | ev.Restarted | ev.Rewound) -> None:
        """Counts the request as answered, so that a kill before `Answered` cannot repeat it."""
        if event.request:
            self.answers[event.request] = ev.Answered(event.request, event.by, True, "done")


def _fold_format() -> list[str]:
    return [str(_FOLD_VERSION), *(each.name for each in fields(RunState))]


@dataclass
class Fold:
    """A cache of the state after a segment's first `offset` bytes. It may be deleted."""

    offset: int
    state: RunState
    format: list[str] = field(default_factory=_fold_format)

    def is_current(self) -> bool:
        """Whether it was written with this release's fields. Otherwise it would take defaults."""
        return self.format == _fold_format()
