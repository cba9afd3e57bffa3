"""The record of a run's data: the shards that each source stood for when the run took it up.

Whoever holds the journal writes it, and ranks read only the files that it lists. It is a file of
its own because thousands of shards are too many for a line of the journal, or for a message.
"""

import contextlib
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from ..directory import RunDirectory
from ..errors import UserError
from ..settings import Settings
from ..system.files import is_there, names_in, write_atomically
from ..system.small_files import MALFORMED, read_stored
from .catalogue import Catalogue, Paths, in_parallel, scan_source
from .checksums import DataChanged, take_checksum, windows_within
from .sample import sample_again
from .shard import Shard, read_shard

RECORD = "data.json"
# Tokens are read whole up to this much in all, which takes about a second.
CHECKSUM_BYTES = 2**30
# This does not depend on the other files, since cached sample indexes are named by the checksum.
_INDEX_WINDOWS = 64


class RecordedSource(msgspec.Struct, frozen=True):
    """A source's paths, and the shards that they stood for."""

    paths: Paths
    shards: list[Shard]


class DataRecord(msgspec.Struct, frozen=True):
    """The content of a run's `data.json`. Methods that alter it give a new record."""

    sources: list[RecordedSource] = []
    """The sources of all the run's blends."""
    first_blend: list[Paths] = []
    """Where the sources in the run's own `data.paths` lay, for when those are moved."""
    validation_fraction: float = 0.0
    folder: str = ""
    """Where the run lay, for when it is moved with shards inside it."""
    version: Literal[1] = 1

    @classmethod
    def read(cls, run: RunDirectory) -> "DataRecord | None":
        """Reads the run's record, or gives None if it has none."""
        way_out = "If it is deleted, the next start makes it again from the journal's fingerprints."
        return read_stored(run.root / RECORD, cls, way_out)

    @classmethod
    def of(cls, settings: Settings, shards: dict[Paths, list[Shard]]) -> "DataRecord":
        """Makes a record of these shards. `settings` are the run's own, before any change."""
        return cls(
            [RecordedSource(paths, found) for paths, found in shards.items()],
            [source.path for source in settings.data.paths],
            settings.data.validation_fraction,
            settings.run.dir,
        )

    @property
    def by_paths(self) -> dict[Paths, list[Shard]]:
        return {source.paths: source.shards for source in self.sources}

    @property
    def shards(self) -> list[Shard]:
        return [shard for source in self.sources for shard in source.shards]

    def is_current(self, settings: Settings) -> bool:
        """Whether the run and its data still lie where they did when this was recorded."""
        paths = [source.path for source in settings.data.paths]
        return self.first_blend == paths and self.folder == settings.run.dir

    def catalogue(self, settings: Settings) -> Catalogue:
        """Gives the blend in these settings, without a look at its files."""
        known = self.by_paths
        for source in settings.data.paths:
            if source.path not in known:
                raise UserError(
                    f"{Path(settings.run.dir) / RECORD} does not list {source.path[0]}. "
                    "Start the run again, which brings it up to date."
                )
        return Catalogue.of(settings, known)

    def including(self, settings: Settings) -> "DataRecord":
        """Adds the files that are there now, for each source of this blend that it lacks."""
        known = self.by_paths
        wanted = dict.fromkeys(source.path for source in settings.data.paths)
        new = [RecordedSource(p, scan_source(p, settings)) for p in wanted if p not in known]
        return replace(self, sources=[*self.sources, *new])

    def only(self, blends: Iterable[Settings]) -> "DataRecord":
        """Drops the sources that none of these blends has."""
        wanted = {source.path for blend in blends for source in blend.data.paths}
        return replace(self, sources=[each for each in self.sources if each.paths in wanted])

    def with_dropped(self, identities: Container[str]) -> "DataRecord":
        """Marks these shards, and no others, as dropped."""
        sources = [
            replace(
                each, shards=[replace(s, dropped=s.identity in identities) for s in each.shards]
            )
            for each in self.sources
        ]
        return replace(self, sources=sources)

    def with_checksums(self, sample: Settings | None = None) -> "DataRecord":
        """Takes the checksums that are missing.

        The packaged text gets one only with `sample`, the run in whose cache it is then written.
        """
        lacking = {
            shard.prefix: shard
            for shard in self.shards
            if shard.checksums is None and (sample or not shard.packaged)
        }
        if sample and (packaged := next((s for s in lacking.values() if s.packaged), None)):
            _write_sample(packaged, sample)
        windows = windows_within(CHECKSUM_BYTES, [shard.size for shard in lacking.values()])
        taken = in_parallel(lambda shard: _with_checksums(shard, windows), lacking.values())
        done = dict(zip(lacking, taken, strict=True))
        sources = [
            replace(
                source, shards=[s if s.checksums else done.get(s.prefix, s) for s in source.shards]
            )
            for source in self.sources
        ]
        return replace(self, sources=sources)

    def write(self, run: RunDirectory) -> None:
        path, content = run.root / RECORD, msgspec.json.encode(self)
        if not is_there(path) or path.read_bytes() != content:
            write_atomically(path, content)


def earlier_catalogues(run: RunDirectory) -> Iterator[Catalogue]:
    """Gives the lists of shards that a run from before `data.json` has left in its cache."""
    for name in names_in(run.cache):
        if name.startswith("catalogue-"):
            with contextlib.suppress(*MALFORMED):
                yield msgspec.json.decode((run.cache / name).read_bytes(), type=Catalogue)


def _with_checksums(shard: Shard, windows: int) -> Shard:
    tokens, index = shard.files
    try:
        checksums = take_checksum(tokens, windows), take_checksum(index, _INDEX_WINDOWS)
    except OSError as error:
        raise UserError(f"cannot read {error.filename or tokens}: {error.strerror}") from None
    if checksums[0].size != shard.size:
        raise DataChanged(tokens)
    return replace(shard, checksums=checksums)


def _write_sample(shard: Shard, settings: Settings) -> None:
    """Writes the packaged text's shard, unless it is there, where a live run may be reading it."""
    with contextlib.suppress(UserError):
        if read_shard(shard.prefix).identity == shard.identity:
            return
    try:
        sample_again(shard, settings, keep=True)
    except OSError as error:
        raise UserError(f"cannot write {shard.prefix}.bin: {error.strerror}") from None
