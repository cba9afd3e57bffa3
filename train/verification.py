"""Shares the verification of a checkpoint among the ranks that are about to read it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from ..run.checkpoint.snapshot import Damaged, Index
from ..run.checkpoint.stored import CheckpointReader, StoredCheckpoint


@dataclass(frozen=True)
class Ranks:
    """This rank's place among those that restore together. One alone needs no process group."""

    rank: int
    count: int
    group: dist.ProcessGroup | None = None

    def gather[T](self, mine: T) -> list[T]:
        everyone: list[Any] = [mine] * self.count
        if self.count > 1:
            dist.all_gather_object(everyone, mine, self.group)
        return everyone


def verify_together(
    open_it: Callable[[], StoredCheckpoint],
    ranks: Ranks,
    on_damage: Callable[[], None] = lambda: None,
) -> CheckpointReader:
    """Opens and verifies a checkpoint, or raises Damaged on all ranks alike.

    Each shard is verified by one rank, which is its own where the layout is the same. A rank that
    finds damage calls `on_damage` before it tells the others.
    """
    mine: list[Index] | str
    try:
        checkpoint = open_it()
        shards = range(ranks.rank, checkpoint.ranks, ranks.count)
        mine = [checkpoint.verify_shard(shard) for shard in shards]
    except Damaged as error:
        on_damage()
        mine = str(error)
    indexes: list[Index] = []
    for found in ranks.gather(mine):
        if isinstance(found, str):
            raise Damaged(found)
        indexes += found
    return CheckpointReader(checkpoint, indexes)
