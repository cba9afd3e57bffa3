"""Compiles what a step would, before the first step and in all stages at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from megatron.core import tensor_parallel
from megatron.core.fp8_utils import is_float8tensor, post_all_gather_processing

from .batches import Batches, MicroBatch
from .trainer import Trainer


def warm_up(trainer: Trainer, batches: Batches) -> None:
    """Runs a made-up micro-batch through one chunk of each kind, forward and backward.

    All ranks call it after building and before restoring. It changes no weight, gradient or
    generator, and sends nothing to another stage or replica. In a pipeline's first step, each stage
    would begin to compile only when the one before it had finished.
    """
    if trainer.device.type == "cpu":
        return
    settings = trainer.settings
    text = np.arange(settings.train.seq_len + 1) % settings.model.vocab
    micro = batches.any_samples(lambda _: text, range(settings.train.global_batch))[0]
    kinds = {
        (chunk.pre_process, chunk.post_process, len(chunk.decoder.layers) > 0): (chunk, replica)
        for chunk, replica in zip(trainer.chunks, trainer.replicas, strict=True)
    }
    with _same_generators(trainer.device):
        for chunk, replica in kinds.values():
            with _apart_from_other_replicas(replica):
                _run(trainer, chunk, replica, micro)
                if settings.data.validate_every_steps:
                    with torch.no_grad():  # which torch.compile treats as another function
                        _run(trainer, chunk, replica, micro)
            replica.zero_grad_buffer()
            # Gathered fp8 weights are transposed by a kernel that no pass uses.
            post_all_gather_processing(list(filter(is_float8tensor, chunk.parameters())))
    trainer.nans.reset()
    torch.cuda.synchronize()


def _run(trainer: Trainer, chunk: Any, replica: Any, micro: MicroBatch) -> None:
    config, (sequences, length) = chunk.config, micro.tokens.shape
    if not chunk.pre_process:
        length //= config.tensor_model_parallel_size if config.sequence_parallel else 1
        shape, dtype = (length, sequences, config.hidden_size), config.pipeline_dtype
        chunk.set_input_tensor(
            torch.ones(shape, dtype=dtype, device=trainer.device, requires_grad=True)
        )
    output, reduce = trainer.forward(iter([micro]), replica)
    if chunk.post_process:
        output, _, _ = reduce(output)
    if output.requires_grad:
        torch.autograd.backward(output, torch.ones_like(output))
    chunk.set_input_tensor(None)


@contextmanager
def _apart_from_other_replicas(replica: Any) -> Iterator[None]:
    """A gather that began now would still be under way when the restored weights need theirs."""
    gathers = replica.ddp_config.overlap_param_gather
    if gathers:
        replica.disable_forward_pre_hook(param_sync=False)
    with replica.no_sync():
        yield
    if gathers:
        replica.enable_forward_pre_hook()


@contextmanager
def _same_generators(device: torch.device) -> Iterator[None]:
    """Fused attention draws from them even with no dropout."""
    tracker = tensor_parallel.get_cuda_rng_tracker()
    states = tracker.get_states()
    with torch.random.fork_rng([device]):
        yield
    tracker.set_states(states)
