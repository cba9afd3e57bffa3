"""Tells the rank that made a NaN from the ranks that only received one."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

import torch
from megatron.core import parallel_state
from torch import Tensor


def _is_finite(tensor: Tensor) -> Tensor:
    return tensor.detach().sum(dtype=torch.float32).isfinite()


class NanWatch:
    """Notes whether what enters and leaves this rank's chunks is finite.

    Its flags stay on the device, so a step that goes well reads nothing back.
    """

    def __init__(self, ddp_chunks: Sequence[Any], device: torch.device) -> None:
        self._ddp_chunks = ddp_chunks
        self._flags = torch.zeros(3, dtype=torch.bool, device=device)
        self._made_forward, self._made_backward, self._received = self._flags

    def reset(self) -> None:
        self._flags.zero_()

    def observe(self, received: Tensor | None, output: Tensor) -> None:
        """Watches one micro-batch through one chunk and back. The first chunk receives nothing."""
        finite_so_far = _is_finite(output)
        finite_input = torch.ones_like(finite_so_far) if received is None else _is_finite(received)
        self._made_forward |= finite_input & ~finite_so_far
        self._received |= ~finite_input

        def on_arrival(gradient: Tensor) -> None:
            finite = _is_finite(gradient)
            self._received |= ~finite
            finite_so_far.logical_and_(finite)

        def on_departure(gradient: Tensor) -> None:
            self._made_backward |= finite_so_far & ~_is_finite(gradient)

        if output.requires_grad:
            output.register_hook(on_arrival)
            if received is not None:
                received.register_hook(on_departure)

    def origin(self) -> Literal["forward", "backward"] | None:
        """Gives the pass in which this rank made the NaN of a failed step, if it did."""
        if self._made_forward:
            return "forward"
        if self._made_backward:
            return "backward"
        if self._received or all(map(_is_finite, self._own_gradients())):
            return None
        return "backward"

    def _own_gradients(self) -> Iterator[Tensor]:
        """Gives the gradients that are this rank's own work: all but its share of a reduction."""
        group = parallel_state.get_data_parallel_group(with_context_parallel=True)
        buffers = [buffer for ddp_chunk in self._ddp_chunks for buffer in ddp_chunk.buffers]
        for bucket in (bucket for buffer in buffers for bucket in buffer.buckets):
            for rank, share in enumerate(bucket.grad_data.view(group.size(), -1)):
                if rank != group.rank() or group.size() == 1:
                    yield share
