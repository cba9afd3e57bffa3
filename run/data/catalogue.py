"""Which shards `data.paths` stands for. It is found once and kept, so ranks need not look."""

import re
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path
from typing import Literal

import msgspec
import xxhash

from ..directory import RunDirectory
from ..files import look_again, write_atomically
from ..settings import Settings
from ..settings.data import SAMPLE, Source
from .order import Blend
from .prefixes import find_prefixes
from .sample import sample_shard
from .shard import Shard, read_shard

# On a network file system, reading a shard's header is nearly all waiting.
_READERS = 16


def digest(*parts: object) -> str:
    return xxhash.xxh3_64_hexdigest(msgspec.json.encode(parts))


class SourceShards(msgspec.Struct, frozen=True):
    name: str
    weight: float | None
    shards: list[Shard]
    """In an order that their contents decide, so that files may be moved and renamed."""

    @property
    def identity(self) -> str:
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
    sources: list[SourceShards]
    version: Literal[1] = 1

    @property
    def shards(self) -> list[Shard]:
        return [shard for source in self.sources for shard in source.shards]

    @property
    def shares(self) -> list[Fraction]:
        """Exact, from the weights as they were written: 0.7 and 0.3 are the same as 7 and 3."""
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
        identities = [source.identity for source in self.sources]
        return digest(self.version, identities, [str(share) for share in self.shares])

    def keep(self, settings: Settings) -> None:
        path = catalogue_path(settings)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, msgspec.json.encode(self))


def catalogue_path(settings: Settings) -> Path:
    """The run's directory is part of the name, as the sample text's shard lies inside it."""
    decided_by = settings.data.model_dump(include={"paths", "tokenizer", "validation_fraction"})
    name = f"catalogue-{digest(decided_by, settings.run.dir)}.json"
    return RunDirectory.of(settings).cache / name


def kept_catalogue(settings: Settings) -> Catalogue | None:
    # The supervisor's node has looked in vain, just before rank 0 wrote it on another.
    run = RunDirectory.of(settings)
    look_again(run.root)
    look_again(run.cache)
    try:
        return msgspec.json.decode(catalogue_path(settings).read_bytes(), type=Catalogue)
    except (FileNotFoundError, msgspec.DecodeError):
        return None


def scan(settings: Settings, *, keep_sample: bool = False) -> Catalogue:
    def read(prefix: str) -> Shard:
        if prefix == SAMPLE:
            return sample_shard(settings, keep=keep_sample)
        return read_shard(prefix, settings.data.validation_fraction)

    sources = []
    with ThreadPoolExecutor(_READERS) as pool:
        for source, name in zip(settings.data.paths, _names(settings.data.paths), strict=True):
            prefixes = dict.fromkeys(
                prefix for path in source.path for prefix in find_prefixes(path)
            )
            shards = sorted(pool.map(read, prefixes), key=lambda shard: shard.identity)
            sources.append(SourceShards(name, source.weight, shards))
    return Catalogue(sources)


def _names(sources: tuple[Source, ...]) -> list[str]:
    """Each path's last part before any wildcard, with its folder or number where two are alike."""

    def tail(source: Source, parts: int) -> str:
        fixed = re.split(r"[*?\[]", source.path[0])[0].rstrip("/-_.")
        return source.name or "/".join(Path(fixed).parts[-parts:]) or "data"

    short = [tail(source, 1) for source in sources]
    names = [tail(s, 1 if short.count(n) == 1 else 2) for s, n in zip(sources, short, strict=True)]
    return [
        name if source.name or names.count(name) == 1 else f"{name}-{number}"
        for number, (source, name) in enumerate(zip(sources, names, strict=True), 1)
    ]
