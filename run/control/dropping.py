"""Checks a request to stop reading some shards."""

import os
from collections.abc import Sequence
from pathlib import Path

from ..data.record import DataRecord
from ..errors import UserError
from ..schedule import TrainingSchedule
from ..settings.explain import show


def shards_at(prefixes: Sequence[str], record: DataRecord) -> dict[str, str]:
    """Gives each prefix by its shard's identity, which holds when the data is moved.

    It goes by the run's record, since the files may be damaged or gone.
    """
    known = {os.path.normpath(shard.prefix): shard for shard in record.shards}
    found = {}
    for prefix in prefixes:
        if (shard := known.get(os.path.normpath(prefix))) is None:
            alike = [each for each in known if Path(each).name == Path(prefix).name]
            hint = (
                f"Did you mean {alike[0]}?" if alike else "`outlast batch` names a step's shards."
            )
            raise UserError(f"--drop-shard {show(prefix)}: the run has no such shard. {hint}")
        found[shard.identity] = shard.prefix
    return found


def check_something_is_left(schedule: TrainingSchedule, record: DataRecord) -> None:
    """Refuses a schedule in which a source that is trained on has lost all its sequences."""
    for span in (span for span in schedule.blends if span.dropped):
        catalogue = record.including(span.settings).catalogue(span.settings)
        for source, share in zip(catalogue.sources, catalogue.shares, strict=True):
            kept = (shard for shard in source.shards if shard.identity not in span.dropped)
            if share and not any(shard.sequences(span.settings.train.seq_len) for shard in kept):
                raise UserError(
                    f"from step {span.first_step}, {source.name} would have no shard left to train "
                    "on. Give a data.paths without it for that step, in this command or before it."
                )
