"""Validation loss for each source, on the same held-out sequences every time."""

import time
from dataclasses import dataclass
from functools import partial

import torch.distributed as dist

from ..run.journal.events import Evaluated
from ..run.link.base import ControlClient
from ..run.schedule import TrainingSchedule
from .batches import Batches
from .data.corpus import Corpus
from .data.stream import Stream
from .trainer import Trainer


@dataclass
class Evaluator:
    schedule: TrainingSchedule
    link: ControlClient
    trainer: Trainer
    batches: Batches
    stream: Stream

    def run_if_due(self, step: int) -> None:
        every = self.schedule.base.data.validate_every_steps
        if not every or (step % every and step != self.schedule.last_step):
            return
        began, corpus = time.perf_counter(), self.stream.corpus_at(step)
        losses = {source: self._loss(corpus, source) for source in corpus.validation_sizes}
        self.link.record(Evaluated(step, losses, time.perf_counter() - began))

    def _loss(self, corpus: Corpus, source: str) -> float:
        train, count = self.schedule.base.train, corpus.validation_sizes[source]
        size, total = train.global_batch, 0.0
        read = partial(corpus.validation_sample, source)
        for first in range(0, count, size):
            self.link.enter("data")
            batch = self.batches.any_samples(read, range(first, min(first + size, count)))
            self.link.enter("evaluating")
            loss = self.trainer.evaluate(batch)
            dist.all_reduce(loss)
            total += loss.item()
        return total / (count * train.seq_len)
