"""One blend's samples by their index, which no layout, batch size or run length affects."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...run.data.catalogue import Catalogue, SourceShards
from ...run.data.checks import end_of_text
from ...run.data.shard import Shard
from ...run.errors import UserError
from ...run.settings import Settings
from .source import SourceReader, Stretch


class Progress(NamedTuple):
    """How far earlier blends have read a source, and in what ways."""

    samples: int = 0
    stretches: tuple[Stretch, ...] = ()

    def continued(self, source: SourceShards, settings: Settings) -> "Progress":
        """Adds a stretch, if these settings read the source in another way than the last did."""
        stretch = Stretch.of(source, settings, self.samples)
        used = [each for each in self.stretches if each.first < self.samples]
        if not used or used[-1]._replace(first=stretch.first) != stretch:
            used.append(stretch)
        return Progress(self.samples, tuple(used))


Taken = Mapping[str, Progress]
"""Each source's progress, by its identity."""


class Corpus:
    """Reads one blend of sources. It opens a shard only when a sample lies in it."""

    def __init__(
        self, settings: Settings, catalogue: Catalogue, taken: Taken | None = None
    ) -> None:
        self._catalogue = catalogue
        self._blend = catalogue.blend
        self._taken = dict(taken or {})
        self._starts = [
            self._taken.get(source.identity, Progress()).continued(source, settings)
            for source in catalogue.sources
        ]
        self._readers = [
            SourceReader(source, settings, start.stretches)
            for source, start in zip(catalogue.sources, self._starts, strict=True)
        ]
        self._by_name = {reader.name: reader for reader in self._readers}

    def sample(self, index: int) -> NDArray[np.int64]:
        """Gives `seq_len` + 1 tokens: the inputs, and shifted by one, the labels."""
        source, position = self._blend.locate(int(index))
        return self._readers[source].sample(self._starts[source].samples + position)

    def origin(self, index: int) -> tuple[str, int, Shard]:
        """Gives the sample's source, how many that source gave before it, and its shard."""
        source, position = self._blend.locate(index)
        reader = self._readers[source]
        position += self._starts[source].samples
        return reader.name, position, reader.shard_of(position)

    def taken_after(self, samples: int) -> Taken:
        """Gives each source's position after this many samples, where the next blend goes on."""
        taken = dict(self._taken)
        reached = zip(self._catalogue.sources, self._starts, self._reached(samples), strict=True)
        for source, start, position in reached:
            if position > taken.get(source.identity, Progress()).samples:
                taken[source.identity] = start._replace(samples=position)
        return taken

    def positions(self, index: int) -> dict[str, int]:
        """Gives how many samples each source has given before this one."""
        return dict(zip(self._by_name, self._reached(index), strict=True))

    def epochs(self, samples: int) -> dict[str, float]:
        """Gives how often each source is read in this many samples."""
        taken = self.positions(samples)
        read = ((name, reader) for name, reader in self._by_name.items() if reader.per_epoch)
        return {name: reader.epochs(taken[name]) for name, reader in read}

    def build_indexes(self, samples: int, announce: Callable[[str], None]) -> None:
        """Builds the indexes that the cache lacks for this many samples."""
        for reader, stop in zip(self._readers, self._reached(samples), strict=True):
            for name, store in reader.missing_indexes(stop):
                announce(f"Indexing {name} of {reader.name}")
                store()

    def _reached(self, samples: int) -> list[int]:
        given = zip(self._starts, self._blend.positions(samples), strict=True)
        return [start.samples + count for start, count in given]

    @property
    def end_of_text(self) -> int:
        """The token that ends every document. Raises UserError if the sources differ in it."""
        return end_of_text(self._catalogue)


def build_indexes(
    settings: Settings,
    catalogue: Catalogue,
    announce: Callable[[str], None] = lambda _: None,
    samples: int | None = None,
    taken: Taken | None = None,
) -> None:
    """Builds the indexes that the cache lacks for this many samples, or for `train.steps`."""
    if samples is None:
        samples = settings.train.steps * settings.train.global_batch
    try:
        Corpus(settings, catalogue, taken).build_indexes(samples, announce)
    except OSError as error:
        where = error.filename or settings.data.cache or Path(settings.run.dir)
        raise UserError(f"cannot write the data's indexes: {where}: {error.strerror}") from None
