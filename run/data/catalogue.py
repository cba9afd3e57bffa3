"""Which shards `data.paths` stands for. A run finds them once, and keeps them in its record."""

import re
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path
from typing import Literal

import msgspec
import xxhash

from ..settings import Settings
from ..settings.data import SAMPLE, Source
from .order import Blend
from .prefixes import find_prefixes
from .sample import sample_shard
from .shard import Shard, read_shard

# On a network file system, reading a shard's header is nearly all waiting.
_READERS = 16

Paths = tuple[str, ...]
"""What one source in `data.paths` names."""


def digest(*parts: object) -> str:
    return xxhash.xxh3_64_hexdigest(msgspec.json.encode(parts))


class SourceShards(msgspec.Struct, frozen=True):
    """One source of a blend, with the shards that its paths stand for."""

    name: str
    weight: float | None
    shards: list[Shard]
    """They are in an order that their contents decide, so that files may be moved and renamed."""
    dropped: frozenset[str] = frozenset()
    """The identities of those that this blend leaves out."""

    @property
    def identity(self) -> str:
        """A hash of what it trains on, which no path affects."""
        return digest(*((shard.identity, shard.training_documents) for shard in self.shards))

    @property
    def training_tokens(self) -> int:
        return sum(shard.training_tokens for shard in self.shards)

    def sequences(self, seq_len: int) -> int:
        return sum(shard.sequences(seq_len) for shard in self.shards)

    def held_out_sequences(self, seq_len: int) -> int:
        held_out = sum(shard.tokens for shard in self.shards) - self.training_tokens
        return max(held_out - 1, 0) // seq_len


class Catalogue(msgspec.Struct, frozen=True):
    """One blend: its sources, their shards and their shares."""

    sources: list[SourceShards]
    version: Literal[1] = 1

    @classmethod
    def of(cls, settings: Settings, shards: Mapping[Paths, list[Shard]]) -> "Catalogue":
        named = zip(settings.data.paths, _names(settings.data.paths), strict=True)
        return cls([SourceShards(name, each.weight, shards[each.path]) for each, name in named])

    @property
    def shards(self) -> list[Shard]:
        return [shard for source in self.sources for shard in source.shards]

    @property
    def shares(self) -> list[Fraction]:
        """Each source's share of the samples, exactly: 0.7 and 0.3 are the same as 7 and 3."""
        weights = [
            Fraction(source.training_tokens if source.weight is None else str(source.weight))
            for source in self.sources
        ]
        total = sum(weights) or 1
        return [weight / total for weight in weights]

    @property
    def blend(self) -> Blend:
        return Blend(self.shares)

    @property
    def fingerprint(self) -> str:
        """A hash of the sources' contents and shares, which decide the sample order."""
        identities = [source.identity for source in self.sources]
        return digest(self.version, identities, [str(share) for share in self.shares])


def scan_source(paths: Paths, settings: Settings) -> list[Shard]:
    """Gives all the shards that these paths match now."""
    prefixes = dict.fromkeys(prefix for path in paths for prefix in find_prefixes(path))
    return in_order(in_parallel(lambda prefix: shard_at(prefix, settings), prefixes))


def shard_at(prefix: str, settings: Settings) -> Shard:
    if prefix == SAMPLE:
        return sample_shard(settings, keep=False)
    return read_shard(prefix, settings.data.validation_fraction)


def in_order(shards: Iterable[Shard]) -> list[Shard]:
    return sorted(shards, key=lambda shard: shard.identity)


def in_parallel[T, R](read: Callable[[T], R], items: Iterable[T]) -> list[R]:
    with ThreadPoolExecutor(_READERS) as pool:
        return list(pool.map(read, items))


def _names(sources: tuple[Source, ...]) -> list[str]:
    """Names each source by its path's last part before any wildcard, unless it has a name.

    Where two are alike, it adds the folder, or else the source's number.
    """

    def tail(source: Source, parts: int) -> str:
        fixed = re.split(r"[*?\[]", source.path[0])[0].rstrip("/-_.")
        return source.name or "/".join(Path(fixed).parts[-parts:]) or "data"

    short = [tail(source, 1) for source in sources]
    names = [tail(s, 1 if short.count(n) == 1 else 2) for s, n in zip(sources, short, strict=True)]
    return [
        name if source.name or names.count(name) == 1 else f"{name}-{number}"
        for number, (source, name) in enumerate(zip(sources, names, strict=True), 1)
    ]
