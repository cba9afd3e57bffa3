"""Something that a person should hear of. The watcher and the W&B publisher both send these."""

from typing import Literal

import msgspec

Trouble = Literal["stalled", "slow", "failed", "gone", "unreadable"]
"""What is wrong with a run. A run is gone if it is neither running nor queued, unasked."""
AlertKind = Literal[Trouble, "recovered", "stopped", "finished", "test", "incident", "excluded"]


class Alert(msgspec.Struct, frozen=True, omit_defaults=True):
    """One message about a run. The watcher stores those it has yet to deliver, by these names."""

    kind: AlertKind
    text: str
    step: int | None
    time: float
    """When it happened or was seen, in Unix time."""
    title: str = ""
    """A heading, for a destination that shows one above the text."""
