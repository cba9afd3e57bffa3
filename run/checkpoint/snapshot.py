"""A snapshot: one rank's share of the state, as the bytes of a safetensors file.

The same bytes lie in the agent's memory, at its buddy and on disk. Their last 16 are a checksum
of the rest, so a copy can be verified wherever it is. docs/formats.md describes the layout.
"""

import struct
from collections.abc import Buffer, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from ..errors import UserError
from ..model.weights import Region
from ..system.small_files import MALFORMED

VERSION = 1
"""The version of the format, for snapshots and manifests alike."""
CHECKSUM_BYTES = 16
Part = Literal["master", "exp_avg", "exp_avg_sq"]
PARTS: tuple[Part, ...] = get_args(Part)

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


class Index(msgspec.Struct, frozen=True):
    """Says which regions of which weights a snapshot holds. It is kept in the header."""

    version: int
    rank: int
    ranks: int
    blocks: tuple[Block, ...]


class Counters(msgspec.Struct, frozen=True):
    """Where training stood when a snapshot was taken."""

    attempt: int
    step: int
    samples: int


class _Tensor(msgspec.Struct):
    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]


@dataclass(frozen=True)
class Header:
    """A snapshot's safetensors header, which says where each tensor lies."""

    index: Index
    spans: Mapping[str, slice]
    """Each tensor's bytes in the snapshot."""
    encoded: bytes

    @property
    def size(self) -> int:
        """The bytes of the whole snapshot."""
        return int(self.spans["checksum"].stop)

    @classmethod
    def build(
        cls, rank: int, ranks: int, blocks: Sequence[Block], rng_bytes: Mapping[str, int]
    ) -> "Header":
        """Lays out a snapshot for these blocks and random number generators."""
        elements = sum(block.region.size for block in blocks)
        tensors = [("counters", "I64", len(Counters.__struct_fields__), 8)]
        tensors += [(part, "F32", elements, 4) for part in PARTS]
        tensors += [(f"rng.{name}", "U8", count, 1) for name, count in rng_bytes.items()]
        tensors += [("checksum", "U8", CHECKSUM_BYTES, 1)]
        index = msgspec.json.encode(Index(VERSION, rank, ranks, tuple(blocks)))
        fields: dict[str, object] = {"__metadata__": {"outlast": index.decode()}}
        offset = 0
        for name, dtype, count, width in tensors:
            fields[name] = _Tensor(dtype, [count], (offset, offset + count * width))
            offset += count * width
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
            spans = {
                name: slice(*(len(encoded) + offset for offset in tensor.data_offsets))
                for name, tensor in msgspec.convert(fields, dict[str, _Tensor]).items()
            }
            if missing := {"counters", *PARTS, "checksum"} - spans.keys():
                raise Damaged(f"its header lacks {min(missing)}")
            return cls(msgspec.convert(index, Index), spans, encoded)
        except (*MALFORMED, struct.error, KeyError, TypeError) as error:
            raise Damaged(f"its header is unreadable ({str(error)[:200]})") from None


class Snapshot:
    """Typed views of a snapshot's bytes. Nothing is copied."""

    def __init__(self, buffer: Buffer, header: Header | None = None) -> None:
        self.header = header or Header.parse(buffer)
        self._bytes: NDArray[np.uint8] = np.frombuffer(memoryview(buffer), np.uint8)

    def part(self, part: Part) -> NDArray[np.float32]:
        return self._bytes[self.header.spans[part]].view(np.float32)

    def block(self, part: Part, block: Block) -> NDArray[np.float32]:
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
