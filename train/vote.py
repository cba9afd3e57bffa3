"""One all-reduce per step carries the loss and everything that ranks must decide alike."""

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


def tally(loss: torch.Tensor, ballot: Ballot) -> tuple[float, Ballot]:
    totals = torch.cat([loss.view(1), loss.new_tensor(ballot)])
    if dist.get_world_size() > 1:
        dist.all_reduce(totals)
    total_loss, *counts = totals.tolist()
    return total_loss, Ballot(*(count > 0 for count in counts))
