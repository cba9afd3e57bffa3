"""What W&B is told, as a pure function of the journal: every publisher makes the same rows."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from ...run.journal import events as ev
from ...run.model.weights import by_layer
from ...run.progress import incident_and_action
from ...run.text import at_step
from ..ledger.nodes import ROLES
from ..summary.figures import failures_by_node, steering
from .curves import Curves, Values
from .gauges import Gauges

STEP_AXIS, TIME_AXIS = "train/step", "run/hours"
AXES = {
    **dict.fromkeys(["train", "validation"], STEP_AXIS),
    **dict.fromkeys(["live", "run", "time", "checkpoint", "cluster", "node"], TIME_AXIS),
    **dict.fromkeys(["gradient_norm", "weight_norm"], TIME_AXIS),
}
LIVE = ("loss", "grad_norm", "tokens_per_second", "mfu")
MOST_NODES_WITH_CURVES = 128

_LEDGER_SECONDS = 10.0
_MILESTONES = (
    ev.Started,
    ev.Restored,
    ev.Incident,
    ev.Rewound,
    ev.Ended,
    ev.NodeExcluded,
    ev.NodeReadmitted,
)


@dataclass(frozen=True)
class Alert:
    title: str
    text: str
    level: Literal["INFO", "WARN", "ERROR"]


@dataclass(frozen=True)
class HistoryRow:
    number: int
    """W&B's own step: milliseconds into the run, made to rise strictly. Unlike a count of rows, it
    stays right when a dying host takes with it the end of a journal that was already published."""
    values: Values
    alert: Alert | None


@dataclass(frozen=True)
class SummaryTable:
    columns: tuple[str, ...]
    rows: list[list[Any]]


class WandbHistory:
    def __init__(self) -> None:
        self.gauges = Gauges()
        self._curves = Curves()
        self._began: float | None = None
        self._number = -1
        self._ledger_shown = 0.0
        self._nodes_with_curves: set[str] = set()

    def rows(self, event: ev.AnyEvent) -> Iterator[HistoryRow]:
        self.gauges.apply(event)
        if self._began is None:
            self._began = event.t
        elapsed = max(event.t - self._began, 0.0)
        clock = {"_timestamp": event.t}
        for values in self._curves.rows(event, self.gauges.step):
            yield HistoryRow(self._next_number(elapsed), values | clock, None)
        if values := self._news(event) | self._ledger(event):
            values |= {TIME_AXIS: elapsed / 3600, **clock}
            # A command on a run at rest only repeats how the run had ended.
            ending_repeated = (started := self.gauges.run.started) and not started.trains
            yield HistoryRow(
                self._next_number(elapsed), values, None if ending_repeated else _alert(event)
            )

    def config(self) -> dict[str, Any]:
        """What the settings alone do not say of the run's course, and of what its speed is of."""
        ledger = self.gauges.ledger
        known = steering(ledger) | {"software": self.gauges.run.software.copy()}
        if setup := ledger.setup:
            known |= {name: getattr(setup, name) for name in ("device", "kernels", "peak_source")}
        return {name: value for name, value in known.items() if value}

    def tables(self) -> dict[str, SummaryTable]:
        gauges = self.gauges
        incidents = [
            [
                (incident := each.incident).step,
                self._hours(incident.noticed),
                incident.cause,
                incident.rank,
                incident.suspect,
                ", ".join(incident.nodes),
                incident.action,
                round(each.downtime_seconds, 1),
                each.steps_lost,
                "\n".join(incident.evidence),
                incident.advice,
            ]
            for each in gauges.ledger.interruptions
        ]
        failures = failures_by_node(gauges.ledger)
        nodes = [
            [node, role, failures[node], gauges.warnings.get(node, "")]
            for node, role in gauges.roles().items()
        ]
        interventions = [
            [each.event.step, self._hours(each.event.t), each.describe(), each.by]
            for each in gauges.ledger.interventions
        ]
        columns = (
            "step hours cause rank suspect excluded action downtime_seconds steps_lost "
            "evidence advice"
        )
        return {
            "incidents": SummaryTable(tuple(columns.split()), incidents),
            "nodes": SummaryTable(("node", "role", "failures", "last_warning"), nodes),
            "steering": SummaryTable(("step", "hours", "what", "by"), interventions),
        }

    def _hours(self, time: float) -> float:
        return round((time - (self._began or 0.0)) / 3600, 4)

    def _next_number(self, elapsed: float) -> int:
        self._number = max(self._number + 1, int(elapsed * 1000))
        return self._number

    def _news(self, event: ev.AnyEvent) -> Values:
        match event:
            case ev.Step():
                step = self.gauges.step
                live = {f"live/{name}": step[name] for name in LIVE if name in step}
                return {"live/step": event.step, **live}
            case ev.Restored() | ev.Rewound():
                return {"live/step": event.step}
            case ev.Norms():
                sections = {"gradient_norm": event.gradients, "weight_norm": event.weights}
                return {"live/step": event.step} | {
                    f"{section}/{layer}": norm
                    for section, norms in sections.items()
                    for layer, norm in by_layer(norms).items()
                }
            case ev.Saved():
                return {
                    "checkpoint/step": event.step,
                    "checkpoint/seconds": event.seconds,
                    "checkpoint/bytes": event.bytes,
                }
            case ev.NodeHealth():
                return self._health(event)
        return {}

    def _ledger(self, event: ev.AnyEvent) -> Values:
        due = isinstance(event, ev.Step) and event.t - self._ledger_shown >= _LEDGER_SECONDS
        if not due and not isinstance(event, _MILESTONES):
            return {}
        self._ledger_shown = event.t
        ledger, run = self.gauges.ledger, self.gauges.run
        values: Values = {f"time/{name}": seconds for name, seconds in ledger.seconds.items()}
        values |= {"run/failures": len(ledger.failures), "run/attempt": run.attempt}
        if ledger.ettr is not None:
            values["run/ettr"] = ledger.ettr
            values["run/ettr_is_upper_bound"] = int(ledger.is_stepless)
        if not due:  # roles change only at milestones
            roles = Counter(self.gauges.roles().values())
            values |= {f"cluster/{role}_nodes": roles[role] for role in ROLES}
        return values

    def _health(self, event: ev.NodeHealth) -> Values:
        values: Values = {}
        for node, readings in self.gauges.readings.items():
            for name, value in readings.items():
                worst = f"cluster/max_{name}"
                values[worst] = max(values.get(worst, value), value)
            if len(self._nodes_with_curves) < MOST_NODES_WITH_CURVES:
                self._nodes_with_curves.add(node)
            if node in self._nodes_with_curves and node in event.readings:
                values |= {f"node/{name}/{node}": value for name, value in readings.items()}
        return values


def _alert(event: ev.AnyEvent) -> Alert | None:
    match event:
        case ev.Incident() if event.killed_saving or not event.planned:
            text = [incident_and_action(event), *event.evidence]
            return Alert(f"{event.cause} {at_step(event.step)}", "\n".join(text), "WARN")
        case ev.NodeExcluded():
            return Alert(f"Excluded {event.node}", event.reason, "WARN")
        case ev.Ended(state="failed"):
            return Alert("The run has failed", event.reason, "ERROR")
        case ev.Ended(state="finished"):
            return Alert("The run has finished", event.reason, "INFO")
    return None
