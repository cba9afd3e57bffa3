"""Fills a rank's state: from the agent's memory, the newest sound checkpoint, or the start."""

from functools import partial
from typing import Literal

import torch.distributed as dist

from ...run.checkpoint.snapshot import PARTS, Counters, Damaged, Index, Snapshot
from ...run.checkpoint.stored import CheckpointReader, StoredCheckpoint
from ...run.directory import RunDirectory
from ...run.link.client import ControlClient
from ...run.link.messages import Rejected
from ...run.model.weights import WeightSource
from ...run.saving.missing import how_to_go_on
from ...run.settings import Settings
from ...run.system.files import is_there, look_again
from ..failures import KnownFailure
from ..model.initial import SeededWeights
from .state import ShardedState

RestoredFrom = Literal["start", "memory", "disk"]


def restore(
    state: ShardedState, in_memory: Snapshot | None, settings: Settings, client: ControlClient
) -> tuple[Counters, RestoredFrom]:
    """Fills the state and rebuilds the model's weights. Every rank must call it."""
    source: RestoredFrom
    config = client.assignment.config
    if config.memory_step in config.disk_steps and not _all_fit(state, in_memory):
        in_memory = None  # new code or settings share the state out in another way
    if in_memory is not None:
        if not state.fits(in_memory):
            raise RuntimeError("the snapshot in memory was taken in another layout")
        state.load_own(in_memory)
        counters, source = in_memory.counters, "memory"
    elif config.disk_steps:
        counters, source = _load_newest(state, settings, client), "disk"
    else:
        state.load_part("master", _initial_weights(settings).read)
        counters, source = Counters(0, 0, 0), "start"
    state.resume(counters.step)
    return counters, source


def _all_fit(state: ShardedState, in_memory: Snapshot | None) -> bool:
    """Whether every rank has a snapshot in memory that it can load as it is."""
    everyone = [False] * dist.get_world_size()
    dist.all_gather_object(everyone, in_memory is not None and state.fits(in_memory))
    return all(everyone)


def _initial_weights(settings: Settings) -> WeightSource:
    if settings.model.init_from is None:
        return SeededWeights(settings.model, settings.run.seed)
    from ..convert.sources import open_weights

    return open_weights(settings)


def _load_newest(state: ShardedState, settings: Settings, client: ControlClient) -> Counters:
    """Loads the newest checkpoint that passes verification, and reports those that do not."""
    run = RunDirectory.of(settings)
    problems = []
    for step in client.assignment.config.disk_steps:
        try:
            indexes = _verify_together(run, step)
        except Damaged as error:
            if client.assignment.rank == 0:
                client.send(Rejected(step, str(error)))
            problems.append(f"step {step}: {error}")
            continue
        return _load(state, run.checkpoints.open(step), indexes)
    raise KnownFailure(
        "storage",
        f"every checkpoint is damaged or gone ({problems[0]}). What is left of them is set aside "
        f"in {run.checkpoints.damaged}. {how_to_go_on(run)}",
        final=True,
    )


def _verify_together(run: RunDirectory, step: int) -> list[Index]:
    """Gives every shard's index, or raises Damaged on all ranks alike.

    Each shard is verified by one rank, which is its own where the layout is the same.
    """
    mine: list[Index] | str
    try:
        look_again(run.checkpoints.folder)
        checkpoint = run.checkpoints.open(step)
        shards = range(dist.get_rank(), checkpoint.ranks, dist.get_world_size())
        mine = [checkpoint.verify_shard(shard) for shard in shards]
    except Damaged as error:
        if not is_there(run.journal):  # a lost mount says nothing about the checkpoint
            raise KnownFailure("storage", f"this node cannot see {run.root}") from None
        mine = str(error)
    everyone: list[list[Index] | str] = [[]] * dist.get_world_size()
    dist.all_gather_object(everyone, mine)
    indexes: list[Index] = []
    for found in everyone:
        if isinstance(found, str):
            raise Damaged(found)
        indexes += found
    return indexes


def _load(state: ShardedState, checkpoint: StoredCheckpoint, indexes: list[Index]) -> Counters:
    """Loads this rank's own shard if the layout is the same, and otherwise reshards."""
    nearest = checkpoint.snapshot(dist.get_rank() % checkpoint.ranks)
    if state.fits(nearest):
        state.load_own(nearest)
    else:
        # The generators keep their seeds: their state has no meaning in another layout.
        reader = CheckpointReader(checkpoint, indexes)
        for part in PARTS:
            state.load_part(part, partial(reader.read, part=part))
    return nearest.counters
