"""A held-out set as sequences, in their stored order."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

import numpy as np
import xxhash
from numpy.typing import NDArray

from ...run.data.catalogue import Catalogue, SourceShards
from ...run.data.checks import end_of_text, outside_vocabulary
from ...run.data.locating import verified
from ...run.schedule.validation import HeldOutSet
from ...run.settings import Settings
from .shuffled import read_tokens

PADDING = -1
"""What fills the last sequence, beyond the set's end."""


class HeldOutReader:
    """Cuts a set into sequences that each begin with the last token of the one before.

    So every token but the first is a label exactly once.
    """

    def __init__(self, held_out: HeldOutSet, settings: Settings, most: int | None = None) -> None:
        """With `most`, it gives only so many full sequences, spaced evenly over the set.

        When a shard is dropped, the others of those stay the same, so that losses still compare.
        """
        self._set = held_out
        self._seq_len, self._vocab = settings.train.seq_len, settings.model.vocab
        self._is_masked = settings.train.mask_documents
        if held_out.tokens < self._seq_len:
            most = None
        self._shards = [shard for shard in held_out.shards if most or not shard.dropped]
        lengths = (shard.tokens - held_out.start_in(shard) for shard in self._shards)
        self._starts = [0, *accumulate(lengths)]
        self._firsts: Sequence[int] = range(0, held_out.tokens, self._seq_len)
        if most:
            full = (self._starts[-1] - 1) // self._seq_len
            count = min(full, most)
            spaced = (index * full // count * self._seq_len for index in range(count))
            self._firsts = [first for first in spaced if not self._touches_dropped(first)]
        self.sequences = len(self._firsts)
        self.tokens = self.sequences * self._seq_len if most else held_out.tokens

    @cached_property
    def end_of_text(self) -> int:
        """The token that ends every document. Raises UserError if the shards differ in it."""
        return end_of_text(Catalogue([SourceShards(self._set.name, None, self._shards)]))

    @property
    def conditions(self) -> str:
        """Says which sequences are read, and how. Losses compare only where this is the same."""
        shards = [(shard.identity, self._set.start_in(shard)) for shard in self._shards]
        text = xxhash.xxh32_hexdigest(repr((shards, self._firsts)).encode())
        cut = f"{self.sequences:,} x {self._seq_len:,}"
        return f"{cut}{' masked' if self._is_masked else ''} of text {text}"

    def sample(self, index: int) -> NDArray[np.int64]:
        """Gives `seq_len` + 1 tokens: the inputs, and shifted by one, the labels."""
        text = np.full(self._seq_len + 1, PADDING, np.int64)
        first = position = self._firsts[index]
        stop = min(first + len(text), self._starts[-1])
        while position < stop:
            number = bisect_right(self._starts, position) - 1
            # Kept with its files' present times, so that a touched file is reread only once.
            shard = self._shards[number] = verified(self._shards[number])
            count = min(stop, self._starts[number + 1]) - position
            start = self._set.start_in(shard) + position - self._starts[number]
            tokens = read_tokens(shard, start, count)
            for token in (int(tokens.max()), int(tokens.min())):
                if not 0 <= token < self._vocab:
                    raise outside_vocabulary(shard, token, self._vocab)
            text[position - first :][:count] = tokens
            position += count
        return text

    def _touches_dropped(self, first: int) -> bool:
        low, high = (bisect_right(self._starts, at) for at in (first, first + self._seq_len))
        return any(shard.dropped for shard in self._shards[low - 1 : high])
