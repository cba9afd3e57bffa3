"""When a shrunken run should move to a full-size job. The supervisor and the simulator both ask.

Nobody knows whether a node is about to come, so the run first stays until being short has lost it
as much as moving would cost. That is the classic rule for renting or buying: it never loses more
than twice what foresight would, and since each move is paid for in advance, a run cannot flap.
"""

from dataclasses import dataclass

# Slurm's estimates are rough, so a run that gives up its nodes allows for a longer wait.
_WAIT_ALLOWANCE = 2.0
_PATIENCE_PER_FAILED_MOVE = 4.0
_MOST_FAILED_MOVES = 20


@dataclass(frozen=True)
class Prospects:
    """What a shrunken run stands to gain by moving, and what that would cost. All is in seconds."""

    step: float
    """A step's time at the present size."""
    full_step: float
    handover: float
    """From the last step in one job to training in the next, without any wait in the queue."""
    steps_left: int
    job_left: float
    """Until the run must leave this job anyway."""
    failed_moves: int = 0
    """Moves in a row that have not brought the run to full size."""

    @property
    def loss(self) -> float:
        """The share of its steps that the run loses by being short of nodes."""
        return 1 - self.full_step / self.step


@dataclass(frozen=True)
class QueueForecast:
    """What the scheduler says of a full-size job."""

    can_start_beside: bool
    """It could start while this job keeps its nodes and its share of the quota."""
    wait: float | None = None
    """Otherwise, how long it would wait once this job had gone. None if there is no estimate."""


@dataclass(frozen=True)
class Move:
    """A move that makes more steps than staying."""

    after: float
    """It is due once the run has been short of nodes for this long."""
    wait_limit: float | None = None
    """None if the run trains while the job waits.

    Otherwise it gives up its nodes first, and after this long settles for a job of any size.
    """


def plan_move(prospects: Prospects, forecast: QueueForecast, least_wait: float) -> Move | None:
    """Gives the move that gains, if one does. `least_wait` is what any job needs to be scheduled.

    A job that waits beside the run costs nothing, so no estimate, however wrong, keeps it out of
    the queue. But the run gives up its nodes only if it gains even at the limit of its wait.
    """
    wait_limit = None
    if not forecast.can_start_beside:
        if forecast.wait is None:
            return None
        wait_limit = _WAIT_ALLOWANCE * forecast.wait + least_wait
    cost = prospects.handover + (wait_limit or 0.0)
    horizon = min(prospects.job_left, prospects.steps_left * prospects.step)
    if prospects.loss <= 0 or horizon * prospects.loss <= cost:
        return None
    caution = _PATIENCE_PER_FAILED_MOVE ** min(prospects.failed_moves, _MOST_FAILED_MOVES)
    return Move(caution * cost / prospects.loss, wait_limit)


def is_worth_taking(prospects: Prospects) -> bool:
    """Whether to go to a full-size job that has started.

    This job's time left does not count, since its end would bring a hand-over and a wait as well.
    """
    return prospects.steps_left * prospects.step * prospects.loss > prospects.handover
