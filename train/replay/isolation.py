"""Cuts a rank off from the others, so that what it computes depends on its own device alone.

No error can then spread to a healthy rank, and the order in which NCCL adds plays no part.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

_ENGINE_LINEARS = ("linear", "layernorm_linear")


class _Done:
    """Stands in for the `Work` of a collective."""

    def wait(self) -> bool:
        return True


@contextmanager
def without_traffic(observe: Callable[[Tensor], None]) -> Iterator[None]:
    """Makes tensor and context parallelism's collectives local, with results of the usual shapes.

    `observe` is given whatever would have been reduced, but for what context parallelism would:
    that comes from attention's backward pass, which on a GPU need not repeat.
    """
    context = parallel_state.get_context_parallel_group()

    def all_reduce(group: Any, tensors: list[Tensor], *_: Any) -> _Done:
        observe(tensors[0])
        return _Done()

    @torch.no_grad()
    def reduce_scatter(group: Any, share: Tensor, whole: Tensor, *_: Any) -> _Done:
        if group is not context:
            observe(whole)
        share.view(-1).copy_(whole.view(group.size(), -1)[0])
        return _Done()

    @torch.no_grad()
    def all_gather(group: Any, whole: Tensor, share: Tensor, *_: Any) -> _Done:
        whole.view(group.size(), -1).copy_(share.reshape(1, -1))
        return _Done()

    # torch has renamed the last two.
    local: dict[str, Any] = {"allreduce": all_reduce}
    local |= dict.fromkeys(("reduce_scatter_single", "_reduce_scatter_base"), reduce_scatter)
    local |= dict.fromkeys(("all_gather_single", "_allgather_base"), all_gather)
    with ExitStack() as stack:
        for name in local.keys() & dir(dist.ProcessGroup):
            stack.enter_context(patch.object(dist.ProcessGroup, name, local[name]))
        for name in _ENGINE_LINEARS:  # these reduce fp8's scales from C++
            if module := sys.modules.get(f"transformer_engine.pytorch.module.{name}"):
                stack.enter_context(_without_amax_reduction(module))
        yield


def _without_amax_reduction(module: Any) -> Any:
    choose = module.set_quantizer_amax_reduction_group
    return patch.object(module, choose.__name__, lambda quantizer, _: choose(quantizer, None))


@contextmanager
def seeded_generators(device: torch.device) -> Iterator[None]:
    """Gives the generators a state that is the same everywhere, and then puts their own back."""
    tracker = tensor_parallel.get_cuda_rng_tracker()
    states = tracker.get_states()
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(0)
        torch.cuda.manual_seed(0)
        tracker.set_states({name: torch.cuda.get_rng_state() for name in states})
        yield
    tracker.set_states(states)
