"""One blend's samples by their index, which no layout, batch size or run length affects."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...run.data.catalogue import Catalogue
from ...run.data.checks import end_of_text
from ...run.data.shard import Shard
from ...run.errors import UserError
from ...run.settings import Settings
from .source import SourceReader

Taken = Mapping[str, int]
"""How many samples earlier blends took from each source, by the source's identity."""


class Corpus:
    """Reads one blend of sources. It opens a shard only when a sample lies in it."""

    def __init__(
        self, settings: Settings, catalogue: Catalogue, taken: Taken | None = None
    ) -> None:
        self._catalogue = catalogue
        self._blend = catalogue.blend
        self._taken = dict(taken or {})
        self._starts = _positions(catalogue, 0, self._taken)
        self._readers = [SourceReader(source, settings) for source in catalogue.sources]
        self._by_name = {reader.name: reader for reader in self._readers}
        self.validation_sizes = {
            reader.name: reader.validation_size
            for reader in self._readers
            if reader.validation_size
        }

    def sample(self, index: int) -> NDArray[np.int64]:
        """Gives `seq_len` + 1 tokens: the inputs, and shifted by one, the labels."""
        source, position = self._blend.locate(int(index))
        return self._readers[source].sample(self._starts[source] + position)

    def origin(self, index: int) -> tuple[str, int, Shard]:
        """Gives the sample's source, how many that source gave before it, and its shard."""
        source, position = self._blend.locate(index)
        reader = self._readers[source]
        position += self._starts[source]
        return reader.name, position, reader.shard_of(position)

    def taken_after(self, samples: int) -> Taken:
        """Gives each source's position after this many samples, where the next blend goes on."""
        taken = dict(self._taken)
        reached = _positions(self._catalogue, samples, self._taken)
        for source, position in zip(self._catalogue.sources, reached, strict=True):
            taken[source.identity] = max(taken.get(source.identity, 0), position)
        return taken

    def validation_sample(self, source: str, index: int) -> NDArray[np.int64]:
        return self._by_name[source].validation_sample(index)

    def positions(self, index: int) -> dict[str, int]:
        """Gives how many samples each source has given before this one."""
        reached = _positions(self._catalogue, index, self._taken)
        return dict(zip(self._by_name, reached, strict=True))

    def epochs(self, samples: int) -> dict[str, float]:
        """Gives how often each source is read in this many samples."""
        taken = self.positions(samples)
        return {name: taken[name] / reader.per_epoch for name, reader in self._by_name.items()}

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
    try:
        for reader, epoch in _missing(catalogue, settings, samples, taken):
            announce(f"Indexing epoch {epoch + 1} of {reader.name}")
            reader.store(epoch)
    except OSError as error:
        where = error.filename or settings.data.cache or Path(settings.run.dir)
        raise UserError(f"cannot write the data's indexes: {where}: {error.strerror}") from None


def _positions(catalogue: Catalogue, samples: int, taken: Taken) -> list[int]:
    given = zip(catalogue.sources, catalogue.blend.positions(samples), strict=True)
    return [count + (taken.get(source.identity, 0) if taken else 0) for source, count in given]


def _missing(
    catalogue: Catalogue, settings: Settings, samples: int | None, taken: Taken | None
) -> list[tuple[SourceReader, int]]:
    """Lists the sources' epochs that these samples reach and that have no stored index."""
    if samples is None:
        samples = settings.train.steps * settings.train.global_batch
    needed = _positions(catalogue, samples, taken or {})
    readers = [SourceReader(source, settings) for source in catalogue.sources]
    return [
        (reader, epoch)
        for reader, count in zip(readers, needed, strict=True)
        for epoch in reader.missing_epochs(count)
    ]
