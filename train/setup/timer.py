"""Times the phases of a start, for the journal."""

import time
from itertools import pairwise

import torch
import torch.distributed as dist

from ...run.journal.events import Starting, StartPhase
from ...run.link.client import ControlClient


class StartTimer:
    """Journals how long each phase took. Every rank must end the same phases, in the same order.

    A phase lasts until the slowest rank has ended it. By one rank's clock alone, another's slow
    compiling would show as a wait in some later phase.
    """

    def __init__(self, client: ControlClient) -> None:
        self._client = client
        self._began = time.monotonic()
        self._ends: dict[StartPhase, float] = {}
        self._record()

    def end(self, phase: StartPhase, device: torch.device | None = None) -> None:
        """Ends a phase. It waits for the device and the other ranks, once the rank has them."""
        if device and device.type == "cuda":
            torch.cuda.synchronize(device)
        self._ends[phase] = time.monotonic() - self._began
        if dist.is_initialized() and dist.get_world_size() > 1:
            # The earlier ends go too: those from before the ranks joined were only this rank's.
            latest = torch.tensor(list(self._ends.values()), device=device)
            dist.all_reduce(latest, dist.ReduceOp.MAX)
            self._ends = dict(zip(self._ends, latest.tolist(), strict=True))
        self._record()

    def _record(self) -> None:
        spans = (max(end - start, 0.0) for start, end in pairwise([0.0, *self._ends.values()]))
        seconds = dict(zip(self._ends, spans, strict=True))
        self._client.record(Starting(self._client.assignment.config.attempt, seconds))
