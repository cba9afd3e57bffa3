"""Each weight's norm and its gradient's, to see in which layer a loss spike begins."""

from dataclasses import dataclass

import torch
import torch.distributed as dist

from ...run.journal.events import Norms
from ...run.link.client import ControlClient
from ...run.link.messages import JournalEvent
from ...run.model.weights import weight_shapes
from ...run.settings import Settings
from ..checkpoint.state import ShardedState
from ..step import StepFlags, StepInfo, StepResult
from .base import Callback

# What Megatron adds to the norm before it divides by it.
_CLIP_EPSILON = 1e-6


@dataclass
class NormRecorder(Callback):
    """Journals the norms every `numerics.norms_every_steps`, and when the supervisor asks."""

    client: ControlClient
    state: ShardedState
    device: torch.device
    _last_step: int = 0

    def after_update(self, step: StepInfo, flags: StepFlags) -> None:
        every = step.settings.numerics.norms_every_steps
        is_scheduled = every > 0 and step.number % every == 0
        flags.norms_due = is_scheduled or self.client.is_requested("norms", self._last_step)

    def before_report(self, step: StepInfo, result: StepResult) -> None:
        if not result.flags.norms_due:
            return
        self._last_step = step.number
        norms = measure_norms(self.state, step.settings, step.number, result.grad_norm, self.device)
        if self.client.assignment.rank == 0:
            self.client.send(JournalEvent(norms))


@torch.no_grad()
def measure_norms(
    state: ShardedState, settings: Settings, step: int, grad_norm: float, device: torch.device
) -> Norms:
    """Gives the norms, the gradients' as before clipping. All ranks call it after the update."""
    columns = {name: column for column, name in enumerate(weight_shapes(settings.model))}
    squares = torch.zeros(2, len(columns), dtype=torch.float64, device=device)
    for block, master, span in state.spans("master"):
        assert master.grad is not None
        if not block.replica:
            norms = torch.stack([master[span].norm(), master.grad[span].norm()])
            squares[:, columns[block.region.name]] += norms.double().square()
    dist.all_reduce(squares)
    if clip := settings.optimizer.clip:  # the update has scaled the gradients down in place
        squares[1] *= max((grad_norm + _CLIP_EPSILON) / clip, 1) ** 2
    weights, gradients = (dict(zip(columns, row, strict=True)) for row in squares.sqrt().tolist())
    return Norms(step, weights, gradients)
