"""Counts the memory, matmuls and traffic of whatever torch operations run under it."""

import functools
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from functorch.compile import aot_function, make_boxed_func, min_cut_rematerialization_partition
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

aten = torch.ops.aten
_MATMULS = (aten.mm, aten.addmm, aten.addmm_, aten.bmm)
# By the start of the name that Megatron gives the group.
_GROUPS = {
    "TENSOR_MODEL_PARALLEL": "tensor",
    "CONTEXT_PARALLEL": "context",
    "DATA_PARALLEL": "data",
    "PIPELINE_MODEL_PARALLEL": "pipeline",
    "EMBEDDING": "pipeline",
}


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class Meter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._inside_kernel = False
        self._alive: dict[int, weakref.finalize] = {}
        self.reset()

    def reset(self) -> None:
        for finalizer in self._alive.values():
            finalizer.detach()
        self._alive.clear()
        self._live_bytes = self.peak_bytes = self.matmul_flops = 0
        self.bytes_sent: Counter[str] = Counter()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is aten._local_scalar_dense.default and isinstance(args[0], FakeTensor):
            # There is no value to read. With ones, gradients are finite and the update is made.
            if args[0].dtype == torch.bool:
                return True
            return 1.0 if args[0].is_floating_point() else 1
        if op.namespace == "c10d":
            self._note_traffic(op.__name__, args)
            if "coalesced" in op.__name__:  # these have no fake kernel
                return torch._C._distributed_c10d.FakeWork().boxed()
        result = op(*args, **(kwargs or {}))
        if op.overloadpacket in _MATMULS:
            self.matmul_flops += 2 * result.numel() * args[-1].size(-2)
        self._note_alive(result)
        return result

    def _note_alive(self, result: Any) -> None:
        if self._inside_kernel:
            return
        for tensor in _tensors(result):
            storage = tensor.untyped_storage()
            if (key := id(storage)) not in self._alive:
                self._live_bytes += storage.nbytes()
                self._alive[key] = weakref.finalize(storage, self._free, key, storage.nbytes())
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)

    def _free(self, key: int, size: int) -> None:
        self._live_bytes -= size
        del self._alive[key]

    def _note_traffic(self, name: str, args: Any) -> None:
        boxed = next(argument for argument in args if isinstance(argument, torch.ScriptObject))
        group = dist.ProcessGroup.unbox(boxed)
        whole = max(sum(tensor.nbytes for tensor in _tensors(argument)) for argument in args)
        if name.startswith("send"):  # with two stages, Megatron sends one way in the world's group
            self.bytes_sent["pipeline"] += whole
        elif not name.startswith("recv"):
            rings = 2 if name.startswith("allreduce") else 1
            kinds = (kind for start, kind in _GROUPS.items() if group.group_desc.startswith(start))
            size = group.size()
            self.bytes_sent[next(kinds, "other")] += rings * whole * (size - 1) // size

    def one_kernel(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Only its results take memory."""

        def kernel(*args: Any, **kwargs: Any) -> Any:
            outer, self._inside_kernel = self._inside_kernel, True
            try:
                result = function(*args, **kwargs)
            finally:
                self._inside_kernel = outer
            self._note_alive(result)
            return result

        return kernel

    def compile(self, function: Callable[..., Any] | None = None, **_: Any) -> Any:
        """Stands in for torch.compile: one kernel forward and one backward.

        What is kept between them is chosen by the partitioner that Inductor uses.
        """
        if function is None:
            return self.compile
        traced: dict[str, Callable[..., Any]] = {}

        @functools.wraps(function)
        def compiled(*args: Any, **kwargs: Any) -> Any:
            leaves, shape = tree_flatten((args, kwargs))
            tensors = _tensors(leaves)
            if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
                return self.one_kernel(function)(*args, **kwargs)
            constants = [... if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            key = repr(
                (constants, [(t.shape, t.stride(), t.dtype, t.requires_grad) for t in tensors])
            )

            def of_tensors(*inputs: Tensor) -> Any:
                rest = iter(inputs)
                filled = [next(rest) if leaf is ... else leaf for leaf in constants]
                positional, named = tree_unflatten(filled, shape)
                return function(*positional, **named)

            if key not in traced:
                traced[key] = aot_function(
                    of_tensors,
                    lambda graph, _: make_boxed_func(self.one_kernel(graph)),
                    partition_fn=min_cut_rematerialization_partition,
                )
                # The first call traces, with tensors of its own that must not count.
                self.one_kernel(lambda: traced[key](*tensors) is None)()
            return traced[key](*tensors)

        return compiled
