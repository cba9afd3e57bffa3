"""The run's present figures, which the W&B and the Prometheus publisher both send."""

from ...run.journal import events as ev
from ...run.schedule import TrainingSchedule
from ...run.settings import Settings
from ...run.settings.stored import upgraded
from ..ledger import Ledger
from ..ledger.nodes import Role, present_roles


class Gauges:
    """A ledger, and the latest value of whatever else the journal reports."""

    def __init__(self) -> None:
        self.ledger = Ledger()
        self.run = self.ledger.run
        self.time = 0.0
        """When the last event was written."""
        self.step: dict[str, float] = {}
        """The last step's figures, less those that it did not report."""
        self.metrics: dict[str, float | None] = {}
        """The last value of each recorded metric, which may be from an earlier step."""
        self.saved: ev.Saved | None = None
        self.validation: dict[str, float] = {}
        self.readings: dict[str, dict[str, float]] = {}
        self.warnings: dict[str, str] = {}
        """Each node's last warning, or why it was excluded."""
        self._schedule: TrainingSchedule | None = None
        """Set once the batch is known to vary, by a change or a ramp, to count the tokens."""

    def apply(self, event: ev.AnyEvent) -> None:
        self.ledger.apply(event)
        self.time = event.t
        match event:
            case ev.Step():
                self.step = self._step_figures(event)
                self.metrics |= event.metrics
            case ev.Started():
                self.readings = {}
            case ev.Saved():
                self.saved = event
            case ev.Restored() | ev.Changed() | ev.Restarted() if self.run.started and (
                self.run.edits or self.run.started.settings.get("train", {}).get("batch_ramp")
            ):
                settings = Settings.model_validate(upgraded(self.run.started.settings))
                self._schedule = TrainingSchedule.of(settings, self.run)
            case ev.Rewound():
                self.step = {}
                self.metrics = {}
                self.validation = {}
            case ev.Evaluated():
                self.validation = event.losses
            case ev.NodeHealth():
                self.readings |= {node: _known(values) for node, values in event.readings.items()}
            case ev.NodeExcluded():
                self.warnings[event.node] = event.reason
                self.readings.pop(event.node, None)
            case ev.Notice(level="warning") if event.node:
                self.warnings[event.node] = event.text

    def roles(self) -> dict[str, Role]:
        return dict(sorted(present_roles(self.run).items()))

    def _step_figures(self, step: ev.Step) -> dict[str, float]:
        """Gives the figures of a step that the ledger has just taken in."""
        made, restored = self.ledger.steps.made, self.run.restored
        figures = {"loss": step.loss, "grad_norm": step.grad_norm, "lr": step.lr}
        if not (made and restored):
            return _known(figures)
        speed = made[-1].speed
        figures |= {
            "step_seconds": speed.step_seconds,
            "tokens_per_second": speed.tokens_per_second,
            "mfu": speed.mfu,
            "data_seconds": step.data_seconds if self.run.workload.uses_recipe else None,
            "save_seconds": step.save_seconds / speed.steps,
            "memory_bytes": step.memory_bytes or None,
            "tokens": step.step * restored.tokens_per_step or None,
        }
        if schedule := self._schedule:
            figures["tokens"] = schedule.tokens(step.step)
        return _known(figures)


def _known(values: dict[str, float | None]) -> dict[str, float]:
    return {name: value for name, value in values.items() if value is not None}
