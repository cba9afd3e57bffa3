"""A run's checkpoints, each verified."""

from dataclasses import dataclass

from ..system.files import is_there
from .folder import CheckpointFolder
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


def list_checkpoints(checkpoints: CheckpointFolder) -> list[Listed]:
    listing = []
    for step in checkpoints.steps():
        marks = checkpoints.is_pinned(step), checkpoints.is_held(step), checkpoints.is_kept(step)
        listed = Listed(step, str(checkpoints.path(step)), *marks)
        try:
            checkpoint = checkpoints.open(step)
            checkpoint.verify()
            listed.valid = True
            listed.bytes = sum(shard.bytes for shard in checkpoint.manifest.shards)
        except (Damaged, OSError) as error:
            listed.problem = str(error)
        if listed.valid or is_there(checkpoints.path(step)):  # a live run may have just pruned it
            listing.append(listed)
    return listing
