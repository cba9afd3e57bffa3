"""One source's endless stream of sequences."""

import functools
import resource
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...run.data.catalogue import SourceShards
from ...run.data.checks import outside_vocabulary
from ...run.data.shard import Shard
from ...run.data.tokenizer import Tokens
from ...run.settings import Settings
from .epochs import Epochs
from .passes import Epoch, OpenShard, Pass, Recut, WithoutShards

# How many shards stay open over all sources, at three file descriptors each. With fewer than there
# are shards, nearly every sample opens one anew: thousands a second, on 1,024 ranks.
OPEN_SHARDS = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 16, 4096)


class Stretch(NamedTuple):
    """A part of a source's stream that is read in one way. It lasts until the next begins."""

    first: int
    """How many samples the source gave before it."""
    seq_len: int
    dropped: frozenset[int]
    """The numbers of the shards that it leaves out."""

    @classmethod
    def of(cls, source: SourceShards, settings: Settings, first: int) -> "Stretch":
        shards = enumerate(source.shards)
        dropped = frozenset(number for number, shard in shards if shard.identity in source.dropped)
        return cls(first, settings.train.seq_len, dropped)


class SourceReader:
    """Reads one source's sequences by their position, from the last of its `stretches` on."""

    def __init__(
        self, source: SourceShards, settings: Settings, stretches: Sequence[Stretch]
    ) -> None:
        self.name = source.name
        *earlier, (self._first, self._seq_len, self._dropped) = stretches
        self._before = SourceReader(source, settings, earlier) if earlier else None
        self._epochs = Epochs(source, settings, self._seq_len)
        self._vocab = settings.model.vocab
        shards, seq_len = source.shards, self._seq_len
        kept = (shard for number, shard in enumerate(shards) if number not in self._dropped)
        self.per_epoch = sum(shard.sequences(seq_len) for shard in kept)

    def sample(self, position: int) -> NDArray[np.int64]:
        current, place = self._pass_at(position)
        number, inside = current.locate(place)
        return self._checked(_open(current, number).sequence(inside), self._epochs.shards[number])

    def shard_of(self, position: int) -> Shard:
        current, place = self._pass_at(position)
        return self._epochs.shards[current.locate(place)[0]]

    def epochs(self, position: int) -> float:
        """Gives how often the source has been read by this position."""
        current, place = self._pass_at(position)
        return ((current.epoch + 1) * self.per_epoch - current.size + place) / self.per_epoch

    def missing_indexes(self, stop: int) -> Iterator[tuple[str, Callable[[], None]]]:
        """Names each index that is missing up to this position, with a function that stores it.

        Store each before asking for the next, which depends on it.
        """
        rest, first_epoch = self._resumed
        if isinstance(rest, Recut) and rest.is_missing:
            yield f"the rest of epoch {first_epoch}", rest.store
        if self._epochs.is_small or stop <= self._first:
            return
        for epoch in range(first_epoch, self._pass_at(stop - 1)[0].epoch + 1):
            if self._epochs.is_missing(epoch, self._dropped):
                store = functools.partial(self._epochs.store, epoch, self._dropped)
                yield f"epoch {epoch + 1}", store

    @functools.cached_property
    def _resumed(self) -> tuple[Pass | None, int]:
        """What the earlier stretches left of their last epoch, and the first whole epoch."""
        if self._before is None:
            return None, 0
        last, read = self._before._pass_at(self._first)
        if read == 0:
            return None, last.epoch
        if self._before._seq_len == self._seq_len and self._before._dropped < self._dropped:
            return WithoutShards(last, read, self._dropped), last.epoch + 1
        return Recut(last, read, self._epochs, self._dropped), last.epoch + 1

    def _pass_at(self, position: int) -> tuple[Pass, int]:
        """Gives the pass that holds a position, and the place in it."""
        (rest, first_epoch), place = self._resumed, position - self._first
        if rest and place < rest.size:
            return rest, place
        epochs, place = divmod(place - (rest.size if rest else 0), self.per_epoch)
        return _whole_epoch(self._epochs, first_epoch + epochs, self._dropped), place

    def _checked(self, tokens: Tokens, shard: Shard) -> NDArray[np.int64]:
        for token in (int(tokens.max()), int(tokens.min())):
            if not 0 <= token < self._vocab:
                raise outside_vocabulary(shard, token, self._vocab)
        return tokens.astype(np.int64, copy=False)


@functools.lru_cache(OPEN_SHARDS)
def _whole_epoch(epochs: Epochs, epoch: int, dropped: frozenset[int]) -> Pass:
    whole = Epoch(epochs, epoch, dropped)
    return WithoutShards(whole, 0, dropped) if dropped else whole


@functools.lru_cache(OPEN_SHARDS)
def _open(current: Pass, shard: int) -> OpenShard:
    return current.open_shard(shard)
