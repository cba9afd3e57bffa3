"""What saving and restoring ask of a rank's state, and how its tensors lie in a snapshot."""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ...run.checkpoint.snapshot import STATE, Block, Piece, Snapshot, TensorType
from ...run.checkpoint.stored import CheckpointReader
from ...run.errors import UserError
from .codec import TORCH_DTYPES

# safetensors' names. Any other type goes by torch's name, which only Outlast then reads.
_DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()} | {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.uint16: "U16",
    torch.uint32: "U32",
    torch.uint64: "U64",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.complex64: "C64",
}
_DTYPES = {name: dtype for dtype, name in _DTYPE_NAMES.items()}


class Stateful(Protocol):
    """Anything that can give its state and take it back, as torch's modules and optimizers do."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


@dataclass(frozen=True)
class Capture:
    """All that one snapshot is to hold. Only `at_once` may change before the copy has ended."""

    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    """Whole tensors. Of a DTensor, the rank's own shard is stored, with its place."""
    values: Any = None
    """The codec's tree."""
    rng: Mapping[str, Tensor] = field(default_factory=dict)
    """The generators' states, as bytes on the CPU."""
    blocks: Sequence[Block] = ()
    parts: Mapping[str, Sequence[Tensor]] = field(default_factory=dict)
    """For each part, flat fp32 tensors that follow the blocks when they are put end to end."""
    pieces: Mapping[str, Piece] = field(default_factory=dict)
    """The places of those plain tensors that are a part of a larger one."""
    at_once: Container[str] = ()
    """The tensors that are copied first, on the caller's thread and stream, and need no clone."""
    release: Callable[[], None] = lambda: None
    """Is called once the copy no longer needs the tensors."""


class RankState(Protocol):
    """One rank's share of the training state: the built-in trainer's, or a script's."""

    def capture(self) -> Capture:
        """Gives the present state. The main thread calls it, at the start and between steps."""

    def fits(self, snapshot: Snapshot) -> bool:
        """Whether this rank took the snapshot, with the state shared out as it is now."""

    def load_own(self, snapshot: Snapshot) -> None:
        """Restores from a snapshot that `fits`. If one rank calls it, all do."""

    def load_resharded(self, reader: CheckpointReader) -> None:
        """Restores from a checkpoint of another layout. If one rank calls it, all do."""


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copies in one call, so that a background thread takes the GIL once and not per tensor."""
    if targets:
        torch._foreach_copy_(list(targets), list(sources), non_blocking=True)


def type_of(tensor: Tensor) -> TensorType:
    return TensorType(_DTYPE_NAMES[tensor.dtype], tensor.element_size(), tuple(tensor.shape))


def piece_of(tensor: DTensor) -> Piece:
    (chunk,) = tensor.__create_chunk_list__()
    return Piece(tuple(tensor.shape), tuple(chunk.offsets))


def part_views(snapshot: Snapshot, parts: Mapping[str, Sequence[Tensor]]) -> list[Tensor]:
    """Gives the place in a snapshot of each of the parts' tensors."""
    return [
        view
        for part, shards in parts.items()
        if shards
        for view in torch.from_numpy(snapshot.part(part)).split([len(each) for each in shards])
    ]


def stored_tensor(snapshot: Snapshot, name: str) -> Tensor:
    """Gives a view of a snapshot's tensor. A slot is written again, so clone what is to be kept."""
    dtype, shape = snapshot.header.types[STATE + name]
    if not math.prod(shape):
        return torch.empty(shape, dtype=_DTYPES[dtype])
    return torch.from_numpy(snapshot.tensor_bytes(name)).view(_DTYPES[dtype]).view(shape)


def read_tensor(
    reader: CheckpointReader,
    name: str,
    offset: Sequence[int] | None = None,
    shape: Sequence[int] | None = None,
) -> Tensor:
    """Gives a copy of a checkpoint's tensor, or of the box of it with this offset and shape.

    A sharded tensor is put together from its pieces. Any other is the first rank's that has it.
    """
    box, filled = None, 0
    for stored, piece in _pieces(reader, name):
        offset = [0] * stored.ndim if offset is None else offset
        shape = piece.shape if shape is None else shape
        box = stored.new_empty(shape) if box is None else box
        if len(shape) != stored.ndim:
            break
        into, out_of = [], []
        for at, length, start, size in zip(offset, shape, piece.offset, stored.shape, strict=True):
            first = max(at, start)
            end = max(first, min(at + length, start + size))
            into.append(slice(first - at, end - at))
            out_of.append(slice(first - start, end - start))
        filled += box[tuple(into)].copy_(stored[tuple(out_of)]).numel()
        if filled == box.numel():
            return box
    lacks = "does not hold" if box is None else "holds only a part of"
    raise UserError(f"{reader.checkpoint.folder} {lacks} {name}")


def _pieces(reader: CheckpointReader, name: str) -> list[tuple[Tensor, Piece]]:
    """Gives the distinct pieces of a tensor, which for one that is not sharded is the whole."""
    pieces: dict[object, tuple[Tensor, Piece]] = {}
    for index in reader.indexes:
        if piece := index.pieces.get(name):
            stored = stored_tensor(reader.snapshot(index.rank), name)
            pieces.setdefault((piece.offset, stored.shape), (stored, piece))
    if pieces:
        return list(pieces.values())
    for index in reader.indexes:
        if STATE + name in (snapshot := reader.snapshot(index.rank)).header.spans:
            stored = stored_tensor(snapshot, name)
            return [(stored, Piece(tuple(stored.shape), (0,) * stored.ndim))]
    return []
