"""How a script's ranks compare notes: by collectives while it trains, by the store once it ends."""

from datetime import timedelta
from itertools import count
from typing import Any, Protocol

import msgspec
import torch
import torch.distributed as dist

from ...run.errors import UserError
from ...run.link.messages import Assignment


class Peers(Protocol):
    """The attempt's ranks. All of them must make the same calls in the same order."""

    def gather(self, mine: Any) -> list[Any]:
        """Gives every rank's value, which must be one that JSON keeps as it is."""

    def all_have(self, number: int) -> bool:
        """Whether every rank has this number, which must be from 0 to 2**63 - 1."""


class GroupPeers:
    """Uses the script's default process group. A single rank needs none."""

    def __init__(self, assignment: Assignment) -> None:
        self.rank, self.count = assignment.rank, assignment.config.ranks
        self.device = torch.device("cpu")
        """Where the group takes its tensors."""
        if self.count == 1:
            return
        found = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else None
        if found != (self.rank, self.count):
            raise UserError(
                f"Tracker(state=...) needs a default process group of all {self.count} ranks. "
                "Call torch.distributed.init_process_group() before tracker.restore()."
            )
        if "nccl" in dist.get_backend_config():
            self.device = torch.device("cuda", torch.cuda.current_device())

    def gather(self, mine: Any) -> list[Any]:
        everyone = [mine] * self.count
        if self.count > 1:
            dist.all_gather_object(everyone, mine)
        return everyone

    def all_have(self, number: int) -> bool:
        extremes = torch.tensor([number, -number], device=self.device)
        if self.count > 1:
            dist.all_reduce(extremes, dist.ReduceOp.MAX)
        return sum(extremes.tolist()) == 0

    def sum(self, values: list[float]) -> list[float]:
        """Adds the ranks' lists, element by element."""
        if self.count == 1:
            return values
        totals = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(totals)
        return totals.tolist()


class StorePeers:
    """Uses the attempt's store, since a script that has ended may have destroyed its groups."""

    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        # The watchdog bounds the wait for a rank that is still at work.
        self._store = dist.TCPStore(*assignment.config.store, timeout=timedelta(days=7))
        self._rounds = count()

    def gather(self, mine: Any) -> list[Any]:
        prefix = f"outlast/last-save/{next(self._rounds)}"
        keys = [f"{prefix}/{rank}" for rank in range(self._assignment.config.ranks)]
        self._store.set(keys[self._assignment.rank], msgspec.json.encode(mine).decode())
        return [msgspec.json.decode(each) for each in self._store.multi_get(keys)]

    def all_have(self, number: int) -> bool:
        return set(self.gather(number)) == {number}
