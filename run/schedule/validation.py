"""Which text a run validates on at a step, given the blends that it has had until then."""

from dataclasses import dataclass

from ..data.catalogue import SourceShards
from ..data.record import DataRecord
from ..data.shard import Shard
from .schedule import TrainingSchedule


@dataclass(frozen=True)
class HeldOutSet:
    """Text that a model has not been trained on. Its shards are read as one run of tokens."""

    name: str
    shards: list[Shard]
    is_whole: bool
    """Whether it is all of those shards. If not, it is the documents held out from their ends."""

    def start_in(self, shard: Shard) -> int:
        return 0 if self.is_whole else shard.training_tokens

    @property
    def tokens(self) -> int:
        """How many are predicted, which is all but the first. Dropped shards are left out."""
        kept = (shard for shard in self.shards if not shard.dropped)
        return max(sum(shard.tokens - self.start_in(shard) for shard in kept) - 1, 0)


def validation_sets(schedule: TrainingSchedule, record: DataRecord, step: int) -> list[HeldOutSet]:
    """Gives a set for each source of the step's blend, then the validation-only ones before it.

    A source is only for validation if its weight is 0 and no blend so far has trained on any of
    its shards. It is read whole, and stays until another source takes its name or its files.
    """
    spans = [span for span in schedule.blends if span.first_step <= max(step, 1)]
    blends = [record.catalogue(span.settings).sources for span in spans]
    weighted = (source for blend in blends for source in blend if source.weight != 0)
    trained = {shard.identity for source in weighted for shard in source.shards}

    def set_of(source: SourceShards) -> HeldOutSet:
        is_whole = trained.isdisjoint(shard.identity for shard in source.shards)
        return HeldOutSet(source.name, source.shards, is_whole)

    sets = [set_of(source) for source in blends[-1]]
    # The run's own settings count even if a change has replaced their blend from step 1.
    for blend in [*reversed(blends[:-1]), record.catalogue(schedule.base).sources]:
        for earlier in (set_of(source) for source in blend if source.weight == 0):
            if earlier.is_whole and not any(_replaces(each, earlier) for each in sets):
                sets.append(earlier)
    return [each for each in sets if each.tokens]


def _replaces(later: HeldOutSet, earlier: HeldOutSet) -> bool:
    contents = [{shard.identity for shard in each.shards} for each in (later, earlier)]
    return later.name == earlier.name or contents[0] == contents[1]
