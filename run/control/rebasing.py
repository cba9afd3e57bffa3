"""Gives a fork the sequence length, RoPE and batch that it trains with as its own settings.

Ranks, `plan` and `submit` read those, and check them against the fork's layout. The source's steps
keep theirs through an edit at step 1, so tokens and the place in the data still add up.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from ..journal.events import Changed, Skipped
from ..schedule import TrainingSchedule
from ..schedule.values import CONTEXT, dotted
from ..settings import Settings

BATCH = ("train.global_batch", "train.batch_ramp")
REBASED = (*CONTEXT, *BATCH)


def rebased_values(
    source: TrainingSchedule, step: int, values: Mapping[str, Any], *, is_stage: bool
) -> dict[str, Any]:
    """Gives those of a fork's `values` that go both into its settings and into its change.

    With a new context, the batch is among them, and a ramp in sequences of the old length ends.
    A stage keeps the batch that it begins with, since its steps are counted from that.
    """
    own = {key: value for key, value in values.items() if key.startswith(REBASED)}
    if not (own or is_stage):
        return {}
    following = dotted(source.given_at(step + 1))
    batch = {key: following[key] for key in BATCH}
    if is_recut(source, step, values):
        batch["train.batch_ramp"] = []
    return batch | own


def is_recut(source: TrainingSchedule, step: int, values: Mapping[str, Any]) -> bool:
    """Whether the fork's sequences have another length than the source's next ones would."""
    length = source.at(step + 1).train.seq_len
    return bool(values.get("train.seq_len", length) != length)


def with_past(
    edits: Sequence[Changed | Skipped], source: Settings, fork: Settings
) -> list[Changed | Skipped]:
    """Gives edits that mean for the `fork`'s settings what `edits` meant for the `source`'s."""
    old, new = dotted(source), dotted(fork)
    first = Changed(1, {key: old[key] for key in REBASED if old[key] != new[key]})
    return [first, *edits] if first.values else list(edits)
