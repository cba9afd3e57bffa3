"""A run's checkpoints, each verified."""

from dataclasses import dataclass

from ..files import is_there
from .shelf import Shelf
from .snapshot import Damaged


@dataclass
class Listed:
    step: int
    path: str
    pinned: bool
    held: bool
    kept: bool
    valid: bool = False
    bytes: int = 0
    problem: str | None = None


def list_checkpoints(shelf: Shelf) -> list[Listed]:
    listing = []
    for step in shelf.steps():
        marks = shelf.is_pinned(step), shelf.is_held(step), shelf.is_kept(step)
        listed = Listed(step, str(shelf.path(step)), *marks)
        try:
            checkpoint = shelf.open(step)
            checkpoint.verify()
            listed.valid = True
            listed.bytes = sum(shard.bytes for shard in checkpoint.manifest.shards)
        except (Damaged, OSError) as error:
            listed.problem = str(error)
        if listed.valid or is_there(shelf.path(step)):  # a live run may have just pruned it
            listing.append(listed)
    return listing
