"""Where a run stands: the fold over the journal that a supervisor and `status` share."""

from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from ..system.processes import ProcessId
from ..workload import Workload
from . import events as ev
from .causes import Cause

FOLD = "fold.json"
_FOLD_VERSION = 1
_KEPT_ANSWERS = 100


@dataclass
class RunState:
    state: Literal["starting", "training", "recovering", ev.Ending] = "starting"
    step: int = 0
    furthest_step: int = 0
    """Since the last rewind."""
    attempt: int = 0
    started: ev.Started | None = None
    restored: ev.Restored | None = None
    ended: ev.Ended | None = None
    leaving: Cause | None = None
    """Why the present job is ending, until an incident has recorded that."""
    pids: dict[str, list[int]] = field(default_factory=dict)
    """Of the ranks that are running now, by node."""
    active: list[str] = field(default_factory=list)
    agents: dict[str, ProcessId] = field(default_factory=dict)
    addresses: dict[str, tuple[str, int] | None] = field(default_factory=dict)
    """Of the agents."""
    excluded: set[str] = field(default_factory=set)
    fired_faults: list[dict[str, Any]] = field(default_factory=list)
    edits: list[ev.Changed | ev.Skipped] = field(default_factory=list)
    """What has altered the run's course, in the order in which it was decided."""
    rewound: ev.Rewound | None = None
    answers: dict[str, ev.Answered] = field(default_factory=dict)
    """To the latest requests, by name."""
    saved_step: int = 0
    evaluated_step: int = 0
    norms: ev.Norms | None = None
    failures: int = 0
    step_seconds: float = 0.0
    """Spent on steps, kept or not."""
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
        return Workload.of(self.started.script if self.started else ())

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
        return None if self.known_step is None else self.step + 1

    def is_void(self, attempt: int) -> bool:
        """Whether a rewind has discarded that attempt's snapshots and unfinished saves."""
        return self.rewound is not None and attempt <= self.rewound.attempt

    def apply(self, event: ev.AnyEvent) -> None:
        match event:
            case ev.Step():
                self.step = event.step
                self.furthest_step = max(self.furthest_step, event.step)
                self.step_seconds += event.seconds
            case ev.Started():
                self.state, self.started, self.ended = "starting", event, None
                self.pids, self.active, self.agents, self.excluded = {}, [], {}, set()
                self.addresses, self.leaving = {}, None
                self.software |= event.software
            case ev.NodeJoined():
                self.agents[event.node], self.addresses[event.node] = event.agent, event.address
            case ev.NodeExcluded():
                self.excluded.add(event.node)
            case ev.NodeReadmitted():
                self.excluded.discard(event.node)
            case ev.Launched():
                self.attempt, self.pids, self.active = event.attempt, event.pids, list(event.pids)
                if self.known_step is None:  # it may never report a step
                    self.state = "training"
            case ev.Restored():
                self.state, self.step, self.restored = "training", event.step, event
                self.saved_step = min(self.saved_step, event.step)  # a newer one was damaged
                self.software |= event.software
            case ev.Incident():
                self.state, self.pids = "recovering", {}
                self.failures += not event.planned
                if event.action in ("requeue", "stop"):
                    self.leaving = None
                if event.cause == "numerics" and event.step is not None:
                    # A script's rank whose own loss was finite may have reported that step.
                    self.step = min(self.step, event.step - 1)
                    if event.action == "skip_batch":
                        self.edits.append(ev.Skipped(event.step, event.step))
            case ev.Leaving():
                self.leaving = event.cause
            case ev.FaultFired():
                self.fired_faults.append(event.fault)
            case ev.Ended():
                self.state, self.ended, self.pids = event.state, event, {}
            case ev.Saved():
                self.saved_step = max(self.saved_step, event.step)
            case ev.Evaluated():
                self.evaluated_step = event.step
            case ev.Norms():
                self.norms = event
            case ev.Changed() | ev.Rewound() | ev.Forked():
                self._steer(event)
            case ev.Answered():
                self.answers[event.request] = event
                self.answers = dict(list(self.answers.items())[-_KEPT_ANSWERS:])

    def _steer(self, event: ev.Changed | ev.Rewound | ev.Forked) -> None:
        if isinstance(event, ev.Changed):
            self.edits.append(event)
        else:
            self.step = self.furthest_step = self.saved_step = self.evaluated_step = event.step
            self.norms = None
        if isinstance(event, ev.Forked):
            self.edits, self.forked_at = list(event.edits), event.step
        elif event.request:  # a kill before the answer must not have it applied twice
            self.answers[event.request] = ev.Answered(event.request, event.by, True, "done")
        if isinstance(event, ev.Rewound):
            self.rewound = event
            self.edits += [event.skip] if event.skip else []


def _fold_format() -> list[str]:
    return [str(_FOLD_VERSION), *(each.name for each in fields(RunState))]


@dataclass
class Fold:
    """The state after a segment's first `offset` bytes. It only saves time, and may be deleted."""

    offset: int
    state: RunState
    format: list[str] = field(default_factory=_fold_format)

    def is_current(self) -> bool:
        """A release with other fields must fold again, or it would take their defaults."""
        return self.format == _fold_format()
