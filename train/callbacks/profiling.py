"""Traces of chosen steps, for Perfetto or chrome://tracing."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from ...run.directory import RunDirectory
from ...run.link.client import ControlClient
from ...run.settings import Settings
from ..step import StepInfo
from .base import Callback


@dataclass
class Profiler(Callback):
    """Traces `profile.steps` on `profile.ranks`, into the run's folder.

    Starting and writing a trace are slow, so they have a phase that the watchdog waits for.
    """

    settings: Settings
    client: ControlClient

    @contextmanager
    def around_step(self, step: StepInfo) -> Iterator[None]:
        rank, chosen = self.client.assignment.rank, self.settings.profile
        if step.number not in chosen.steps or rank not in chosen.ranks:
            yield
            return
        self.client.enter("profiling")
        with torch.profiler.profile(record_shapes=True) as profiler:
            yield
            self.client.enter("profiling")
        folder = RunDirectory.of(self.settings).profiles
        folder.mkdir(exist_ok=True)
        profiler.export_chrome_trace(str(folder / f"step-{step.number}-rank-{rank}.json.gz"))
