"""What the supervisor needs from whatever gives it nodes."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from ..run.control.opening import ScheduledJob
from ..run.errors import UserError
from ..run.frozen import FrozenRun
from .channel import Address
from .history import Exclusions as Exclusions
from .policy.moving import QueueForecast

JobEndReason = Literal["time_limit", "preempted", "node_lost", "cancelled"]
FullSizeState = Literal["waiting", "over_quota", "started", "cancelled", "ended"]


class SchedulerBusy(UserError):
    """The batch system gave no answer, and may or may not have done what was asked."""


class JobCancelled(Exception):
    """The user has cancelled a job of the run, and so wants no further one."""


@dataclass(frozen=True)
class JobStatus:
    """What the batch system says of the running job."""

    ending: JobEndReason | None
    """Why the job is being ended, if it is."""
    seconds_left: float
    limit_seconds: float
    nodes: Sequence[str]
    """The nodes that the job still has."""
    drained: Mapping[str, str]
    """The nodes that the site is draining, each with its reason."""


@dataclass(frozen=True)
class SpareJobStatus:
    """What the batch system says of a spare job that waits or runs."""

    node: str | None
    """None while it waits."""
    is_ending: bool = False
    seconds_left: float = math.inf
    """It is infinite if the main job ends first."""
    limit_seconds: float = math.inf
    held_by: str | None = None
    """The site's rule that keeps it waiting, whether or not a node is free."""


@dataclass(frozen=True)
class StartReport:
    """What the program that started the first agents has said."""

    aborted: bool = False
    """It ended them all because one node failed, so another try may well work."""
    message: str = ""
    """The first error that it gave."""


class Job(ScheduledJob, Protocol):
    """An allocation of nodes for a limited time, and the way to the next one.

    Every call may block, and raises UserError if it fails.
    """

    is_batch: bool
    """Whether another job can follow it."""

    @property
    def submission(self) -> FrozenRun:
        """The code and settings that it began with. They are frozen by `Scheduler.start`."""

    def status(self) -> JobStatus:
        """Asks how the job stands now."""

    def queue_successor(self, exclude: Exclusions) -> str:
        """Queues the next job and gives its id, which is the same however often this is called."""

    def hand_over(self, exclude: Exclusions, stalled_at: int | None) -> str:
        """Gives the run to the job that goes on with it, and gives that job's id.

        It is the last thing that a job does for its run. `stalled_at` is the run's furthest step if
        this job added none, so that jobs which get nowhere do not go on for ever.
        """

    def end_run_here(self) -> None:
        """Lets no job follow this one."""

    def forecast_full_size(
        self, held: Collection[str], exclude: Exclusions, within_quota: bool
    ) -> QueueForecast:
        """Asks how a full-size job would fare while the run has the `held` nodes.

        `within_quota` is False if a quota is known to keep it from starting beside this job.
        """

    def queue_full_size(self, exclude: Exclusions, wait_limit: float | None) -> str:
        """Makes the next job a full-size one that avoids these nodes, and gives its id.

        With no `wait_limit` it may start beside this job, and then waits for `hand_over`. With one
        it follows this job, and settles for any size after so many seconds.
        """

    def full_size_state(self) -> FullSizeState:
        """Asks how that job stands."""

    def successor_has_started(self) -> bool:
        """Whether that job has said that it is ready. It does not ask the batch system."""

    def withdraw_full_size(self) -> None:
        """Cancels that job, so that another may follow this one."""


class SpareJobs(Protocol):
    """Gets single nodes in jobs of their own, whose agents join by themselves, and gives any back.

    Every call may block, and raises UserError if it fails. `Scheduler.close` ends all these jobs.
    """

    obstacle: str | None
    """Why a node in such a job could never train with the others here, if it could not."""
    most_nodes: int
    """How many usable nodes the run may have."""
    fixed_nodes: Collection[str]
    """The nodes that the main job cannot give back."""

    def submit(self, exclude: Exclusions) -> str:
        """Queues a job for one node, and gives its id."""

    def statuses(self) -> Mapping[str, SpareJobStatus]:
        """Lists the jobs that wait or run, by id."""

    def exclude(self, jobs: Sequence[str], exclude: Exclusions) -> None:
        """Changes which nodes these waiting jobs may not have."""

    def cancel(self, jobs: Sequence[str]) -> None:
        """Ends these jobs, whether they wait or run."""

    def release(self, nodes: Sequence[str]) -> None:
        """Takes these nodes out of the main job."""


class Scheduler(Protocol):
    """Starts and ends the agents on a run's nodes: local processes, or Slurm's tasks."""

    nodes: list[str]
    """The nodes that the run starts with, spares included."""
    host: str
    """The address at which the nodes reach the supervisor."""
    real_nodes: bool
    """Whether what happens to them is worth remembering beyond the run."""

    @property
    def gpus_per_node(self) -> int | None:
        """How many GPUs a node has, or None where only the nodes can tell."""

    @property
    def job(self) -> Job | None:
        """The allocation, or None where the nodes have no time limit."""

    @property
    def spare_jobs(self) -> SpareJobs | None:
        """The way to more nodes, or None where the run keeps to those that it starts with."""

    def start(self, supervisor: Address, secret: bytes) -> None:
        """Starts an agent on every node."""

    def has_exited(self, node: str) -> bool:
        """Whether a node's agent has exited. It is asked only until that agent has joined."""

    def agents_joined(self) -> None:
        """Tells the scheduler that each of the first agents has joined, or counts as lost."""

    def start_report(self) -> StartReport:
        """Gives clues to why no agent has become ready. It may read from storage."""

    def fence(self, node: str) -> None:
        """Ends whatever still runs on a node that counts as lost."""

    def revive(self, node: str) -> None:
        """Starts a new agent on a lost node."""

    async def close(self) -> None:
        """Returns once the agents, which have been told to shut down, are gone."""
