"""Times the phases of a start, for the journal."""

import time
from itertools import pairwise

import torch
import torch.distributed as dist

from ..run.journal.events import Starting, StartPhase
from ..run.link.base import ControlClient


class StartTimer:
    """Every rank must end the same phases, in the same order.

    A phase lasts until the slowest rank has ended it. By one rank's clock alone, another's slow
    compiling would show as a wait in some later phase.
    """

    def __init__(self, link: ControlClient) -> None:
        self._link, self._began = link, time.monotonic()
        self._ends: dict[StartPhase, float] = {}
        self._record()

    def end(self, phase: StartPhase, device: torch.device | None = None) -> None:
        """Waits for the device, if the rank has one yet, and for the ranks, if it has joined."""
        if device and device.type == "cuda":
            torch.cuda.synchronize(device)
        self._ends[phase] = time.monotonic() - self._began
        if dist.is_initialized() and dist.get_world_size() > 1:
            # With the earlier ends too: those from before the ranks had joined were this rank's.
            latest = torch.tensor(list(self._ends.values()), device=device)
            dist.all_reduce(latest, dist.ReduceOp.MAX)
            self._ends = dict(zip(self._ends, latest.tolist(), strict=True))
        self._record()

    def _record(self) -> None:
        spans = (max(end - start, 0.0) for start, end in pairwise([0.0, *self._ends.values()]))
        seconds = dict(zip(self._ends, spans, strict=True))
        self._link.record(Starting(self._link.assignment.config.attempt, seconds))
