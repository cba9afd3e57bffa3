"""Why an attempt ended: a failure with its verdict, or a restart that was planned."""

from dataclasses import dataclass, field
from typing import Literal

from ...run.journal.causes import Cause


@dataclass(frozen=True)
class Verdict:
    """What made an attempt fail, and how far the evidence counts against any node."""

    cause: Cause
    evidence: tuple[str, ...]
    rank: int | None = None
    nodes: tuple[str, ...] = ()
    """Where the failure began."""
    blame: Literal["hardware", "strike", "outage", "none"] = "none"
    """How the evidence counts against those nodes. In an outage they are left out, unblamed."""
    collateral: tuple[int, ...] = ()
    """The ranks that failed or waited only because of the culprit."""
    final: bool = False
    """Another attempt could not help."""
    test_fabric: bool = False
    """It may come from the network. What the pair tests find then replaces its nodes."""
    by_health_check: bool = False
    """It rests on findings, which are weighed against other nodes' before any is recorded."""
    check: Literal["mismatch", "tie"] | None = None
    """What a check for silent corruption found. In a tie, the nodes are only suspects."""

    @property
    def leaves_job(self) -> bool:
        """A failure never asks for another job, though the policy may decide on one."""
        return False

    @property
    def suspect(self) -> str | None:
        """The node that it points to, if it points to just one."""
        return self.nodes[0] if len(self.nodes) == 1 else None

    @property
    def removes_nodes(self) -> bool:
        """Whether its nodes cannot train on, whatever their strikes."""
        return self.blame in ("hardware", "outage")


@dataclass(frozen=True)
class PlannedRestart:
    """A reason to end a healthy attempt at a step boundary, which loses no work.

    It may be a person's request, a node that is ailing or slow, room to grow, or the job's end.
    """

    reason: str
    cause: Cause = "none"
    """The cause that the journal gives. A request and growth have none."""
    suspect: str | None = None
    """The node to swap out, if that is what the restart is for."""
    rank: int | None = None
    """The slow rank, if the node is swapped for one."""
    by_health_check: bool = False
    """The node is swapped for a finding."""
    details: tuple[str, ...] = field(default=(), kw_only=True)
    """Further lines of evidence."""
    leaves_job: bool = False
    """The run moves to a full-size job."""
    along: tuple[str, ...] = ()
    """Further nodes that are swapped out with the suspect."""

    @property
    def nodes(self) -> tuple[str, ...]:
        return (self.suspect, *self.along) if self.suspect else ()

    @property
    def evidence(self) -> tuple[str, ...]:
        return (self.reason, *self.details)

    @property
    def removes_nodes(self) -> bool:
        return self.suspect is not None


type Interruption = Verdict | PlannedRestart
