"""Orders in which a source's sequences are read: an epoch, or what a change leaves of one.

A pass gives each of its sequences a place. After a change, the next pass holds just the text that
the last had not reached, so nothing repeats until the epoch has ended.
"""

import bisect
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from ...run.data.catalogue import digest
from ...run.data.order import permute, seed_from, unpermute
from ...run.data.tokenizer import Tokens
from .epochs import INDEX_VERSION, Epochs, write_index
from .shuffled import Entries, Index, Piece, ShuffledShard, StoredArray

Places = NDArray[np.int64]


class RecutShard:
    """Some sequences of a shard, joined in the order of the text and cut to another length.

    What is left of a long document thus stays together. Sequences are numbered by their slots.
    """

    def __init__(
        self, before: "OpenShard", lengths: tuple[int, int], kept: Entries, count: int
    ) -> None:
        """`lengths` are the old and the new one, and `kept` gives the old sequences' slots."""
        self._before = before
        self._old, self._new = lengths
        self._kept = kept
        self._count = count
        self.file: ShuffledShard = before if isinstance(before, ShuffledShard) else before.file

    def sequence(self, number: int) -> Tokens:
        return self.file.read(lambda: self.pieces(number, 0, self._new + 1))

    def slots(self) -> Tokens:
        return np.arange(self._count, dtype=np.int32)

    def pieces(self, slot: int, start: int, stop: int) -> list[Piece]:
        """As `ShuffledShard.pieces`. A sequence's last label lies beside its last input."""
        offset = slot * self._new
        first = (offset + start) // self._old
        last = (offset + min(stop, self._new) - 1) // self._old
        pieces: list[Piece] = []
        for number, old in enumerate(self._kept(first, last - first + 1).tolist(), first):
            shift = offset - number * self._old
            end = stop + shift if number == last else self._old
            pieces += self._before.pieces(old, max(start + shift, 0), end)
        return pieces


type OpenShard = ShuffledShard | RecutShard


class Pass(ABC):
    """An order of sequences that all belong to one epoch."""

    epochs: Epochs
    """Those of the source, at this pass's sequence length."""
    epoch: int
    history: tuple[object, ...]
    """What decides its order, beyond the source and the run's seed."""

    @property
    @abstractmethod
    def size(self) -> int:
        """Its sequences."""

    @abstractmethod
    def locate(self, place: int) -> tuple[int, int]:
        """Gives the shard's number, and the sequence's number within the shard."""

    @abstractmethod
    def places(self, shard: int) -> Places:
        """Gives the place of each of the shard's sequences. It is negative for one left out."""

    @abstractmethod
    def open_shard(self, shard: int) -> OpenShard: ...


class _Shuffled(Pass):
    """A pass that shuffles the sequences of all shards together."""

    _seed: int

    @property
    @abstractmethod
    def _starts(self) -> list[int]:
        """How many sequences come before each shard's, and then their total."""

    @property
    def size(self) -> int:
        return self._starts[-1]

    def locate(self, place: int) -> tuple[int, int]:
        return find(self._starts, permute(place, self.size, self._seed))

    def places(self, shard: int) -> Places:
        return unpermute(range(*self._starts[shard : shard + 2]), self.size, self._seed)


class Epoch(_Shuffled):
    """A whole epoch. Its `dropped` shards have places, but are never opened."""

    def __init__(self, epochs: Epochs, epoch: int, dropped: frozenset[int]) -> None:
        self.epochs, self.epoch, self._dropped = epochs, epoch, dropped
        self.history = (epochs.seq_len, epoch)
        self._seed = seed_from(epochs.key, epoch)

    @property
    def _starts(self) -> list[int]:
        return self.epochs.sequence_starts

    def open_shard(self, shard: int) -> OpenShard:
        return self.epochs.open_shard(self.epoch, shard, self._dropped)


class WithoutShards(Pass):
    """The rest of a pass, after `read` sequences, without those of some shards.

    The pass's last sequences fill the holes, and all others stay where they were. So a skipped
    batch stays skipped, and a fork that drops a shard differs from its source only in those rows.
    """

    def __init__(self, before: Pass, read: int, dropped: frozenset[int]) -> None:
        self.epochs, self.epoch = before.epochs, before.epoch
        self.history = (*before.history, read, sorted(dropped))
        self._before, self._read, self._dropped = before, read, dropped
        places = np.concatenate([before.places(shard) for shard in dropped]) - read
        holes = np.sort(places[places >= 0])
        self._size = before.size - read - len(holes)
        self._holes = holes[holes < self._size]
        self._fillers = np.setdiff1d(np.arange(self._size, before.size - read), holes)

    @property
    def size(self) -> int:
        return self._size

    def locate(self, place: int) -> tuple[int, int]:
        hole = np.searchsorted(self._holes, place)
        if hole < len(self._holes) and self._holes[hole] == place:
            place = int(self._fillers[hole])
        return self._before.locate(self._read + place)

    def places(self, shard: int) -> Places:
        places = self._before.places(shard) - self._read
        if shard in self._dropped:
            return np.full_like(places, -1)
        moved = places >= self._size
        places[moved] = self._holes[np.searchsorted(self._fillers, places[moved])]
        return places

    def open_shard(self, shard: int) -> OpenShard:
        return self._before.open_shard(shard)


class Recut(_Shuffled):
    """The rest of a pass, after `read` sequences, cut to the length of `epochs` and shuffled anew.

    Its index lists the slots of each shard's unread sequences, and ends with how many each has.
    """

    def __init__(self, before: Pass, read: int, epochs: Epochs, dropped: frozenset[int]) -> None:
        self.epochs, self.epoch = epochs, before.epoch
        self.history = (*before.history, read, sorted(dropped), epochs.seq_len)
        self._before, self._read, self._dropped = before, read, dropped
        self._lengths = before.epochs.seq_len, epochs.seq_len
        self._seed = seed_from(digest(epochs.key, self.history))
        name = digest(epochs.index_name, self.history, *sorted(epochs.unreliable))
        self._path = epochs.folder / f"{name}-rest.v{INDEX_VERSION}"

    @property
    def is_missing(self) -> bool:
        """Whether its index should be stored, and is not."""
        return not self._before.epochs.is_small and self._stored() is None

    def store(self) -> None:
        """Builds its index and writes it to the cache, with one shard in memory at a time."""

        def parts() -> Iterator[Index]:
            counts = []
            for shard in range(len(self.epochs.shards)):
                if shard in self.epochs.unreliable:
                    kept = np.zeros(self._unread(shard).sum(), np.int32)
                else:
                    kept = self._build(shard)
                yield kept
                counts.append(len(kept))
            yield np.array(counts, np.int32)

        write_index(self._path, parts())

    def open_shard(self, shard: int) -> OpenShard:
        stored, starts = self._index
        if shard in self.epochs.unreliable:
            stored = None
        kept, first = (stored, starts[shard]) if stored else (_entries(self._build(shard)), 0)
        return RecutShard(
            self._before.open_shard(shard),
            self._lengths,
            lambda start, count: kept(first + start, count),
            self._starts[shard + 1] - self._starts[shard],
        )

    @cached_property
    def _starts(self) -> list[int]:
        old, new = self._lengths
        return [0, *accumulate(count * old // new for count in np.diff(self._index[1]).tolist())]

    @cached_property
    def _index(self) -> tuple[StoredArray | None, list[int]]:
        """The stored index if there is one, and where each shard's part of it starts."""
        unread = (int(self._unread(shard).sum()) for shard in range(len(self.epochs.shards)))
        return self._stored() or (None, [0, *accumulate(unread)])

    def _stored(self) -> tuple[StoredArray, list[int]] | None:
        shards = len(self.epochs.shards)
        if not self._path.exists() or (slots := self._path.stat().st_size // 4 - shards) < 0:
            return None
        stored = StoredArray(self._path, "<i4")
        starts = [0, *accumulate(stored(slots, shards).tolist())]
        return (stored, starts) if starts[-1] == slots else None

    def _unread(self, shard: int) -> NDArray[np.bool_]:
        return (self._before.places(shard) >= self._read) & (shard not in self._dropped)

    def _build(self, shard: int) -> Index:
        if not (unread := self._unread(shard)).any():
            return np.zeros(0, np.int32)
        return np.sort(self._before.open_shard(shard).slots()[unread]).astype(np.int32)


def find(starts: list[int], position: int) -> tuple[int, int]:
    """Gives the span that holds a position, and the position within that span."""
    number = bisect.bisect_right(starts, position) - 1
    return number, position - starts[number]


def _entries(array: Index) -> Entries:
    return lambda start, count: array[start:][:count]
