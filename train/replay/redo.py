"""Computes a whole step's gradients a second time, between their norm and the update."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from ...run.replay.spikes import LOSS, NORM
from ..data.batches import MicroBatch
from ..trainer import Trainer
from .isolation import seeded_generators
from .shadow import HOOKS


def step_values(local_loss: Tensor, norm: Tensor | float, tokens: int) -> dict[str, float]:
    """Gives the step's mean loss and its gradient norm, the same on every rank."""
    loss = local_loss.clone()
    if dist.get_world_size() > 1:
        dist.all_reduce(loss)
    return {LOSS: float(loss) / tokens, NORM: float(norm)}


class Redo:
    """Repeats a step without users' hooks. Make it before their callbacks have seen the model."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._own_hooks = {key for hooks in self._hook_tables() for key in hooks}

    @contextmanager
    def gradients_kept(self) -> Iterator[None]:
        """Puts this rank's share of the gradients back afterwards. It waits on the host."""
        trainer = self._trainer
        group = parallel_state.get_data_parallel_group(with_context_parallel=True)
        shares = [
            bucket.grad_data.view(group.size(), -1)[group.rank()]
            for ddp_chunk in trainer.ddp_chunks
            for buffer in ddp_chunk.buffers
            for bucket in buffer.buckets
        ]
        kept = [*shares, *(buffer for chunk in trainer.chunks for buffer in chunk.buffers())]
        copies = [tensor.to("cpu", copy=True) for tensor in kept]
        trainer.optimizer.zero_grad()  # it may hold an fp32 copy, for which a pass has no room
        yield
        for tensor, copy in zip(kept, copies, strict=True):
            tensor.copy_(copy)
        trainer.optimizer.prepare_grads()

    def values(self, batch: Sequence[MicroBatch]) -> dict[str, float]:
        """Gives what `step_values` does, for this batch. Call it inside `gradients_kept`."""
        trainer = self._trainer
        with self._without_users_hooks(), seeded_generators(trainer.device), torch.enable_grad():
            loss = trainer.compute_gradients(batch)
        trainer.optimizer.prepare_grads()
        norm = trainer.optimizer.get_grad_norm()
        trainer.optimizer.zero_grad()
        return step_values(loss, norm, trainer.settings.tokens_per_step)

    def _hook_tables(self) -> Iterator[dict[int, Any]]:
        for chunk in self._trainer.chunks:
            for module in chunk.modules():
                yield from (getattr(module, name) for name in HOOKS)
            for weight in chunk.parameters():
                yield from filter(
                    None, (weight._backward_hooks, weight._post_accumulate_grad_hooks)
                )

    @contextmanager
    def _without_users_hooks(self) -> Iterator[None]:
        tables = [(hooks, dict(hooks)) for hooks in self._hook_tables()]
        for hooks, whole in tables:
            for key in whole.keys() - self._own_hooks:
                del hooks[key]
        yield
        for hooks, whole in tables:
            hooks.clear()
            hooks.update(whole)
