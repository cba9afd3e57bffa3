"""A source's epochs at one sequence length, and their indexes in the cache.

Each epoch shuffles the documents inside every shard and packs them into sequences, then shuffles
the sequences of all shards together. So a sequence needs one shard open, and building an index
needs one shard in memory, however many shards and documents there are.
"""

import time
from collections.abc import Iterable
from itertools import accumulate
from pathlib import Path

import numpy as np

from ...run.data.catalogue import SourceShards, digest
from ...run.data.locating import verified
from ...run.data.order import seed_from
from ...run.data.shard import Shard
from ...run.directory import RunDirectory
from ...run.settings import Settings
from ...run.system.files import replacing
from .shuffled import Index, ShuffledShard, StoredArray, build_index, index_size

INDEX_VERSION = 1
# An index this small is computed in a few milliseconds, and its source may repeat so often
# that a file for each epoch would swamp the folder.
SMALL_INDEX = 100_000
ABANDONED_SECONDS = 600


class Epochs:
    """Builds, stores and opens the indexes of a source's epochs."""

    def __init__(self, source: SourceShards, settings: Settings, seq_len: int) -> None:
        self.shards = shards = list(source.shards)
        self.seq_len = seq_len
        self.unreliable = frozenset(number for number, shard in enumerate(shards) if shard.dropped)
        """The shards that are dropped at any step. No stored index needs their files."""
        self.key = digest(INDEX_VERSION, source.identity, settings.run.seed, seq_len)
        # The key seeds the order, and covers only the first documents' lengths. An index depends
        # on all of them, so its name does too.
        lengths = [shard.checksums[1].digest for shard in shards if shard.checksums]
        self.index_name = digest(self.key, lengths)
        self.folder = Path(settings.data.cache or RunDirectory.of(settings).indexes)
        self.sequence_starts = [0, *accumulate(shard.sequences(seq_len) for shard in shards)]
        self._index_starts = [0, *accumulate(index_size(shard, seq_len) for shard in shards)]
        self.is_small = self._index_starts[-1] < SMALL_INDEX

    def is_missing(self, epoch: int, dropped: frozenset[int]) -> bool:
        """Whether the epoch's index should be stored, and is not."""
        return not self.is_small and self._stored(epoch, dropped | self.unreliable) is None

    def store(self, epoch: int, dropped: frozenset[int]) -> None:
        """Builds an epoch's index and writes it to the cache. It opens no dropped shard."""
        dropped |= self.unreliable
        sizes = enumerate(index_size(shard, self.seq_len) for shard in self.shards)
        parts = (
            np.zeros(size, np.int32) if number in dropped else self._build(epoch, number)
            for number, size in sizes
            if size
        )
        write_index(self._path(epoch, dropped), parts)

    def open_shard(self, epoch: int, number: int, dropped: frozenset[int]) -> ShuffledShard:
        shard = self.verified(number)
        left_out = frozenset() if number in self.unreliable else dropped | self.unreliable
        if path := self._stored(epoch, left_out):
            stored = StoredArray(path, "<i4", 4 * self._index_starts[number])
            return ShuffledShard(shard, self.seq_len, stored)
        built = self._build(epoch, number)
        return ShuffledShard(shard, self.seq_len, lambda start, count: built[start:][:count])

    def verified(self, number: int) -> Shard:
        """Checks a shard and keeps its files' times, so that a touched file is reread only once."""
        self.shards[number] = verified(self.shards[number])
        return self.shards[number]

    def _build(self, epoch: int, number: int) -> Index:
        return build_index(self.verified(number), self.seq_len, seed_from(self.key, epoch, number))

    def _path(self, epoch: int, dropped: frozenset[int]) -> Path:
        name = digest(self.index_name, sorted(dropped)) if dropped else self.index_name
        return self.folder / f"{name}-epoch-{epoch}.v{INDEX_VERSION}"

    def _stored(self, epoch: int, dropped: frozenset[int]) -> Path | None:
        """Finds the epoch's index. That of the whole source also serves once shards are dropped."""
        for path in dict.fromkeys([self._path(epoch, frozenset()), self._path(epoch, dropped)]):
            if path.exists() and path.stat().st_size == 4 * self._index_starts[-1]:
                return path
        return None


def write_index(path: Path, parts: Iterable[Index]) -> None:
    """Writes the parts as one file, which appears whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for left_behind in path.parent.glob(f".{path.name}.*.partial"):
        # A newer one may belong to another job that shares the cache.
        if time.time() - left_behind.stat().st_mtime > ABANDONED_SECONDS:
            left_behind.unlink(missing_ok=True)
    with replacing(path) as file:
        for part in parts:
            file.write(part.data)
