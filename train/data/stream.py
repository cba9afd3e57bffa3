"""The run's samples through each change of blend. A source goes on from where it had got to."""

from bisect import bisect_right
from collections.abc import Callable, Iterator

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from ...run.data.catalogue import Catalogue, in_parallel
from ...run.data.locating import verified
from ...run.data.record import DataRecord
from ...run.data.shard import Shard
from ...run.directory import RunDirectory
from ...run.schedule import TrainingSchedule
from ...run.schedule.schedule import Span
from .corpus import Corpus, Taken, build_indexes


class Stream:
    """Gives any sample of the run by its index, in whichever blend that lies."""

    def __init__(
        self,
        schedule: TrainingSchedule,
        announce: Callable[[str], None] | None = None,
        record: DataRecord | None = None,
    ) -> None:
        """Reads the files in the run's record, unless it is given another.

        With `announce`, it first checks every file, and builds the indexes that are missing.
        """
        record = record or DataRecord.read(RunDirectory.of(schedule.base)) or DataRecord()
        if announce:
            in_parallel(verified, [shard for shard in record.shards if not shard.dropped])
        self.record = record
        self._schedule = schedule
        self._starts: list[int] = []
        self._corpora: list[Corpus] = []
        taken: Taken = {}
        for span, start, stop in _blends(schedule):
            settings, catalogue = span.settings, _catalogue(record, span)
            if announce:
                build_indexes(settings, catalogue, announce, stop - start, taken)
            self._starts.append(start)
            self._corpora.append(corpus := Corpus(settings, catalogue, taken))
            taken = corpus.taken_after(stop - start)

    def sample(self, index: int) -> NDArray[np.int64]:
        corpus, inside = self._find(index)
        return corpus.sample(inside)

    def origin(self, index: int) -> tuple[str, int, Shard]:
        """Gives the sample's source, how many that source gave before it, and its shard."""
        corpus, inside = self._find(index)
        return corpus.origin(inside)

    def corpus_at(self, step: int) -> Corpus:
        return self._find(self._schedule.position(step) - 1)[0]

    def epochs(self) -> dict[str, float]:
        """Gives how often each source has been read by the run's end."""
        epochs: dict[str, float] = {}
        for corpus, (_, start, stop) in zip(self._corpora, _blends(self._schedule), strict=True):
            epochs |= corpus.epochs(stop - start)
        return epochs

    @property
    def end_of_text(self) -> int:
        return self._corpora[0].end_of_text

    def _find(self, index: int) -> tuple[Corpus, int]:
        number = bisect_right(self._starts, index) - 1
        return self._corpora[number], index - self._starts[number]


def _catalogue(record: DataRecord, span: Span) -> Catalogue:
    sources = record.catalogue(span.settings).sources
    return Catalogue([replace(source, dropped=span.dropped) for source in sources])


def _blends(schedule: TrainingSchedule) -> Iterator[tuple[Span, int, int]]:
    """Gives each blend's first span, and where it starts and stops in the stream."""
    spans = schedule.blends
    starts = [schedule.position(span.first_step - 1) for span in spans]
    stops = [*starts[1:], schedule.position(schedule.last_step)]
    return zip(spans, starts, stops, strict=True)
