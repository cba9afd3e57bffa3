"""Fills a rank's state from the agent's memory, or else from the newest sound checkpoint."""

from functools import partial
from typing import Literal

import torch.distributed as dist

from ...run.checkpoint.snapshot import Counters, Damaged, Snapshot
from ...run.checkpoint.stored import CheckpointReader
from ...run.directory import RunDirectory
from ...run.link.client import ControlClient
from ...run.link.messages import Rejected
from ...run.saving.missing import how_to_go_on
from ...run.system.files import is_there, look_again
from ..failures import KnownFailure
from ..verification import Ranks, verify_together
from .capture import RankState

RestoredFrom = Literal["start", "memory", "disk"]


def restore(
    state: RankState,
    in_memory: Snapshot | None,
    run: RunDirectory,
    client: ControlClient,
    group: dist.ProcessGroup | None = None,
) -> tuple[Counters, RestoredFrom]:
    """Fills the state, or leaves it as it is if nothing has been saved. Every rank must call it."""
    config = client.assignment.config
    ranks = Ranks(client.assignment.rank, config.ranks, group)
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
    state: RankState, run: RunDirectory, client: ControlClient, ranks: Ranks
) -> Counters:
    """Loads the newest checkpoint that passes verification, and reports those that do not."""

    def require_mount() -> None:  # a lost mount says nothing about the checkpoint
        if not is_there(run.journal):
            raise KnownFailure("storage", f"this node cannot see {run.root}") from None

    problems = []
    for step in client.assignment.config.disk_steps:
        try:
            look_again(run.checkpoints.folder)
            reader = verify_together(partial(run.checkpoints.open, step), ranks, require_mount)
        except Damaged as error:
            if client.assignment.rank == 0:
                client.send(Rejected(step, str(error)))
            problems.append(f"step {step}: {error}")
            continue
        return _load(state, reader, ranks)
    raise KnownFailure(
        "storage",
        f"every checkpoint is damaged or gone ({problems[0]}). What is left of them is set aside "
        f"in {run.checkpoints.damaged}. {how_to_go_on(run)}",
        final=True,
    )


def _load(state: RankState, reader: CheckpointReader, ranks: Ranks) -> Counters:
    """Loads each rank's own shard if the layout is the same for all, and otherwise reshards."""
    nearest = reader.snapshot(ranks.rank % reader.checkpoint.ranks)
    if all(ranks.gather(state.fits(nearest))):
        state.load_own(nearest)
    else:
        state.load_resharded(reader)
    return nearest.counters
