"""The training loop. All that is not training itself attaches to it as a callback."""

import time
from dataclasses import dataclass
from functools import partial

import torch

from ..run.checkpoint.snapshot import Counters
from ..run.journal import events as ev
from ..run.journal.metrics import storable
from ..run.link.client import ControlClient
from ..run.link.messages import Done
from ..run.schedule import TrainingSchedule
from .callbacks.base import Callback
from .checkpoint.saving import Saver
from .data.batches import Batches
from .metrics import Metrics
from .step import StepCost, StepInfo, StepResult, StepTimer, all_reduce_step
from .trainer import Trainer
from .watch.breakdown import BreakdownTimer


@dataclass
class TrainingLoop:
    """Trains from a restored step to the last one, or until the ranks agree to stop."""

    schedule: TrainingSchedule
    client: ControlClient
    batches: Batches
    trainer: Trainer
    saver: Saver
    callbacks: Callback
    timer: StepTimer
    breakdown: BreakdownTimer
    metrics: Metrics

    def run(self, restored_step: int) -> None:
        self.callbacks.before_training(restored_step)
        self.timer.restart()
        for number in range(restored_step + 1, self.schedule.last_step + 1):
            settings = self.schedule.at(number)
            is_first = number == restored_step + 1 or self.schedule.changes_at(number)
            step = StepInfo(number, settings, self.schedule.learning_rate(number), is_first)
            with self.callbacks.around_step(step):
                result = self._train_step(step)
            if result.flags.stop:
                break
            self.callbacks.after_step(step)
        self.breakdown.finish()
        self.callbacks.after_training(self.client.step)
        self.saver.finish()
        self.client.enter("done")
        self.client.send(Done(self.client.step))

    def _train_step(self, step: StepInfo) -> StepResult:
        trainer, saver, callbacks = self.trainer, self.saver, self.callbacks
        part = self.breakdown.part
        trainer.apply_settings(step.settings)

        # Data. The next step's batch is read in the background meanwhile.
        self.client.enter("data")
        began = time.perf_counter()
        samples = self.schedule.samples
        with part("data"):
            batch = self.batches.training(samples(step.number), following=samples(step.number + 1))
        data_seconds = time.perf_counter() - began

        # Forward and backward. The last step's snapshot is being copied beside them.
        self.client.enter("first_step" if step.is_first else "training")
        callbacks.before_forward(step, batch)
        with self.breakdown.passes(len(batch)):
            local_loss = trainer.compute_gradients(batch, partial(callbacks.extra_loss, step))

        # Update. That copy must have ended before the state changes.
        with part("saving"):
            saver.wait_for_copy()
        callbacks.before_update(step)
        before_clipping = partial(callbacks.before_clipping, step, local_loss)
        with part("optimizer"), trainer.showing_norm(before_clipping):
            grad_norm = trainer.update(step.lr)
        local_flags = saver.local_flags(step.number)
        callbacks.after_update(step, local_flags)

        # Report. After the all-reduce every rank has the same result, and so decides alike.
        local_cost = StepCost(data_seconds, saver.take_blocked_seconds(), self._peak_memory())
        with part("sync"):
            loss, flags, cost, metrics = all_reduce_step(
                local_loss, local_flags, local_cost, self.metrics
            )
        result = StepResult(loss / step.settings.tokens_per_step, grad_norm, flags, cost, metrics)
        callbacks.before_report(step, result)
        decision = saver.decide(step.number, flags)
        seconds = self._lap(step)
        with part("sync"):
            self._report(step, result, seconds, has_snapshot=decision.to_buddy)

        # Snapshot. It comes last, so that a step which failed a check on any rank is never saved.
        attempt = self.client.assignment.config.attempt
        counters = Counters(attempt, step.number, self.schedule.position(step.number))
        with part("saving"):
            saver.save(counters, decision)
        return result

    def _lap(self, step: StepInfo) -> float:
        """Ends the step's time. Every rank has waited for the slowest, so it is the slowest's."""
        is_typical = not (step.is_first or self.timer.was_paused)
        seconds = self.timer.lap()
        self.breakdown.end_step(step.number, seconds, step.settings.tokens_per_step, is_typical)
        return seconds

    def _report(
        self, step: StepInfo, result: StepResult, seconds: float, has_snapshot: bool
    ) -> None:
        blocked = min(result.cost.save_seconds, seconds)
        tokens = step.settings.tokens_per_step
        self.client.step = step.number
        self.client.record(
            ev.Step(
                attempt=self.client.assignment.config.attempt,
                step=step.number,
                loss=result.loss,
                seconds=seconds - blocked,
                grad_norm=result.grad_norm,
                lr=step.lr,
                data_seconds=min(result.cost.data_seconds, seconds - blocked),
                save_seconds=blocked,
                memory_bytes=int(result.cost.memory_bytes),
                snapshot=has_snapshot,
                tokens=None if tokens == self.schedule.base.tokens_per_step else tokens,
                metrics=storable(result.metrics),
            )
        )

    def _peak_memory(self) -> int:
        return torch.cuda.max_memory_allocated() if self.trainer.device.type == "cuda" else 0
