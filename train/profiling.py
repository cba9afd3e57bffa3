"""Traces of chosen steps, for Perfetto or chrome://tracing."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..run.directory import RunDirectory
from ..run.link.base import ControlClient
from ..run.settings import Settings


@contextmanager
def profiled(settings: Settings, link: ControlClient, step: int) -> Iterator[None]:
    rank = link.assignment.rank
    if step not in settings.profile.steps or rank not in settings.profile.ranks:
        yield
        return
    link.enter("profiling")  # starting and writing a trace are slow, and no hang
    with torch.profiler.profile(record_shapes=True) as profiler:
        yield
        link.enter("profiling")
    folder = RunDirectory.of(settings).profiles
    folder.mkdir(exist_ok=True)
    profiler.export_chrome_trace(str(folder / f"step-{step}-rank-{rank}.json.gz"))
