"""What W&B is told, as a pure function of the journal: every publisher makes the same rows."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ...run.journal import events as ev
from ...run.journal.state import RunState
from ...run.model.weights import by_layer
from ...run.progress import incident_and_action
from ...run.text import at_step
from ..alert import Alert
from ..ledger.interruptions import Interruption
from ..ledger.nodes import ROLES
from ..summary.figures import steering_fields
from .breakdown import BreakdownCurves
from .curves import Curves, Values
from .gauges import Gauges

STEP_AXIS, TIME_AXIS = "train/step", "run/hours"
AXES = {
    **dict.fromkeys(["train", "validation", "scores", "metrics"], STEP_AXIS),
    **dict.fromkeys(["live", "run", "time", "checkpoint", "cluster", "node"], TIME_AXIS),
    **dict.fromkeys(["gradient_norm", "weight_norm", "breakdown", "slowest"], TIME_AXIS),
}
LIVE = ("loss", "grad_norm", "tokens_per_second", "mfu")
MOST_NODES_WITH_CURVES = 128

# The ledger's totals are sent this often, and at each of these events.
_LEDGER_SECONDS = 10.0
_LEDGER_EVENTS = (
    ev.Started,
    ev.Restored,
    ev.Incident,
    ev.Rewound,
    ev.Ended,
    ev.NodeExcluded,
    ev.NodeReadmitted,
    ev.NodeReleased,
)


@dataclass(frozen=True)
class HistoryRow:
    """The values of one call to `wandb.log`, and the alert that goes with them."""

    number: int
    """W&B's own step: milliseconds into the run, made to rise strictly. Unlike a count of rows, it
    stays right when a dying host takes with it the end of a journal that was already published."""
    values: Values
    alert: Alert | None


@dataclass(frozen=True)
class SummaryTable:
    """A table for the W&B run's summary."""

    columns: tuple[str, ...]
    rows: list[list[Any]]


class WandbHistory:
    """Turns the journal's events into the rows, config and tables of one W&B run."""

    def __init__(self) -> None:
        self.gauges = Gauges()
        self._curves = Curves()
        self._breakdown = BreakdownCurves()
        self._began: float | None = None
        self._number = -1
        self._ledger_shown = 0.0
        self._nodes_with_curves: set[str] = set()

    def rows(self, event: ev.AnyEvent) -> Iterator[HistoryRow]:
        """Takes in the next event, and gives the rows that it adds."""
        self.gauges.apply(event)
        if self._began is None:
            self._began = event.t
        elapsed = max(event.t - self._began, 0.0)
        clock = {"_timestamp": event.t}
        for values in self._curves.rows(event, self.gauges.run, self.gauges.step):
            yield HistoryRow(self._next_number(elapsed), values | clock, None)
        if values := self._event_values(event) | self._ledger_values(event):
            values |= {TIME_AXIS: elapsed / 3600, **clock}
            alert = _alert(event, self.gauges.run)
            yield HistoryRow(self._next_number(elapsed), values, alert)

    def config(self) -> dict[str, Any]:
        """Gives what the settings do not say: the run's edits, software and hardware."""
        ledger = self.gauges.ledger
        known = {**steering_fields(ledger), "software": ledger.run.software.copy()}
        if restored := ledger.run.restored:
            known |= {
                name: getattr(restored, name) for name in ("device", "kernels", "peak_source")
            }
        return {name: value for name, value in known.items() if value}

    def tables(self) -> dict[str, SummaryTable]:
        """Gives the tables of incidents, nodes and steering as they stand now, by name."""
        gauges = self.gauges
        incidents = [self._incident_row(each) for each in gauges.ledger.interruptions]
        failures = gauges.ledger.failures_by_node()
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

    def _incident_row(self, interruption: Interruption) -> list[Any]:
        incident = interruption.incident
        return [
            incident.step,
            self._hours(incident.noticed),
            incident.cause,
            incident.rank,
            incident.suspect,
            ", ".join(incident.nodes),
            incident.action,
            round(interruption.downtime_seconds, 1),
            interruption.steps_lost,
            "\n".join(incident.evidence),
            incident.advice,
        ]

    def _hours(self, time: float) -> float:
        return round((time - (self._began or 0.0)) / 3600, 4)

    def _next_number(self, elapsed: float) -> int:
        self._number = max(self._number + 1, int(elapsed * 1000))
        return self._number

    def _event_values(self, event: ev.AnyEvent) -> Values:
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
            case ev.Breakdown():
                return self._breakdown.values(event, self.gauges.ledger.breakdowns)
            case ev.Saved():
                return {
                    "checkpoint/step": event.step,
                    "checkpoint/seconds": event.seconds,
                    "checkpoint/bytes": event.bytes,
                }
            case ev.NodeHealth():
                return self._health_values(event)
        return {}

    def _ledger_values(self, event: ev.AnyEvent) -> Values:
        due = isinstance(event, ev.Step) and event.t - self._ledger_shown >= _LEDGER_SECONDS
        if not (due or isinstance(event, _LEDGER_EVENTS) or self._is_new_spare(event)):
            return {}
        self._ledger_shown = event.t
        ledger, run = self.gauges.ledger, self.gauges.run
        values: Values = {f"time/{name}": seconds for name, seconds in ledger.seconds.items()}
        values |= {"run/failures": len(ledger.failures), "run/attempt": run.attempt}
        if (goodput := ledger.goodput) is not None:
            values["run/goodput"] = goodput
            values["run/goodput_is_estimated"] = int(ledger.sizes.loss().is_estimated)
        if ledger.ettr is not None:
            values["run/ettr"] = ledger.ettr
            values["run/ettr_is_upper_bound"] = int(ledger.is_stepless)
        if not due:  # a step changes no role
            roles = Counter(self.gauges.roles().values())
            values |= {f"cluster/{role}_nodes": roles[role] for role in ROLES}
        return values

    def _is_new_spare(self, event: ev.AnyEvent) -> bool:
        spare_jobs = self.gauges.run.spare_jobs
        return isinstance(event, ev.NodeJoined) and event.node in spare_jobs.values()

    def _health_values(self, event: ev.NodeHealth) -> Values:
        """Gives the worst of each reading over all nodes, and the first nodes' own readings."""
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


def _alert(event: ev.AnyEvent, run: RunState) -> Alert | None:
    """Gives the alert that the event calls for, if any. `run` is the state after it."""
    if run.started and not run.started.trains:  # an offline edit only repeats how the run ended
        return None
    match event:
        case ev.Incident() if event.killed_saving or not event.planned:
            text = "\n".join([incident_and_action(event), *event.evidence])
            title = f"{event.cause} {at_step(event.step)}"
            return Alert("incident", text, event.step, event.t, title)
        case ev.NodeExcluded():
            return Alert(
                "excluded", event.reason, run.known_step, event.t, f"Excluded {event.node}"
            )
        case ev.Ended(state="failed"):
            return Alert("failed", event.reason, run.known_step, event.t, "The run has failed")
        case ev.Ended(state="finished"):
            return Alert("finished", event.reason, run.known_step, event.t, "The run has finished")
    return None
