"""Megatron's model, DDP, distributed optimizer and pipeline schedule, put together."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer import get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer.module import Float16Module
from megatron.core.utils import unwrap_model
from torch import Tensor

from ..run.model.layout import Layout
from ..run.settings import Settings
from . import private
from .data.batches import MicroBatch
from .forward import ExtraLoss, ForwardPass
from .model.build import build_chunks
from .model.config import data_parallel_config, optimizer_config, transformer_config
from .model.kernels import Kernels
from .model.nan_watch import NanWatch


class Trainer:
    """This rank's part of the model, with its optimizer. It computes gradients and applies them.

    `chunks` has one piece of the model for each of the rank's virtual pipeline stages, and
    `ddp_chunks` has the same pieces inside Megatron's data-parallel wrapper.
    """

    def __init__(
        self, settings: Settings, layout: Layout, kernels: Kernels, device: torch.device
    ) -> None:
        self.settings = settings
        self.device = device
        self._layout = layout
        config = self._config = transformer_config(settings, layout, kernels)
        self.chunks = build_chunks(settings, config)
        ddp_config = data_parallel_config(settings)
        self.ddp_chunks = [
            DistributedDataParallel(
                config,
                ddp_config,
                Float16Module(config, chunk) if config.bf16 else chunk,
                # Later chunks' reductions are hidden behind whole chunks of computation anyway.
                disable_bucketing=index > 0,
            )
            for index, chunk in enumerate(self.chunks)
        ]
        if settings.parallel.overlap_data and len(self.ddp_chunks) == 1:
            config.no_sync_func = self.ddp_chunks[0].no_sync
        elif settings.parallel.overlap_data:
            config.no_sync_func = [ddp_chunk.no_sync for ddp_chunk in self.ddp_chunks]
            config.grad_sync_func = [ddp_chunk.start_grad_sync for ddp_chunk in self.ddp_chunks]
            config.param_sync_func = [ddp_chunk.start_param_sync for ddp_chunk in self.ddp_chunks]
        self.optimizer = get_megatron_optimizer(
            optimizer_config(settings), self.ddp_chunks, use_gloo_process_groups=False
        )
        private.offer_gradient_norm_kernel()
        private.sum_gradient_norm_over_world(self.optimizer)
        self.nans = NanWatch(self.ddp_chunks, device)

    def apply_settings(self, settings: Settings) -> None:
        """Takes on the settings of the next step, which `outlast change` may have altered."""
        self.settings = settings
        for optimizer in self.optimizer.chained_optimizers:
            optimizer.config.clip_grad = settings.optimizer.clip
        for group in self.optimizer.param_groups:
            group["betas"] = settings.optimizer.beta1, settings.optimizer.beta2
            group["eps"] = settings.optimizer.eps

    def compute_gradients(
        self, batch: Sequence[MicroBatch], extra_loss: ExtraLoss | None = None
    ) -> Tensor:
        """Runs forward and backward. Gives this rank's share of the summed loss, on the device.

        That leaves out z-loss, and what `extra_loss` adds to the objective.
        """
        for ddp_chunk in self.ddp_chunks:
            ddp_chunk.zero_grad_buffer()
        self.optimizer.zero_grad()
        return self._run_schedule(batch, forward_only=False, extra_loss=extra_loss)

    def update(self, lr: float) -> float:
        """Clips and applies the gradients, and gives their norm before clipping."""
        for group in self.optimizer.param_groups:
            group["lr"] = lr
            group["weight_decay"] = self.settings.optimizer.weight_decay * group["wd_mult"]
        _, grad_norm, _ = self.optimizer.step()
        return float(grad_norm)

    @contextmanager
    def showing_norm(self, show: Callable[[Tensor | float], None]) -> Iterator[None]:
        """Has `update` call `show` with the gradients' norm, while nothing has changed yet."""

        def get_grad_norm() -> Tensor | float:
            del self.optimizer.get_grad_norm
            norm: Tensor | float = self.optimizer.get_grad_norm()
            show(norm)
            return norm

        self.optimizer.get_grad_norm = get_grad_norm
        yield

    @torch.no_grad()
    def evaluate(self, batch: Sequence[MicroBatch]) -> Tensor:
        """Runs forward only. Gives this rank's share of the summed loss, on the device."""
        return self._run_schedule(batch, forward_only=True)

    def _run_schedule(
        self, batch: Sequence[MicroBatch], forward_only: bool, extra_loss: ExtraLoss | None = None
    ) -> Tensor:
        layout = replace(self._layout, micro_batches=len(batch))
        self._config.microbatch_group_size_per_vp_stage = layout.interleave_group
        losses = get_forward_backward_func()(
            forward_step_func=partial(self.forward, extra_loss=extra_loss),
            data_iterator=[iter(batch) for _ in self.ddp_chunks],
            model=self.ddp_chunks,
            num_microbatches=len(batch),
            seq_length=batch[0].tokens.size(1) * layout.context,
            micro_batch_size=self.settings.train.micro_batch,
            forward_only=forward_only,
        )
        # Only the last stage has losses, and its tensor-parallel ranks all have the same ones.
        if losses and parallel_state.get_tensor_model_parallel_rank() == 0:
            return torch.stack(losses).sum(dtype=torch.float64)
        return torch.zeros((), dtype=torch.float64, device=self.device)

    def forward(
        self, batches: Iterator[MicroBatch], ddp_chunk: Any, extra_loss: ExtraLoss | None = None
    ) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]]:
        """Runs the next micro-batch through one chunk, as Megatron's schedules ask.

        It also gives a function for the last chunk's output, from which that makes the objective,
        the number of tokens, and the loss to report.
        """
        micro, chunk = next(batches), unwrap_model(ddp_chunk)
        seen = ForwardPass(micro, chunk)
        output = micro.through(ddp_chunk, seen.process_output)
        self.nans.observe(chunk.decoder.input_tensor, output)

        def reduce(output: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            losses, log_z = output * micro.weights
            objective = loss = losses.sum()
            if z_loss := self.settings.train.z_loss:
                objective = loss + z_loss * log_z.square().sum()
            if extra_loss and not micro.is_padding and (term := extra_loss(seen)) is not None:
                objective = objective + (term.t() * micro.weights).sum()
            tokens = micro.weights.expand_as(losses).sum(dtype=torch.int)
            return objective, tokens, loss.detach().clone()

        return output, reduce
