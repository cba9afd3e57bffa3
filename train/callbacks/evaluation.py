"""Validation loss for each held-out set, on the same sequences every time."""

import math
import time
from dataclasses import dataclass

from ...run.journal.events import Evaluated, Notice
from ...run.link.client import ControlClient
from ...run.link.messages import JournalEvent
from ...run.schedule import TrainingSchedule
from ...run.schedule.validation import validation_sets
from ...run.settings import Settings
from ..data.batches import Batches
from ..data.held_out import HeldOutReader
from ..data.stream import Stream
from ..step import StepFlags, StepInfo, StepResult, StepTimer
from ..trainer import Trainer
from ..validation import held_out_loss
from .base import Callback


@dataclass
class Evaluator(Callback):
    """Evaluates every `data.validate_every_steps`, and after the last step."""

    schedule: TrainingSchedule
    client: ControlClient
    trainer: Trainer
    batches: Batches
    stream: Stream
    timer: StepTimer
    _is_agreed: bool = False

    def before_training(self, restored_step: int) -> None:
        # A stop or a failure may have come between that step and its evaluation.
        is_missing = restored_step > self.client.assignment.config.evaluated_step
        if is_missing and self._is_due(self.schedule.base, restored_step):
            self._evaluate(restored_step)

    def after_update(self, step: StepInfo, flags: StepFlags) -> None:
        flags.evaluation_due = self._is_due(self.client.in_force(self.schedule.base), step.number)

    def before_report(self, step: StepInfo, result: StepResult) -> None:
        self._is_agreed = result.flags.evaluation_due

    def after_step(self, step: StepInfo) -> None:
        if self._is_agreed:
            with self.timer.paused():
                self._evaluate(step.number)

    def _is_due(self, settings: Settings, step: int) -> bool:
        every = settings.data.validate_every_steps
        return every > 0 and (step % every == 0 or step == self.schedule.last_step)

    def _evaluate(self, step: int) -> None:
        began = time.perf_counter()
        settings, losses, conditions = self.schedule.base, {}, {}
        for held_out in validation_sets(self.schedule, self.stream.record, step):
            most = None if held_out.is_whole else settings.data.validation_sequences
            reader = HeldOutReader(held_out, settings, most)
            if reader.sequences:  # or else they all lay in shards that have been dropped
                size, forward = settings.train.global_batch, self.trainer.evaluate
                loss = held_out_loss(reader, self.batches, size, forward, self.client.enter)
                losses[held_out.name], conditions[held_out.name] = loss, reader.conditions
        for name in [name for name, loss in losses.items() if not math.isfinite(loss)]:
            text = f"the validation loss of {name} at step {step} is {losses.pop(name)}"
            if self.client.assignment.rank == 0:
                self.client.send(JournalEvent(Notice("warning", text)))
        self.client.record(Evaluated(step, losses, time.perf_counter() - began, conditions))
