"""One all-reduce per step carries the loss, what ranks must decide alike, and their usage."""

from typing import NamedTuple

import torch
import torch.distributed as dist


class Ballot(NamedTuple):
    """After the tally, each is true if it was on any rank."""

    stop: bool
    memory_due: bool
    disk_due: bool
    buddy_behind: bool
    disk_busy: bool
    norms_due: bool = False


class Usage(NamedTuple):
    """What a step cost one rank. After the tally, each is the most that it cost any rank."""

    data_seconds: float = 0.0
    save_seconds: float = 0.0
    memory_bytes: float = 0.0


def tally(loss: torch.Tensor, ballot: Ballot, usage: Usage) -> tuple[float, Ballot, Usage]:
    """Gives the sum of the losses, and what holds for all ranks together.

    The all-reduce can only add, so each rank puts its usage in a row of its own, with zeros in the
    others. That is 12 bytes for each rank, and saves the step a second collective.
    """
    own = loss.new_tensor([*ballot, *usage])
    rows = loss.new_zeros(dist.get_world_size(), len(usage))
    rows[dist.get_rank()] = own[len(ballot) :]
    totals = torch.cat([loss.view(1), own[: len(ballot)], rows.view(-1)])
    if dist.get_world_size() > 1:
        dist.all_reduce(totals)
    sums, rows = totals[: 1 + len(ballot)], totals[1 + len(ballot) :].view_as(rows)
    total_loss, *values = torch.cat([sums, rows.amax(0)]).tolist()
    counts, worst = values[: len(ballot)], values[len(ballot) :]
    return total_loss, Ballot(*(count > 0 for count in counts)), Usage(*worst)
