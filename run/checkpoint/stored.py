"""One committed checkpoint on disk: its manifest, and reading any part of it."""

import mmap
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from ..errors import UserError
from ..model.weights import Region
from ..system.files import is_file
from ..system.small_files import MALFORMED
from .snapshot import (
    MASTER,
    VERSION,
    Block,
    Damaged,
    Header,
    Index,
    NewerFormat,
    Snapshot,
    checksum,
    is_intact,
)

MANIFEST = "manifest.json"
DESCRIPTION = "run.json"


class ShardEntry(msgspec.Struct, frozen=True):
    """What the manifest records of one rank's file."""

    bytes: int
    checksum: str


class Manifest(msgspec.Struct, frozen=True):
    """Lists a checkpoint's shards. It is written last."""

    version: Annotated[int, msgspec.Meta(ge=1)]
    step: int
    shards: tuple[ShardEntry, ...]
    """One for each rank, in order."""


def shard_name(rank: int) -> str:
    return f"rank-{rank:05d}.safetensors"


def checkpoint_name(step: int) -> str:
    return f"step-{step:09d}"


def is_checkpoint(folder: Path) -> bool:
    """Whether a folder is a checkpoint, or what is left of one."""
    is_described = is_file(folder / MANIFEST) and is_file(folder / DESCRIPTION)
    return is_described or is_file(folder / shard_name(0))


def map_file(path: Path) -> mmap.mmap:
    """Maps a file into memory, and raises Damaged if it is missing or empty.

    Other errors pass through, since a file system that is down says nothing about the checkpoint.
    """
    try:
        with path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    except FileNotFoundError:
        raise Damaged(f"{path.name} is missing") from None
    except ValueError:
        raise Damaged(f"{path.name} is empty") from None


class StoredCheckpoint:
    """A committed checkpoint. Opening it reads only the manifest."""

    def __init__(self, folder: Path, step: int | None = None) -> None:
        """Raises Damaged or NewerFormat. `step` is the one that it should have, if known."""
        self.folder = folder
        try:
            fields = msgspec.json.decode(map_file(folder / MANIFEST))
            if (version := fields["version"]) > VERSION:
                raise NewerFormat(
                    f"{folder} has format {version}: upgrade Outlast. If no newer release wrote "
                    f"it, its {MANIFEST} is damaged: move the folder away to use an older one."
                )
            self.manifest = msgspec.convert(fields, Manifest)
        except (*MALFORMED, KeyError, TypeError) as error:
            raise Damaged(f"{MANIFEST} is unreadable ({error})") from None
        if step is not None and (self.manifest.step != step or not self.ranks):
            raise Damaged(f"{MANIFEST} does not describe step {step}")

    @property
    def ranks(self) -> int:
        return len(self.manifest.shards)

    def verify_shard(self, rank: int) -> Index:
        """Reads the whole shard, and raises Damaged unless it is what was committed."""
        name, listed = shard_name(rank), self.manifest.shards[rank]
        content = map_file(self.folder / name)
        if len(content) != listed.bytes:
            raise Damaged(f"{name} has {len(content):,} bytes of {listed.bytes:,}")
        # Each piece is let go once it is hashed, so that a whole shard is never resident.
        release = partial(content.madvise, mmap.MADV_DONTNEED)
        if checksum(content) != listed.checksum or not is_intact(content, release):
            raise Damaged(f"{name} fails its checksum")
        snapshot = Snapshot(content)
        is_this_step = snapshot.counters.step == self.manifest.step
        if not is_this_step or snapshot.header.index.ranks != self.ranks:
            raise Damaged(f"{MANIFEST} does not describe {name}")
        return snapshot.header.index

    def verify(self) -> list[Index]:
        """Verifies every shard, and gives their indexes."""
        return [self.verify_shard(rank) for rank in range(self.ranks)]

    def snapshot(self, rank: int) -> Snapshot:
        return Snapshot(map_file(self.folder / shard_name(rank)))


class CheckpointReader:
    """Cuts any region out of a checkpoint, touching only the pages that hold it."""

    def __init__(self, checkpoint: StoredCheckpoint, indexes: Iterable[Index]) -> None:
        self.checkpoint = checkpoint
        self.indexes = sorted(indexes, key=lambda index: index.rank)
        self._headers: dict[int, Header] = {}
        self._blocks: dict[str, list[tuple[int, Block]]] = defaultdict(list)
        for index in self.indexes:
            for block in index.blocks:
                if not block.replica:
                    self._blocks[block.region.name].append((index.rank, block))

    def read(self, region: Region, part: str = MASTER) -> NDArray[np.float32]:
        values = np.empty((region.rows, region.columns), np.float32)
        filled = 0
        for rank, block in self._blocks[region.name]:
            if shared := block.region.overlap(region):
                stored = self.snapshot(rank).block(part, block)
                values[shared.inside(region)] = stored[shared.inside(block.region)]
                filled += shared.size
        if filled != region.size:
            raise UserError(
                f"{self.checkpoint.folder} is of another model: it does not cover {region.name}"
            )
        return values

    def snapshot(self, rank: int) -> Snapshot:
        """Maps a rank's shard. It does so anew each time, so that no page stays resident."""
        content = map_file(self.checkpoint.folder / shard_name(rank))
        if checksum(content) != self.checkpoint.manifest.shards[rank].checksum:
            raise Damaged(f"{shard_name(rank)} was replaced")
        snapshot = Snapshot(content, self._headers.get(rank))
        self._headers[rank] = snapshot.header
        return snapshot
