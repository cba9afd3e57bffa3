"""A rank's part of a model that only runs forward. It has no gradients and no optimizer."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer.module import Float16Module
from torch import Tensor

from ...run.model.layout import Layout
from ...run.model.weights import WeightSource
from ...run.settings import Settings
from ..data.batches import MicroBatch
from ..model.build import build_chunks
from ..model.config import transformer_config
from ..model.filling import fill_weights
from ..model.kernels import Kernels
from ..model.loss import token_losses


class ForwardModel:
    """The trainer's model and pipeline schedule, with weights straight from a `WeightSource`."""

    def __init__(
        self,
        settings: Settings,
        layout: Layout,
        kernels: Kernels,
        weights: WeightSource,
        rounded: bool,
    ) -> None:
        self._layout, self._micro_batch = layout, settings.train.micro_batch
        config = self._config = transformer_config(settings, layout, kernels)
        chunks = build_chunks(settings, config)
        for chunk in chunks:
            fill_weights(
                chunk, settings.model, weights, torch.bfloat16 if rounded else torch.float32
            )
        self._chunks = [(Float16Module(config, c) if config.bf16 else c).eval() for c in chunks]

    @torch.no_grad()
    def summed_loss(self, batch: Sequence[MicroBatch]) -> Tensor:
        """Gives this rank's share of the batch's summed loss, on the device."""
        layout = replace(self._layout, micro_batches=len(batch))
        self._config.microbatch_group_size_per_vp_stage = layout.interleave_group
        losses = get_forward_backward_func()(
            forward_step_func=_forward,
            data_iterator=[iter(batch) for _ in self._chunks],
            model=self._chunks,
            num_microbatches=len(batch),
            seq_length=batch[0].tokens.size(1) * layout.context,
            micro_batch_size=self._micro_batch,
            forward_only=True,
            collect_non_loss_data=True,
        )
        # Only the last stage has losses, and its tensor-parallel ranks all have the same ones.
        if losses and parallel_state.get_tensor_model_parallel_rank() == 0:
            return torch.stack(losses).sum()
        return batch[0].weights.new_zeros((), dtype=torch.float64)


def _forward(batches: Iterator[MicroBatch], chunk: Any) -> tuple[Tensor, Callable[..., Tensor]]:
    micro = next(batches)
    output = micro.through(chunk, token_losses)
    return output, lambda last, non_loss_data: (last[0] * micro.weights).sum(dtype=torch.float64)
