"""All that makes Megatron-Core run on a CPU. A GPU run never imports this file."""

import functools
import logging
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from .engine import hide_engine

_CPU = torch.device("cpu")


@functools.cache
def adapt_megatron() -> None:
    """Points the CUDA calls that Megatron makes at the CPU. Call it before Megatron is imported."""
    # Where these are installed, Megatron takes their GPU-only optimizers without asking.
    hide_engine()
    sys.modules["apex"] = None  # type: ignore[assignment]
    # On a node that has GPUs, importing Megatron would ask for the properties of device "cpu".
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    _replace(
        torch.cuda,
        is_available=lambda: False,
        current_device=lambda: _CPU,
        current_stream=torch.cpu.current_stream,
        synchronize=lambda *_: None,
        is_current_stream_capturing=lambda: False,
        manual_seed=torch.default_generator.manual_seed,
        get_rng_state=lambda *_, **__: torch.get_rng_state(),
    )
    _replace(torch.cuda.random, get_rng_state=torch.cuda.get_rng_state)
    factories = ("tensor", "zeros", "ones", "empty")
    _replace(torch, **{name: _on_cpu(getattr(torch, name)) for name in factories})
    _replace(torch.Tensor, cuda=lambda tensor, *_, **__: tensor, type=_type_as_cuda)
    _replace(dist.distributed_c10d, ProcessGroupGloo=_GlooWithOneWorker)

    from megatron.core.models.common.embeddings import rotary_pos_embedding
    from megatron.core.tensor_parallel import random

    _replace(random, _set_cuda_rng_state=lambda state, *_, **__: torch.set_rng_state(state))
    _replace(rotary_pos_embedding, torch=_TorchWithoutCudaDevices())
    # It warns whenever its "CUDA" generator moves the CPU's, and here they are the same.
    logging.getLogger(random.__name__).setLevel(logging.ERROR)


def _replace(owner: object, **replacements: object) -> None:
    for name, replacement in replacements.items():
        getattr(owner, name)  # fails loudly if a new release has moved it
        setattr(owner, name, replacement)


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Wraps a tensor factory so that it ignores requests for a GPU or for pinned memory."""

    @functools.wraps(factory)
    def make(*arguments: Any, pin_memory: bool = False, **options: Any) -> torch.Tensor:
        if str(options.get("device")).startswith("cuda"):
            options["device"] = _CPU
        return factory(*arguments, **options)

    return make


def _type_as_cuda(tensor: torch.Tensor, *arguments: Any, **options: Any) -> Any:
    """Gives types as torch.cuda.FloatTensor and so on, by which Megatron's optimizer sorts."""
    result = torch._C.TensorBase.type(tensor, *arguments, **options)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result


class _GlooWithOneWorker(dist.ProcessGroupGloo):
    """A gloo group with one worker thread, where torch would start two and takes no option for it.

    Each worker writes the name of the collective that it has finished to the same string, without
    a lock. When one is a coalesced all-gather, as of Megatron's weights, that can corrupt the heap.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, **given: Any) -> None:
        # A group of one gives torch's usual options, with its choice of network interface.
        options: Any = dist.ProcessGroupGloo(dist.HashStore(), 0, 1, **given).options
        options._threads = 1
        super().__init__(store, rank, size, options)


class _TorchWithoutCudaDevices:
    """Stands in for torch in RoPE's module.

    Its cache builds torch.device("cuda", current_device()), which needs a number.
    """

    def device(self, *_: object) -> torch.device:
        return _CPU

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)
