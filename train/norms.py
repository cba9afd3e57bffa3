"""Each weight's norm and its gradient's, to see in which layer a loss spike begins."""

import torch
import torch.distributed as dist

from ..run.checkpoint.snapshot import PARTS
from ..run.journal.events import Norms
from ..run.model.weights import weight_shapes
from ..run.settings import Settings
from .checkpoint.state import ShardedState

# What Megatron adds to the norm before it divides by it.
_CLIP_EPSILON = 1e-6


@torch.no_grad()
def measure_norms(
    state: ShardedState, settings: Settings, step: int, grad_norm: float, device: torch.device
) -> Norms:
    """On all ranks, just after the update."""
    columns = {name: column for column, name in enumerate(weight_shapes(settings.model))}
    squares = torch.zeros(2, len(columns), dtype=torch.float64, device=device)
    tensors, blocks = state.tensors(), iter(state.blocks)
    for master in tensors[: len(tensors) // len(PARTS)]:
        assert master.grad is not None
        start = 0
        while start < master.numel():
            block = next(blocks)
            span, start = slice(start, start + block.region.size), start + block.region.size
            if not block.replica:
                norms = torch.stack([master[span].norm(), master.grad[span].norm()])
                squares[:, columns[block.region.name]] += norms.double().square()
    dist.all_reduce(squares)
    clip = settings.optimizer.clip
    squares[1] *= max((grad_norm + _CLIP_EPSILON) / clip, 1) ** 2 if clip else 1
    weights, gradients = (dict(zip(columns, row, strict=True)) for row in squares.sqrt().tolist())
    return Norms(step, weights, gradients)
