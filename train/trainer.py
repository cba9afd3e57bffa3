"""Megatron's model, DDP, distributed optimizer and pipeline schedule, put together."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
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
from .batches import MicroBatch
from .model.config import data_parallel_config, optimizer_config, transformer_config
from .model.kernels import Kernels
from .model.llama import build_chunks
from .model.loss import token_losses
from .nan_watch import NanWatch


class Trainer:
    def __init__(
        self, settings: Settings, layout: Layout, kernels: Kernels, device: torch.device
    ) -> None:
        self.settings, self.device = settings, device
        self._layout = layout
        config = self._config = transformer_config(settings, layout, kernels)
        self.chunks = build_chunks(settings, config)
        ddp_config = data_parallel_config(settings)
        self.replicas = [
            DistributedDataParallel(
                config,
                ddp_config,
                Float16Module(config, chunk) if config.bf16 else chunk,
                # Later chunks' reductions are hidden behind whole chunks of computation anyway.
                disable_bucketing=index > 0,
            )
            for index, chunk in enumerate(self.chunks)
        ]
        if settings.parallel.overlap_data and len(self.replicas) == 1:
            config.no_sync_func = self.replicas[0].no_sync
        elif settings.parallel.overlap_data:
            config.no_sync_func = [replica.no_sync for replica in self.replicas]
            config.grad_sync_func = [replica.start_grad_sync for replica in self.replicas]
            config.param_sync_func = [replica.start_param_sync for replica in self.replicas]
        self.optimizer = get_megatron_optimizer(
            optimizer_config(settings), self.replicas, use_gloo_process_groups=False
        )
        private.offer_gradient_norm_kernel()
        private.sum_gradient_norm_over_world(self.optimizer)
        self.nans = NanWatch(self.replicas, device)

    def follow(self, settings: Settings) -> None:
        """Takes on a change of the run's course."""
        self.settings = settings
        for optimizer in self.optimizer.chained_optimizers:
            optimizer.config.clip_grad = settings.optimizer.clip

    def compute_gradients(self, batch: Sequence[MicroBatch]) -> Tensor:
        """Gives this rank's share of the summed loss, still on the device."""
        for replica in self.replicas:
            replica.zero_grad_buffer()
        self.optimizer.zero_grad()
        return self._run_schedule(batch, forward_only=False)

    def update(self, lr: float) -> float:
        """Clips and applies the gradients, and gives their norm before clipping."""
        for group in self.optimizer.param_groups:
            group["lr"] = lr
            group["weight_decay"] = self.settings.optimizer.weight_decay * group["wd_mult"]
        _, grad_norm, _ = self.optimizer.step()
        return float(grad_norm)

    @torch.no_grad()
    def evaluate(self, batch: Sequence[MicroBatch]) -> Tensor:
        return self._run_schedule(batch, forward_only=True)

    def _run_schedule(self, batch: Sequence[MicroBatch], forward_only: bool) -> Tensor:
        layout = replace(self._layout, micro_batches=len(batch))
        self._config.microbatch_group_size_per_vp_stage = layout.interleave_group
        losses = get_forward_backward_func()(
            forward_step_func=self.forward,
            data_iterator=[iter(batch) for _ in self.replicas],
            model=self.replicas,
            num_microbatches=len(batch),
            seq_length=self.settings.train.seq_len,
            micro_batch_size=self.settings.train.micro_batch,
            forward_only=forward_only,
        )
        # Only the last stage has losses, and its tensor-parallel ranks all have the same ones.
        if losses and parallel_state.get_tensor_model_parallel_rank() == 0:
            return torch.stack(losses).sum(dtype=torch.float64)
        return torch.zeros((), dtype=torch.float64, device=self.device)

    def forward(
        self, batches: Iterator[MicroBatch], replica: Any
    ) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]]:
        """Runs the next micro-batch through one chunk. The last chunk's output is then reduced."""
        micro = next(batches)
        output = replica(
            micro.tokens,
            None,
            micro.visible(),
            labels=micro.labels,
            packed_seq_params=micro.packing,
            output_processor=token_losses,
        )
        self.nans.follow(unwrap_model(replica).decoder.input_tensor, output)

        def reduce(output: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            losses, log_z = output * micro.weights
            objective = loss = losses.sum()
            if z_loss := self.settings.train.z_loss:
                objective = loss + z_loss * log_z.square().sum()
            tokens = micro.weights.sum(dtype=torch.int) * len(losses)
            return objective, tokens, loss.detach().clone()

        return output, reduce
