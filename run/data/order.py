"""The sample order, as pure functions of the global sample index.

Nothing here depends on how long the run is, so a longer run begins with the shorter one's samples.
"""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
import xxhash
from numpy.typing import NDArray

_ROUNDS = 6


class Blend:
    """Interleaves sources in proportion to their weights.

    The sources are halved again and again. At each split, the first half has had its share of the
    samples so far, rounded to the nearest, so no table of the order is needed.
    """

    def __init__(self, weights: Sequence[Fraction]) -> None:
        scale = math.lcm(*(weight.denominator for weight in weights))
        self._sums = [0]
        for weight in weights:
            self._sums.append(self._sums[-1] + int(weight * scale))

    def locate(self, index: int) -> tuple[int, int]:
        """Gives the source of this sample, and how many samples that source gave before it."""
        low, high = 0, len(self._sums) - 1
        while high - low > 1:
            middle = (low + high) // 2
            before = self._first_half(low, high, index)
            if self._first_half(low, high, index + 1) > before:
                high, index = middle, before
            else:
                low, index = middle, index - before
        return low, index

    def positions(self, samples: int) -> list[int]:
        """Gives how many of the first `samples` samples come from each source."""
        return self._share(0, len(self._sums) - 1, samples)

    def _share(self, low: int, high: int, samples: int) -> list[int]:
        if high - low == 1 or samples == 0:
            return [samples] * (high - low)
        middle, first = (low + high) // 2, self._first_half(low, high, samples)
        return self._share(low, middle, first) + self._share(middle, high, samples - first)

    def _first_half(self, low: int, high: int, samples: int) -> int:
        part = self._sums[(low + high) // 2] - self._sums[low]
        whole = self._sums[high] - self._sums[low]
        return (2 * samples * part + whole) // (2 * whole)


def permute(index: int, size: int, seed: int) -> int:
    """Gives where a shuffle of range(size) sends `index`, without storing the shuffle.

    A Feistel network permutes the next power of four, and is repeated until it lands in range.
    """
    half = _half_bits(size)
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for round_number in range(_ROUNDS):
            left, right = right, left ^ (_noise(round_number, right, seed) & mask)
        index = left << half | right
        if index < size:
            return index


def unpermute(values: range, size: int, seed: int) -> NDArray[np.int64]:
    """Gives the indexes that `permute` sends to these values, millions of them in a second."""
    half = _half_bits(size)
    indexes = np.arange(values.start, values.stop)
    pending = np.arange(len(values))
    while len(pending):
        left, right = np.divmod(indexes[pending], 1 << half)
        for noise in _noise_tables(half, seed)[::-1]:
            left, right = right ^ noise[left], left
        indexes[pending] = left << half | right
        pending = pending[indexes[pending] >= size]
    return indexes


def _half_bits(size: int) -> int:
    return ((size - 1).bit_length() + 1) // 2


def _noise(round_number: int, value: int, seed: int) -> int:
    return xxhash.xxh3_64_intdigest(b"%d %d" % (round_number, value), seed)


@functools.lru_cache(16)
def _noise_tables(half: int, seed: int) -> NDArray[np.int64]:
    values = range(1 << half)
    return np.array([[_noise(n, v, seed) % len(values) for v in values] for n in range(_ROUNDS)])


def seed_from(*parts: int | str) -> int:
    """Hashes the parts into a seed that NumPy's RandomState, and so Megatron, accepts."""
    return xxhash.xxh32_intdigest(" ".join(map(str, parts)).encode())
