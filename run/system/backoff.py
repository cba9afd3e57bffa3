"""How long to wait before trying something again."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Backoff:
    """Pauses that begin at `first` seconds and double up to `longest`. Iterating gives them all."""

    first: float
    longest: float

    def pause(self, retries: int) -> float:
        """Gives the pause that follows `retries` earlier ones."""
        return min(self.first * 2.0 ** min(retries, 64), self.longest)

    def __iter__(self) -> Iterator[float]:
        return map(self.pause, itertools.count())
