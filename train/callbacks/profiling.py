"""Traces of chosen steps, for Perfetto or chrome://tracing."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from ...run.directory import RunDirectory
from ...run.journal.events import Traced
from ...run.link.client import ControlClient
from ...run.link.messages import JournalEvent
from ...run.settings import Settings
from ..step import StepInfo
from .base import Callback


@dataclass
class Profiler(Callback):
    """Traces `profile.steps` on `profile.ranks`, and the steps that `outlast profile` asks for.

    Starting and writing a trace are slow, so they have a phase that the watchdog waits for.
    """

    settings: Settings
    client: ControlClient

    @contextmanager
    def around_step(self, step: StepInfo) -> Iterator[None]:
        rank, chosen = self.client.assignment.rank, self.client.in_force(self.settings).profile
        # A first step may compile, and so says little about the others.
        is_requested = not step.is_first and self.client.take_trace_request()
        if not (is_requested or (step.number in chosen.steps and rank in chosen.ranks)):
            yield
            return
        self.client.enter("profiling")
        with torch.profiler.profile(record_shapes=True) as profiler:
            yield
            self.client.enter("profiling")
        traced, path = (
            Traced(step.number, rank),
            RunDirectory.of(self.settings).trace(step.number, rank),
        )
        try:
            path.parent.mkdir(exist_ok=True)
            profiler.export_chrome_trace(str(path))
        except OSError as error:  # watching never stops training
            traced.error = str(error)
        self.client.send(JournalEvent(traced))
