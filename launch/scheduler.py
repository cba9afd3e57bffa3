"""What the supervisor needs from whatever gives it nodes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from ..run.control.opening import Allocation
from .channel import Address
from .history import Exclusions as Exclusions

JobEndReason = Literal["time_limit", "preempted", "node_lost", "cancelled"]


class JobCancelled(Exception):
    """The user wants no further job."""


@dataclass(frozen=True)
class JobStatus:
    ending: JobEndReason | None
    """Why the job is being ended, if it is."""
    seconds_left: float
    limit_seconds: float
    nodes: Sequence[str]
    """Those that the job still has."""
    drained: Mapping[str, str]
    """Those that the site wants back, with its reason."""


@dataclass(frozen=True)
class StartReport:
    """What the program that started the first agents has said."""

    aborted: bool = False
    """It ended them all because one node failed, so another try may well work."""
    message: str = ""


class Job(Allocation, Protocol):
    """Nodes that are lent for a time. Every call may block, and raises UserError if it fails."""

    is_batch: bool
    """Whether another job can follow it."""

    def status(self) -> JobStatus: ...

    def queue_successor(self, exclude: Exclusions) -> str:
        """Gives its id, which is the same however often this is called."""

    def hand_over(self, exclude: Exclusions, stalled_at: int | None) -> str:
        """The last thing that a job does for its run. Gives the id of the one that goes on."""

    def end_run_here(self) -> None:
        """The run ends with this job."""


class Scheduler(Protocol):
    nodes: list[str]
    """Spares included."""
    host: str
    """The address at which the nodes reach the supervisor."""
    real_nodes: bool
    """Whether what happens to them is worth remembering beyond the run."""

    @property
    def gpus_per_node(self) -> int | None:
        """None where only the nodes can tell."""

    @property
    def job(self) -> Job | None: ...

    def start(self, supervisor: Address, secret: bytes) -> None:
        """Starts an agent on every node."""

    def has_exited(self, node: str) -> bool:
        """Asked only of an agent that has yet to join."""

    def agents_joined(self) -> None:
        """Each of the first agents has joined, or counts as lost."""

    def start_report(self) -> StartReport:
        """Asked when no agent has become ready. It may read from storage."""

    def fence(self, node: str) -> None:
        """Ends whatever still runs on a node that counts as lost."""

    def revive(self, node: str) -> None:
        """Starts a new agent on a lost node."""

    async def close(self) -> None:
        """Returns once the dismissed agents are gone."""
