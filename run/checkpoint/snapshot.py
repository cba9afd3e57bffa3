"""A snapshot: one rank's share of the state, as the bytes of a safetensors file.

The same bytes lie in the agent's memory, at its buddy and on disk. Their last 16 are a checksum
of the rest, so a copy can be verified wherever it is. docs/formats.md lists the tensors.

The metadata key `outlast` holds a JSON index, with `version`, `rank`, `ranks`, `parts`, `blocks`
and `pieces`.

- A block is `[[name, row, column, rows, columns], offset, replica]`. It is a 2-D slice of the
  weight that Hugging Face's format calls `name`, stored row by row from element `offset` of each
  part. A vector is one row. `replica` marks values that another rank also holds.
- `pieces` has an entry for each whole tensor that is one rank's shard of a larger one, such as a
  DTensor. It gives the larger one's `shape`, and the shard's `offset` in it.
- In a stored `state_dict`, nulls, booleans, strings, lists and ordinary numbers stand for
  themselves. Any other value is an object whose one key names its type, such as `{"tuple": [1, 2]}`
  or `{"tensor": [name, device]}`. train/checkpoint/codec.py has them all.
- A script's snapshot has no parts. Its `values` are a `Stored` (train/script/state.py), which also
  describes the tensors that other ranks have stored for it. A replicated tensor is cut into
  `pieces` between rows.
- Version 1 has Adam's three parts without listing them, and no `state.*`, `values` or `pieces`.

In another layout, a model's buffer comes from the first replica. If `parallel.tensor` changes too,
the buffer must have been the same on all tensor-parallel ranks.
"""

import json
import math
import struct
from collections.abc import Buffer, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from ..errors import UserError
from ..model.weights import Region
from ..system.small_files import MALFORMED

VERSION = 2
"""The version of the format, for snapshots and manifests alike."""
CHECKSUM_BYTES = 16
MASTER = "master"
"""The flat part that holds the weights. The others are the optimizer's."""
ADAM_PARTS = (MASTER, "exp_avg", "exp_avg_sq")
STATE = "state."
"""What the names of whole tensors begin with."""

_PAGE = 4096
_PIECE = 64 * 2**20
_MAX_HEADER_BYTES = 100_000_000


class Damaged(Exception):
    """Stored state is missing, or is not what was written."""


class NewerFormat(UserError):
    """A newer release wrote this state. Unlike damage, it is never set aside or removed."""


class Block(msgspec.Struct, frozen=True, array_like=True):
    """One region of a weight, and where a snapshot stores it."""

    region: Region
    offset: int
    """Where the region starts in each flat part, in elements. It is stored row by row."""
    replica: bool
    """Another rank holds the same values, and readers of the whole checkpoint use those."""


class Piece(msgspec.Struct, frozen=True):
    """Where a rank's tensor lies in a larger one that is sharded over the ranks."""

    shape: tuple[int, ...]
    """That of the larger one."""
    offset: tuple[int, ...]


class Index(msgspec.Struct, frozen=True):
    """Says which shares of which weights and tensors a snapshot holds. It is kept in the header."""

    version: int
    rank: int
    ranks: int
    blocks: tuple[Block, ...]
    parts: tuple[str, ...] = ADAM_PARTS
    """The flat tensors that follow the blocks. Version 1 does not list them."""
    pieces: dict[str, Piece] = {}


class Counters(msgspec.Struct, frozen=True):
    """Where training stood when a snapshot was taken."""

    attempt: int
    step: int
    samples: int


class TensorType(NamedTuple):
    """A tensor's element type, by safetensors' name for it, and its shape."""

    dtype: str
    width: int
    """The bytes of one element."""
    shape: tuple[int, ...]


class _Tensor(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


@dataclass(frozen=True)
class Header:
    """A snapshot's safetensors header, which says where each tensor lies."""

    index: Index
    spans: Mapping[str, slice]
    """Each tensor's bytes in the snapshot."""
    types: Mapping[str, tuple[str, tuple[int, ...]]]
    """Each tensor's element type and shape."""
    encoded: bytes

    @property
    def size(self) -> int:
        """The bytes of the whole snapshot."""
        return int(self.spans["checksum"].stop)

    @classmethod
    def build(
        cls,
        rank: int,
        ranks: int,
        blocks: Sequence[Block],
        rng_bytes: Mapping[str, int],
        *,
        parts: Sequence[str] = ADAM_PARTS,
        tensors: Mapping[str, TensorType] | None = None,
        pieces: Mapping[str, Piece] | None = None,
        values_bytes: int = 0,
    ) -> "Header":
        """Lays out a snapshot. `values_bytes` is the room for the values that are not tensors."""
        elements = sum(block.region.size for block in blocks)
        byte_counts = {f"rng.{name}": count for name, count in rng_bytes.items()}
        byte_counts |= {"values": values_bytes, "checksum": CHECKSUM_BYTES}
        listed = [("counters", TensorType("I64", 8, (len(Counters.__struct_fields__),)))]
        listed += [(part, TensorType("F32", 4, (elements,))) for part in parts]
        listed += [(STATE + name, each) for name, each in (tensors or {}).items()]
        listed += [(name, TensorType("U8", 1, (count,))) for name, count in byte_counts.items()]
        if len(dict(listed)) < len(listed):
            raise ValueError(f"one of the parts {list(parts)} has a name that is taken")
        index = Index(VERSION, rank, ranks, tuple(blocks), tuple(parts), dict(pieces or {}))
        metadata = {"outlast": msgspec.json.encode(index).decode()}
        fields: dict[str, object] = {"__metadata__": metadata}
        offset = 0
        # safetensors allows no gaps, so the widest elements go first, and then all are aligned.
        for name, (dtype, width, shape) in sorted(listed, key=lambda each: -each[1].width):
            end = offset + math.prod(shape) * width
            fields[name] = _Tensor(dtype, shape, (offset, end))
            offset = end
        text = msgspec.json.encode(fields)
        text += b" " * (-(len(text) + 8) % _PAGE)
        return cls.parse(struct.pack("<Q", len(text)) + text)

    @classmethod
    def parse(cls, snapshot: Buffer) -> "Header":
        """Reads the header at the start of a snapshot. Raises Damaged or NewerFormat."""
        view = memoryview(snapshot)
        try:
            (length,) = struct.unpack_from("<Q", view)
            encoded = bytes(view[: 8 + min(length, _MAX_HEADER_BYTES)])
            fields = msgspec.json.decode(encoded[8:], type=dict[str, Any])
            index = msgspec.json.decode(fields.pop("__metadata__")["outlast"])
            if index["version"] > VERSION:
                raise NewerFormat(f"snapshot format {index['version']} needs a newer Outlast")
            tensors = msgspec.convert(fields, dict[str, _Tensor])
            spans = {
                name: slice(*(len(encoded) + offset for offset in tensor.data_offsets))
                for name, tensor in tensors.items()
            }
            index = msgspec.convert(index, Index)
            if missing := {"counters", *index.parts, "checksum"} - spans.keys():
                raise Damaged(f"its header lacks {min(missing)}")
            types = {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}
            return cls(index, spans, types, encoded)
        except (*MALFORMED, struct.error, KeyError, TypeError) as error:
            raise Damaged(f"its header is unreadable ({str(error)[:200]})") from None


class Snapshot:
    """Typed views of a snapshot's bytes. Nothing is copied."""

    def __init__(self, buffer: Buffer, header: Header | None = None) -> None:
        self.header = header or Header.parse(buffer)
        self._bytes: NDArray[np.uint8] = np.frombuffer(memoryview(buffer), np.uint8)

    def part(self, part: str) -> NDArray[np.float32]:
        return self._bytes[self.header.spans[part]].view(np.float32)

    def block(self, part: str, block: Block) -> NDArray[np.float32]:
        region = block.region
        flat = self.part(part)[block.offset : block.offset + region.size]
        return flat.reshape(region.rows, region.columns)

    @property
    def rng(self) -> dict[str, NDArray[np.uint8]]:
        return {
            name.removeprefix("rng."): self._bytes[span]
            for name, span in self.header.spans.items()
            if name.startswith("rng.")
        }

    @property
    def tensor_names(self) -> list[str]:
        return [name.removeprefix(STATE) for name in self.header.spans if name.startswith(STATE)]

    def tensor_bytes(self, name: str) -> NDArray[np.uint8]:
        return self._bytes[self.header.spans[STATE + name]]

    @property
    def values(self) -> Any:
        """The JSON tree of the values that are not tensors, or None if there are none."""
        text = self._bytes[self.header.spans.get("values", slice(0))].tobytes()
        return json.loads(text) if text else None

    def write_values(self, text: bytes) -> None:
        """Writes the tree's JSON, and fills the rest of its room with spaces."""
        room = self._bytes[self.header.spans["values"]]
        room[:] = np.frombuffer(text.ljust(len(room)), np.uint8)

    @property
    def counters(self) -> Counters:
        return Counters(*self._bytes[self.header.spans["counters"]].view(np.int64).tolist())

    def label(self, counters: Counters) -> None:
        """Writes the header and the counters."""
        self._bytes[: len(self.header.encoded)] = np.frombuffer(self.header.encoded, np.uint8)
        stored = self._bytes[self.header.spans["counters"]].view(np.int64)
        stored[:] = msgspec.structs.astuple(counters)


def seal(snapshot: Buffer) -> None:
    """Writes the checksum into the snapshot's last bytes."""
    view = memoryview(snapshot)
    view[-CHECKSUM_BYTES:] = xxhash.xxh3_128_digest(view[:-CHECKSUM_BYTES])


def checksum(snapshot: Buffer) -> str:
    """Gives the checksum that the snapshot was sealed with, without verifying it."""
    return memoryview(snapshot)[-CHECKSUM_BYTES:].hex()


def is_intact(snapshot: Buffer, hashed: Callable[[int, int], None] | None = None) -> bool:
    """Verifies the checksum. `hashed` is told the start and length of each piece that is read."""
    digest, body = xxhash.xxh3_128(), memoryview(snapshot)[:-CHECKSUM_BYTES]
    for start in range(0, len(body), _PIECE):
        digest.update(piece := body[start : start + _PIECE])
        if hashed:
            hashed(start, len(piece))
    return digest.hexdigest() == checksum(snapshot)
