"""The public Python API: what a user's own script calls to add steps, MFU and ETTR.

    from outlast.run.api import Tracker

    tracker = Tracker(tokens_per_step=..., flops_per_token=...)
    tracker.step(step, loss)  # after each optimizer step, on every rank

Without `outlast run CONFIG -- SCRIPT` these calls do nothing, so the script still runs anywhere.
"""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import SupportsFloat

from .journal.events import LARGEST, Restored, Step
from .link.messages import NotFinite, Paused
from .link.to_agent import AgentClient

__all__ = ["Tracker"]


class Tracker:
    def __init__(self, *, tokens_per_step: int = 0, flops_per_token: float = 0) -> None:
        """Call it just before the first step. `tokens_per_step` counts all ranks."""
        counts = {"tokens_per_step": tokens_per_step, "flops_per_token": flops_per_token}
        for name, count in counts.items():
            if not 0 <= count <= LARGEST:
                raise ValueError(f"{name}={count}: should be from 0 (not known) to {LARGEST:.0e}")
        self._tokens, self._flops = int(tokens_per_step), float(flops_per_token)
        self._link, self._first = AgentClient.current, True
        self._paused_seconds = 0.0
        if self._link:
            self._link.enter("first_step")
            self._device = self._link.describe_device()
        self._began = time.perf_counter()

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Around a save or an evaluation, so that it may take `watchdog.startup_seconds`.

        Its time counts as blocked on saves, and not as productive.
        """
        if (link := self._link) is None or link.phase == "paused":
            yield
            return
        phase, began = link.phase, time.perf_counter()
        link.enter("paused")
        link.send(link.beat())  # now, since what follows may hold the GIL and stop the heartbeat
        try:
            yield
        finally:
            link.enter(phase)
            link.send(link.beat())
            self._paused_seconds += time.perf_counter() - began
            link.send(Paused(self._paused_seconds))

    def step(self, step: int, loss: SupportsFloat | None = None) -> None:
        """Reports that `step`, counted from 1, is complete.

        After a restart, the first step reported tells which earlier ones are being done again.
        With a NaN or infinite loss it does not return: the supervisor ends the ranks, so that the
        script saves nothing more.
        """
        if (link := self._link) is None:
            return
        value = None if loss is None else float(loss)
        attempt, seconds = link.assignment.config.attempt, time.perf_counter() - self._began
        if self._first:
            name, peak, source = self._device
            restored = Restored(
                attempt=attempt,
                step=int(step) - 1,
                source="script",
                device=name,
                kernels="the script's own kernels",
                peak_flops=peak,
                peak_source=source,
                flops_per_token=self._flops,
                tokens_per_step=self._tokens,
                reports_suspensions=True,
            )
            link.record(restored, seconds_ago=seconds)
        if value is not None and not math.isfinite(value):
            link.send(NotFinite(int(step), str(value)))
            threading.Event().wait()
        link.record(Step(attempt, int(step), value, seconds))
        self._began, self._first, link.step = self._began + seconds, False, int(step)
        link.enter("training")
        link.on_step()
