"""Describes a script's tensors, so that a new process can make the ones that it does not have yet.

An optimizer, for one, has no state before its first step.
"""

from collections import Counter
from collections.abc import Mapping

import msgspec
import torch
import torch.distributed.tensor as sharded
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from ...run.errors import UserError
from ..checkpoint.codec import TORCH_DTYPES

_SMALLEST_REUSED = 1024


class Sharding(msgspec.Struct, frozen=True, array_like=True):
    """How a DTensor is spread over the ranks."""

    mesh_names: tuple[str, ...] | None
    mesh_shape: tuple[int, ...]
    placements: tuple[str, ...]

    @classmethod
    def of(cls, tensor: DTensor) -> "Sharding":
        mesh = tensor.device_mesh
        return cls(mesh.mesh_dim_names, tuple(mesh.shape), tuple(map(str, tensor.placements)))


class TensorLayout(msgspec.Struct, frozen=True, array_like=True):
    """All of a tensor but its values."""

    dtype: str
    shape: tuple[int, ...]
    """A DTensor's is that of the whole."""
    device: str
    order: tuple[int, ...] | None
    """Its dimensions in memory, outermost first, unless it is contiguous."""
    sharding: Sharding | None

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorLayout":
        return cls(
            str(tensor.dtype).removeprefix("torch."),
            tuple(tensor.shape),
            tensor.device.type,
            None if tensor.is_contiguous() else dim_order(tensor),
            Sharding.of(tensor) if isinstance(tensor, DTensor) else None,
        )


def dim_order(tensor: Tensor) -> tuple[int, ...]:
    return tuple(sorted(range(tensor.ndim), key=lambda dim: -tensor.stride()[dim]))


def in_memory_order(tensor: Tensor) -> Tensor:
    """Gives the values in one dimension, with no copy unless they have gaps between them."""
    return (tensor if tensor.is_contiguous() else tensor.permute(dim_order(tensor))).reshape(-1)


def local(tensor: Tensor) -> Tensor:
    """Gives this rank's shard of a DTensor, and any other tensor as it is. Call it in no_grad."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def address(tensor: Tensor) -> int:
    """Gives where a tensor's values begin, by which its detached views are recognised."""
    return local(tensor).data_ptr()


class Allocator:
    """Gives the tensors that stored values are loaded into.

    A large one that the script has already is filled in place, as `torch.distributed.checkpoint`
    does, so that the device need not hold the weights twice.
    """

    def __init__(self, live: Mapping[str, Tensor]) -> None:
        self._live = live
        self._uses = Counter(map(address, live.values()))
        self._sharded = {
            TensorLayout.of(each): each for each in live.values() if isinstance(each, DTensor)
        }

    def allocate(self, name: str, layout: TensorLayout) -> Tensor:
        dtype, live = TORCH_DTYPES[layout.dtype], self._live.get(name)
        is_alike = live is not None and live.shape == layout.shape
        if is_alike and isinstance(live, DTensor):
            return live if self._may_fill(live, dtype) else torch.empty_like(live, dtype=dtype)
        if layout.sharding and not is_alike:
            return self._new_sharded(name, layout, layout.sharding)
        if is_alike and live is not None and self._may_fill(live, dtype):
            return live
        device = layout.device if torch.get_device_module(layout.device).is_available() else "cpu"
        order = layout.order or range(len(layout.shape))
        return torch.empty_permuted(layout.shape, list(order), dtype=dtype, device=device)

    def _may_fill(self, live: Tensor, dtype: torch.dtype) -> bool:
        is_large = live.is_floating_point() and live.numel() >= _SMALLEST_REUSED
        is_its_own = self._uses[address(live)] == 1 and 0 not in live.stride()
        return is_large and is_its_own and live.dtype == dtype

    def _new_sharded(self, name: str, layout: TensorLayout, wanted: Sharding) -> Tensor:
        """Makes a DTensor on the script's own mesh, whose size may differ from the stored one's."""
        meshes: list[tuple[bool, DeviceMesh]] = []
        alike: list[tuple[bool, DTensor]] = []
        for other, tensor in self._sharded.items():
            assert other.sharding
            mesh, is_same_size = tensor.device_mesh, other.sharding.mesh_shape == wanted.mesh_shape
            if (mesh.mesh_dim_names, mesh.ndim) == (wanted.mesh_names, len(wanted.mesh_shape)):
                meshes.append((is_same_size, mesh))
                if (other.shape, other.sharding.placements) == (layout.shape, wanted.placements):
                    alike.append((is_same_size, tensor))
        dtype = TORCH_DTYPES[layout.dtype]
        if alike:
            like = max(alike, key=lambda each: each[0])[1]
            if like.device.type == layout.device:
                return torch.empty_like(like, dtype=dtype)
        plain: list[Placement] = [Replicate(), *map(Shard, range(len(layout.shape)))]
        known = {str(each): each for each in plain}
        if not meshes or not known.keys() >= set(wanted.placements):
            raise UserError(
                f"{name} was saved as a DTensor placed as {', '.join(wanted.placements)} on a mesh "
                f"with the dimensions {wanted.mesh_names or wanted.mesh_shape}, and the script's "
                "state has no such DTensor now. Shard the model as before, or use another run.dir."
            )
        mesh = max(meshes, key=lambda each: each[0])[1]
        placements = [known[each] for each in wanted.placements]
        return sharded.empty(layout.shape, dtype=dtype, device_mesh=mesh, placements=placements)
