"""Two small callbacks that keep the ranks in step with each other and with the watchdog."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass

from ..data.batches import MicroBatch
from ..step import StepInfo, StepResult
from ..watch.collectives import CollectiveTracker
from .base import Callback


@dataclass
class GarbageCollector(Callback):
    """Collects Python's garbage on all ranks at once, since one rank's pause stalls them all."""

    every_steps: int

    def before_training(self, restored_step: int) -> None:
        gc.disable()
        gc.freeze()  # what the set-up made lives on, so no collection need look at it

    def after_step(self, step: StepInfo) -> None:
        if step.number % self.every_steps == 0:
            gc.collect()


@dataclass
class StepMarker(Callback):
    """Tells the tracker of collectives where a step's usual sequence of them begins and ends."""

    collectives: CollectiveTracker

    def before_forward(self, step: StepInfo, batch: Sequence[MicroBatch]) -> None:
        self.collectives.begin_step()

    def before_report(self, step: StepInfo, result: StepResult) -> None:
        self.collectives.end_step()
