"""Compiles what a step would, before the first step and in all stages at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from megatron.core import tensor_parallel
from megatron.core.fp8_utils import is_float8tensor, post_all_gather_processing

from ..data.batches import Batches, MicroBatch
from ..trainer import Trainer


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
        (chunk.pre_process, chunk.post_process, len(chunk.decoder.layers) > 0): (chunk, ddp_chunk)
        for chunk, ddp_chunk in zip(trainer.chunks, trainer.ddp_chunks, strict=True)
    }
    with _same_generators(trainer.device):
        for chunk, ddp_chunk in kinds.values():
            with _without_data_parallel_traffic(ddp_chunk):
                _run(trainer, chunk, ddp_chunk, micro)
                if settings.data.validate_every_steps:
                    with torch.no_grad():  # which torch.compile treats as another function
                        _run(trainer, chunk, ddp_chunk, micro)
            ddp_chunk.zero_grad_buffer()
            # Gathered fp8 weights are transposed by a kernel that no pass uses.
            post_all_gather_processing(list(filter(is_float8tensor, chunk.parameters())))
    trainer.nans.reset()
    torch.cuda.synchronize()


def _run(trainer: Trainer, chunk: Any, ddp_chunk: Any, micro: MicroBatch) -> None:
    """Runs one chunk by itself, with ones in place of what its neighbours would send."""
    config = chunk.config
    sequences, length = micro.tokens.shape
    if not chunk.pre_process:
        if config.sequence_parallel:
            length //= config.tensor_model_parallel_size
        shape, dtype = (length, sequences, config.hidden_size), config.pipeline_dtype
        chunk.set_input_tensor(
            torch.ones(shape, dtype=dtype, device=trainer.device, requires_grad=True)
        )
    output, reduce = trainer.forward(iter([micro]), ddp_chunk)
    if chunk.post_process:
        output, _, _ = reduce(output)
    del reduce  # it holds the logits, which a step's backward pass frees early
    if output.requires_grad:
        torch.autograd.backward(output, torch.ones_like(output))
    chunk.set_input_tensor(None)


@contextmanager
def _without_data_parallel_traffic(ddp_chunk: Any) -> Iterator[None]:
    """Turns off the reduction of gradients and the gathering of weights.

    A gather that began now would still be under way when the restored weights need theirs.
    """
    gathers = ddp_chunk.ddp_config.overlap_param_gather
    if gathers:
        ddp_chunk.disable_forward_pre_hook(param_sync=False)
    with ddp_chunk.no_sync():
        yield
    if gathers:
        ddp_chunk.enable_forward_pre_hook()


@contextmanager
def _same_generators(device: torch.device) -> Iterator[None]:
    """Puts the random generators back, since fused attention draws even with no dropout."""
    tracker = tensor_parallel.get_cuda_rng_tracker()
    states = tracker.get_states()
    with torch.random.fork_rng([device]):
        yield
    tracker.set_states(states)
