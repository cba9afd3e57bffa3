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
from .link.client import AgentClient
from .link.messages import NotFinite, Paused

__all__ = ["Tracker"]


class Tracker:
    """Reports a script's steps to the supervisor. Every rank makes one."""

    def __init__(self, *, tokens_per_step: int = 0, flops_per_token: float = 0) -> None:
        """Make it just before the first step. `tokens_per_step` counts all ranks."""
        counts = {"tokens_per_step": tokens_per_step, "flops_per_token": flops_per_token}
        for name, count in counts.items():
            if not 0 <= count <= LARGEST:
                raise ValueError(f"{name}={count}: should be from 0 (not known) to {LARGEST:.0e}")
        self._tokens = int(tokens_per_step)
        self._flops = float(flops_per_token)
        self._client = AgentClient.current
        self._is_first_step = True
        self._paused_seconds = 0.0
        if self._client:
            assert self._client.monitor, "a script's rank has one before the script starts"
            self._monitor = self._client.monitor
            self._client.enter("first_step")
            self._peak = self._monitor.device_peak()
        self._began = time.perf_counter()

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Encloses a save or an evaluation, so that it may take `watchdog.startup_seconds`.

        Its time counts as blocked on saves, and not as productive.
        """
        if (client := self._client) is None or client.phase == "paused":
            yield
            return
        phase = client.phase
        began = time.perf_counter()
        client.enter("paused")
        # The agent must hear it now, since what follows may hold the GIL and stop the heartbeats.
        client.send(client.heartbeat())
        try:
            yield
        finally:
            client.enter(phase)
            client.send(client.heartbeat())
            self._paused_seconds += time.perf_counter() - began
            client.send(Paused(self._paused_seconds))

    def step(self, step: int, loss: SupportsFloat | None = None) -> None:
        """Reports that `step`, counted from 1, is complete.

        After a restart, the first step reported tells which earlier ones are being done again.
        With a NaN or infinite loss it does not return: the supervisor ends the ranks, so that the
        script saves nothing more.
        """
        if (client := self._client) is None:
            return
        value = None if loss is None else float(loss)
        attempt = client.assignment.config.attempt
        seconds = time.perf_counter() - self._began
        if self._is_first_step:
            restored = Restored(
                attempt=attempt,
                step=int(step) - 1,
                source="script",
                device=self._peak.name,
                kernels="the script's own kernels",
                peak_flops=self._peak.flops,
                peak_source=self._peak.source,
                flops_per_token=self._flops,
                tokens_per_step=self._tokens,
                reports_suspensions=True,
            )
            client.record(restored, seconds_ago=seconds)
        if value is not None and not math.isfinite(value):
            client.send(NotFinite(int(step), str(value)))
            threading.Event().wait()
        client.record(Step(attempt, int(step), value, seconds))
        self._began += seconds
        self._is_first_step = False
        client.step = int(step)
        client.enter("training")
        self._monitor.next_step()
