"""Validation loss for each source, on the same held-out sequences every time."""

import time
from dataclasses import dataclass
from functools import partial

import torch.distributed as dist

from ...run.journal.events import Evaluated
from ...run.link.client import ControlClient
from ...run.schedule import TrainingSchedule
from ...run.settings import Settings
from ..data.batches import Batches
from ..data.corpus import Corpus
from ..data.stream import Stream
from ..step import StepFlags, StepInfo, StepResult, StepTimer
from ..trainer import Trainer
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
        corpus = self.stream.corpus_at(step)
        losses = {source: self._loss(corpus, source) for source in corpus.validation_sizes}
        self.client.record(Evaluated(step, losses, time.perf_counter() - began))

    def _loss(self, corpus: Corpus, source: str) -> float:
        """Gives the mean loss per token over the source's held-out sequences."""
        train = self.schedule.base.train
        count, size = corpus.validation_sizes[source], train.global_batch
        total = 0.0
        read = partial(corpus.validation_sample, source)
        for first in range(0, count, size):
            self.client.enter("data")
            batch = self.batches.any_samples(read, range(first, min(first + size, count)))
            self.client.enter("evaluating")
            loss = self.trainer.evaluate(batch)
            dist.all_reduce(loss)
            total += loss.item()
        return total / (count * train.seq_len)
