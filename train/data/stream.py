"""The run's samples through each change of blend. A source goes on from where it had got to."""

from bisect import bisect_right
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from ...run.course import Course
from ...run.data.catalogue import in_parallel
from ...run.data.locating import verified
from ...run.data.record import DataRecord
from ...run.data.shard import Shard
from ...run.directory import RunDirectory
from ...run.settings import Settings
from .corpus import Corpus, Taken, build_indexes


class Stream:
    def __init__(
        self,
        course: Course,
        announce: Callable[[str], None] | None = None,
        record: DataRecord | None = None,
    ) -> None:
        """Reads the files in the run's record, unless it is given another.

        With `announce`, it first checks every file, and builds the indexes that are missing.
        """
        record = record or DataRecord.read(RunDirectory.of(course.base)) or DataRecord()
        if announce:
            in_parallel(verified, record.shards)
        self._course = course
        self._starts: list[int] = []
        self._corpora: list[Corpus] = []
        taken: Taken = {}
        for settings, start, stop in _blends(course):
            catalogue = record.catalogue(settings)
            if announce:
                build_indexes(settings, catalogue, announce, stop - start, taken)
            self._starts.append(start)
            self._corpora.append(corpus := Corpus(settings, catalogue, taken))
            taken = corpus.taken_after(stop - start)

    def sample(self, index: int) -> NDArray[np.int64]:
        corpus, inside = self._find(index)
        return corpus.sample(inside)

    def origin(self, index: int) -> tuple[str, int, Shard]:
        """The sample's source, how many that source gave before it, and its shard."""
        corpus, inside = self._find(index)
        return corpus.origin(inside)

    def corpus_at(self, step: int) -> Corpus:
        return self._find(self._course.position(step) - 1)[0]

    def epochs(self) -> dict[str, float]:
        """How often each source has been read by the run's end."""
        epochs: dict[str, float] = {}
        for corpus, (_, start, stop) in zip(self._corpora, _blends(self._course), strict=True):
            epochs |= corpus.epochs(stop - start)
        return epochs

    @property
    def end_of_text(self) -> int:
        return self._corpora[0].end_of_text

    def _find(self, index: int) -> tuple[Corpus, int]:
        number = bisect_right(self._starts, index) - 1
        return self._corpora[number], index - self._starts[number]


def _blends(course: Course) -> Iterator[tuple[Settings, int, int]]:
    """Each with where it starts and stops in the stream."""
    legs = course.blends
    starts = [course.position(leg.first_step - 1) for leg in legs]
    stops = [*starts[1:], course.position(course.last_step)]
    return zip((leg.settings for leg in legs), starts, stops, strict=True)
