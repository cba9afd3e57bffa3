"""One source's endless stream of sequences, and its held-out ones.

Each epoch shuffles the documents inside every shard and packs them into sequences, then shuffles
the sequences of all shards together. So a sequence needs one shard open, and building an index
needs one shard in memory, however many shards and documents there are.
"""

import bisect
import functools
import resource
import time
from itertools import accumulate
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...run.data.catalogue import SourceShards, digest
from ...run.data.checks import outside_vocabulary
from ...run.data.locating import verified
from ...run.data.order import permute, seed_from
from ...run.data.shard import Shard
from ...run.data.tokenizer import Tokens
from ...run.directory import RunDirectory
from ...run.settings import Settings
from ...run.system.files import replacing
from .shuffled import Index, ShuffledShard, StoredArray, build_index, index_size, read_tokens

INDEX_VERSION = 1
# An index this small is computed in a few milliseconds, and its source may repeat so often
# that a file for each epoch would swamp the folder.
SMALL_INDEX = 100_000
# How many shards stay open over all sources, at three file descriptors each. With fewer than there
# are shards, nearly every sample opens one anew: thousands a second, on 1,024 ranks.
OPEN_SHARDS = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 16, 4096)
ABANDONED_SECONDS = 600


class SourceReader:
    """Reads one source's sequences by their position, and stores its epochs' indexes."""

    def __init__(self, source: SourceShards, settings: Settings) -> None:
        self.name = source.name
        self._shards = list(source.shards)
        self._seq_len = settings.train.seq_len
        self._vocab = settings.model.vocab
        self._key = digest(INDEX_VERSION, source.identity, settings.run.seed, self._seq_len)
        # The key seeds the order, and covers only the first documents' lengths. An index depends
        # on all of them, so its name does too.
        lengths = [shard.checksums[1].digest for shard in source.shards if shard.checksums]
        self._index_name = digest(self._key, lengths)
        self._folder = Path(settings.data.cache or RunDirectory.of(settings).cache / "indexes")
        shards, seq_len = self._shards, self._seq_len
        self._sequence_starts = [0, *accumulate(shard.sequences(seq_len) for shard in shards)]
        self._index_starts = [0, *accumulate(index_size(shard, seq_len) for shard in shards)]
        self._held_out_starts = [0, *accumulate(s.tokens - s.training_tokens for s in shards)]
        self._held_out = source.held_out_sequences(seq_len)
        self.per_epoch = self._sequence_starts[-1]
        self.validation_size = min(self._held_out, settings.data.validation_sequences)

    def sample(self, position: int) -> NDArray[np.int64]:
        epoch, number, inside = self._locate(position)
        return self._checked(_open(self, epoch, number).sequence(inside), self._shards[number])

    def shard_of(self, position: int) -> Shard:
        return self._shards[self._locate(position)[1]]

    def _locate(self, position: int) -> tuple[int, int, int]:
        """Gives the epoch, the shard's number, and the sequence's number within the shard."""
        epoch, place = divmod(position, self.per_epoch)
        sequence = permute(place, self.per_epoch, seed_from(self._key, epoch))
        return epoch, *_find(self._sequence_starts, sequence)

    def validation_sample(self, index: int) -> NDArray[np.int64]:
        """Gives one of some sequences spaced evenly over the held-out tokens, whatever the seed."""
        if not 0 <= index < self.validation_size:
            raise IndexError(f"{self.name} has {self.validation_size} validation sequences")
        start = index * self._held_out // self.validation_size * self._seq_len
        stop = start + self._seq_len + 1
        parts = []
        while start < stop:
            number, inside = _find(self._held_out_starts, start)
            shard = self._verified(number)
            first = shard.training_tokens + inside
            tokens = read_tokens(shard, first, min(stop - start, shard.tokens - first))
            parts.append(self._checked(tokens, shard))
            start += len(tokens)
        return np.concatenate(parts)

    def missing_epochs(self, samples: int) -> list[int]:
        """Lists the epochs whose indexes should be stored for this many samples, and are not."""
        if self._index_starts[-1] < SMALL_INDEX:
            return []
        epochs = -(-samples // self.per_epoch)
        return [epoch for epoch in range(epochs) if not self._is_stored(epoch)]

    def store(self, epoch: int) -> None:
        """Builds an epoch's index and writes it to the cache."""
        path = self._path(epoch)
        self._folder.mkdir(parents=True, exist_ok=True)
        for left_behind in self._folder.glob(f".{path.name}.*.partial"):
            # A newer one may belong to another job that shares the cache.
            if time.time() - left_behind.stat().st_mtime > ABANDONED_SECONDS:
                left_behind.unlink(missing_ok=True)
        with replacing(path) as file:
            for number, shard in enumerate(self._shards):
                if shard.sequences(self._seq_len):
                    file.write(self._build(epoch, number).data)

    def open_shard(self, epoch: int, number: int) -> ShuffledShard:
        shard = self._verified(number)
        if self._is_stored(epoch):
            stored = StoredArray(self._path(epoch), "<i4", 4 * self._index_starts[number])
            return ShuffledShard(shard, self._seq_len, stored)
        built = self._build(epoch, number)
        return ShuffledShard(shard, self._seq_len, lambda start, count: built[start:][:count])

    def _build(self, epoch: int, number: int) -> Index:
        seed = seed_from(self._key, epoch, number)
        return build_index(self._verified(number), self._seq_len, seed)

    def _verified(self, number: int) -> Shard:
        """Checks a shard and keeps its files' times, so that a touched file is reread only once."""
        self._shards[number] = verified(self._shards[number])
        return self._shards[number]

    def _path(self, epoch: int) -> Path:
        return self._folder / f"{self._index_name}-epoch-{epoch}.v{INDEX_VERSION}"

    def _is_stored(self, epoch: int) -> bool:
        path = self._path(epoch)
        return path.exists() and path.stat().st_size == 4 * self._index_starts[-1]

    def _checked(self, tokens: Tokens, shard: Shard) -> NDArray[np.int64]:
        for token in (int(tokens.max()), int(tokens.min())):
            if not 0 <= token < self._vocab:
                raise outside_vocabulary(shard, token, self._vocab)
        return tokens.astype(np.int64, copy=False)


_open = functools.lru_cache(OPEN_SHARDS)(SourceReader.open_shard)


def _find(starts: list[int], position: int) -> tuple[int, int]:
    """Gives the span that holds a position, and the position within that span."""
    number = bisect.bisect_right(starts, position) - 1
    return number, position - starts[number]
