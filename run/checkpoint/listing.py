"""A run's checkpoints, each verified."""

from dataclasses import dataclass

from .shelf import Shelf
from .snapshot import Damaged


@dataclass
class Listed:
    step: int
    path: str
    pinned: bool
    held: bool
    valid: bool = False
    bytes: int = 0
    problem: str | None = None


def list_checkpoints(shelf: Shelf) -> list[Listed]:
    listing = []
    for step in shelf.steps():
        listed = Listed(step, str(shelf.path(step)), shelf.is_pinned(step), shelf.is_held(step))
        try:
            checkpoint = shelf.open(step)
            checkpoint.verify()
            listed.valid = True
            listed.bytes = sum(shard.bytes for shard in checkpoint.manifest.shards)
        except (Damaged, OSError) as error:
            listed.problem = str(error)
        if listed.valid or shelf.path(step).exists():  # a live run may have just pruned it
            listing.append(listed)
    return listing
