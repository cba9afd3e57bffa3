"""What the loop knows of a step, and the one all-reduce in which the ranks agree on its result."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist

from ..run.settings import Settings
from .metrics import Metrics


@dataclass(frozen=True)
class StepInfo:
    """A step that is about to be made."""

    number: int
    """It counts from 1."""
    settings: Settings
    """The settings that hold at this step, after any `outlast change`."""
    lr: float
    is_first: bool
    """Whether it is the first since a start or a change, which may compile and so be slow."""


@dataclass
class StepFlags:
    """What the ranks must decide alike. After the all-reduce, each is true if it was on any rank.

    Messages reach the ranks at different moments, so no rank may act on its own flags.
    """

    stop: bool = False
    memory_due: bool = False
    disk_due: bool = False
    buddy_behind: bool = False
    disk_busy: bool = False
    norms_due: bool = False
    is_milestone: bool = False
    evaluation_due: bool = False
    replay_on: bool = False
    replay_due: bool = False
    knew_answer: bool = False
    wrong_answer: bool = False


class StepCost(NamedTuple):
    """What a step cost one rank. After the all-reduce, each is the most that it cost any rank."""

    data_seconds: float = 0.0
    save_seconds: float = 0.0
    memory_bytes: float = 0.0


@dataclass(frozen=True)
class StepResult:
    """The outcome of a step, which is the same on every rank."""

    loss: float
    """The mean over the step's tokens."""
    grad_norm: float
    flags: StepFlags
    cost: StepCost
    metrics: dict[str, float]
    """What any rank has recorded in the step, combined."""


def all_reduce_step(
    loss: torch.Tensor, flags: StepFlags, cost: StepCost, metrics: Metrics
) -> tuple[float, StepFlags, StepCost, dict[str, float]]:
    """Gives the sum of the losses, the flags that any rank has, the largest costs and the metrics.

    The all-reduce can only add, so each rank puts whatever needs a maximum in a row of its own,
    with zeros in the others. That saves the step a second collective.
    """
    raised = astuple(flags)
    own = loss.new_tensor([*raised, *metrics.host_values(), *cost])
    recorded = slice(len(raised), -len(cost))
    metrics.add_device_values(own[recorded])
    width = metrics.capacity + len(cost)
    rows = loss.new_zeros(dist.get_world_size(), width)
    rows[dist.get_rank()] = own[-width:]
    totals = torch.cat([loss.view(1), own[:-width], rows.view(-1)])
    if dist.get_world_size() > 1:
        dist.all_reduce(totals)
    sums, rows = totals[: -rows.numel()], totals[-rows.numel() :].view_as(rows)
    total_loss, *values = torch.cat([sums, rows.amax(0)]).tolist()
    any_raised = StepFlags(*(ranks > 0 for ranks in values[: len(raised)]))
    return total_loss, any_raised, StepCost(*values[-len(cost) :]), metrics.named(values[recorded])


class StepTimer:
    """Times each step from the end of the one before, so that no time between them goes missing."""

    def __init__(self) -> None:
        self.was_paused = False
        """Whether any work has been left out since the last lap."""
        self.restart()

    def restart(self) -> None:
        self._since = time.perf_counter()

    def lap(self) -> float:
        """Gives the seconds since the last lap."""
        seconds = time.perf_counter() - self._since
        self._since += seconds
        self.was_paused = False
        return seconds

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves out work that reports its own time to the journal, such as an evaluation."""
        began = time.perf_counter()
        yield
        self._since += time.perf_counter() - began
        self.was_paused = True
