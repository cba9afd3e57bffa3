"""Fills a rank's state from the agent's memory, or else from the newest sound checkpoint."""

from typing import Any, Literal

import torch.distributed as dist

from ...run.checkpoint.snapshot import Counters, Damaged, Index, Snapshot
from ...run.checkpoint.stored import CheckpointReader
from ...run.directory import RunDirectory
from ...run.link.client import ControlClient
from ...run.link.messages import Rejected
from ...run.saving.missing import how_to_go_on
from ...run.system.files import is_there, look_again
from ..failures import KnownFailure
from .capture import RankState

RestoredFrom = Literal["start", "memory", "disk"]


class _Ranks:
    """This rank's place among the attempt's ranks. A single rank needs no process group."""

    def __init__(self, client: ControlClient, group: dist.ProcessGroup | None) -> None:
        self.rank = client.assignment.rank
        self.count = client.assignment.config.ranks
        self._group = group

    def gather[T](self, mine: T) -> list[T]:
        everyone: list[Any] = [mine] * self.count
        if self.count > 1:
            dist.all_gather_object(everyone, mine, self._group)
        return everyone


def restore(
    state: RankState,
    in_memory: Snapshot | None,
    run: RunDirectory,
    client: ControlClient,
    group: dist.ProcessGroup | None = None,
) -> tuple[Counters, RestoredFrom]:
    """Fills the state, or leaves it as it is if nothing has been saved. Every rank must call it."""
    config, ranks = client.assignment.config, _Ranks(client, group)
    fits = in_memory is not None and state.fits(in_memory)
    if config.memory_step in config.disk_steps and not all(ranks.gather(fits)):
        in_memory = None  # new code or settings share the state out in another way
    if in_memory is not None:
        if not fits:
            raise RuntimeError("the snapshot in memory was taken in another layout")
        state.load_own(in_memory)
        return in_memory.counters, "memory"
    if config.disk_steps:
        return _load_newest(state, run, client, ranks), "disk"
    return Counters(0, 0, 0), "start"


def _load_newest(
    state: RankState, run: RunDirectory, client: ControlClient, ranks: _Ranks
) -> Counters:
    """Loads the newest checkpoint that passes verification, and reports those that do not."""
    problems = []
    for step in client.assignment.config.disk_steps:
        try:
            indexes = _verify_together(run, step, ranks)
        except Damaged as error:
            if client.assignment.rank == 0:
                client.send(Rejected(step, str(error)))
            problems.append(f"step {step}: {error}")
            continue
        return _load(state, CheckpointReader(run.checkpoints.open(step), indexes), ranks)
    raise KnownFailure(
        "storage",
        f"every checkpoint is damaged or gone ({problems[0]}). What is left of them is set aside "
        f"in {run.checkpoints.damaged}. {how_to_go_on(run)}",
        final=True,
    )


def _verify_together(run: RunDirectory, step: int, ranks: _Ranks) -> list[Index]:
    """Gives every shard's index, or raises Damaged on all ranks alike.

    Each shard is verified by one rank, which is its own where the layout is the same.
    """
    mine: list[Index] | str
    try:
        look_again(run.checkpoints.folder)
        checkpoint = run.checkpoints.open(step)
        shards = range(ranks.rank, checkpoint.ranks, ranks.count)
        mine = [checkpoint.verify_shard(shard) for shard in shards]
    except Damaged as error:
        if not is_there(run.journal):  # a lost mount says nothing about the checkpoint
            raise KnownFailure("storage", f"this node cannot see {run.root}") from None
        mine = str(error)
    indexes: list[Index] = []
    for found in ranks.gather(mine):
        if isinstance(found, str):
            raise Damaged(found)
        indexes += found
    return indexes


def _load(state: RankState, reader: CheckpointReader, ranks: _Ranks) -> Counters:
    """Loads each rank's own shard if the layout is the same for all, and otherwise reshards."""
    nearest = reader.snapshot(ranks.rank % reader.checkpoint.ranks)
    if all(ranks.gather(state.fits(nearest))):
        state.load_own(nearest)
    else:
        state.load_resharded(reader)
    return nearest.counters
