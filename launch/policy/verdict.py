from dataclasses import dataclass
from typing import Literal

from ...run.journal.causes import Cause


@dataclass(frozen=True)
class Verdict:
    """Why an attempt ended."""

    cause: Cause
    evidence: tuple[str, ...]
    rank: int | None = None
    nodes: tuple[str, ...] = ()
    """Where it began."""
    blame: Literal["hardware", "strike", "outage", "none"] = "none"
    """How the evidence counts against those nodes. In an outage they are left out, unblamed."""
    collateral: tuple[int, ...] = ()
    final: bool = False
    """Another attempt could not help."""
    planned: bool = False
    test_fabric: bool = False
    """It may come from the network. What the pair tests find then replaces its nodes."""
    by_health_check: bool = False
    """It rests on findings, which are weighed against other nodes' before any is recorded."""

    @property
    def suspect(self) -> str | None:
        return self.nodes[0] if len(self.nodes) == 1 else None
