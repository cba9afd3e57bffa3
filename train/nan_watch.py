"""Tells the rank that made a NaN from the ranks that were handed one. A step reads nothing back."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

import torch
from megatron.core import parallel_state
from torch import Tensor


def _is_finite(tensor: Tensor) -> Tensor:
    return tensor.detach().sum(dtype=torch.float32).isfinite()


class NanWatch:
    def __init__(self, replicas: Sequence[Any], device: torch.device) -> None:
        self._replicas = replicas
        self._flags = torch.zeros(3, dtype=torch.bool, device=device)
        self._made_forward, self._made_backward, self._handed = self._flags

    def reset(self) -> None:
        self._flags.zero_()

    def follow(self, received: Tensor | None, output: Tensor) -> None:
        """One micro-batch through one chunk, and back. The first chunk receives nothing."""
        sound = _is_finite(output)
        sound_input = torch.ones_like(sound) if received is None else _is_finite(received)
        self._made_forward |= sound_input & ~sound
        self._handed |= ~sound_input

        def on_arrival(gradient: Tensor) -> None:
            finite = _is_finite(gradient)
            self._handed |= ~finite
            sound.logical_and_(finite)

        def on_departure(gradient: Tensor) -> None:
            self._made_backward |= sound & ~_is_finite(gradient)

        if output.requires_grad:
            output.register_hook(on_arrival)
            if received is not None:
                received.register_hook(on_departure)

    def origin(self) -> Literal["forward", "backward"] | None:
        """After a step that went wrong: the pass in which this rank made the NaN, if it did."""
        if self._made_forward:
            return "forward"
        if self._made_backward or not (self._handed or all(map(_is_finite, self._own_gradients()))):
            return "backward"
        return None

    def _own_gradients(self) -> Iterator[Tensor]:
        """A reduce-scatter overwrites only this rank's share. The rest is still its own work."""
        group = parallel_state.get_data_parallel_group(with_context_parallel=True)
        buffers = [buffer for replica in self._replicas for buffer in replica.buffers]
        for bucket in (bucket for buffer in buffers for bucket in buffer.buckets):
            for rank, share in enumerate(bucket.grad_data.view(group.size(), -1)):
                if rank != group.rank() or group.size() == 1:
                    yield share
