"""How many nodes a job asks for, and how many it settles for when it cannot have them."""

import math
import re
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

from ...run.settings import Settings

# With one of these, the user has decided the size.
_SIZE_OPTIONS = ("--nodes", "--nodelist", "--ntasks", "--gpus")
_QUOTA = re.compile(r"(Assoc|QOS)?(Grp|Max)(Cpu|CPU|Mem|Node|GRES|Billing)(?!\w*Per(Node|Limit))")
_NOT_ITS_SIZE = re.compile(r"Held|Dependency|BeginTime|Partition(Down|Inactive)|Reserv")
_STEPS_TO_THE_LEAST = 3


@dataclass(frozen=True)
class NodeRange:
    least: int
    most: int
    segment: int = 1
    """Slurm refuses a count that sbatch's --segment does not divide."""

    @classmethod
    def of(cls, settings: Settings) -> "NodeRange":
        cluster = settings.cluster
        most = cluster.nodes + cluster.spares
        # A job that lacks the spare for a rehearsed loss of a node would only queue again.
        lost = {each.node for each in settings.faults if each.kind in ("kill_node", "freeze_node")}
        least = min(cluster.fewest_nodes + len(lost), most)
        given = settings.slurm.option("--segment") or ""
        segment = max(int(given), 1) if given.isdecimal() else 1
        least = math.ceil(least / segment) * segment
        return cls(least, max(most - most % segment, least), segment)

    def __str__(self) -> str:
        return str(self.most) if self.least == self.most else f"{self.least}-{self.most}"

    def largest(self, fits: Callable[[int], bool]) -> int:
        """The most nodes that fit, or else the least."""
        if fits(self.most):
            return self.most
        counts = range(self.most - self.segment, self.least, -self.segment)
        index = bisect_left(counts, True, key=fits)
        return counts[index] if index < len(counts) else self.least

    def fewer(self, asked: int, reason: str, idle: int | None, exact: bool) -> int:
        """How many a job should ask for that has waited for `asked`, with this Reason from Slurm.

        `idle` counts the nodes that it could have now, and is None where the site hides them.
        `exact` says that it asks for one count. Otherwise Slurm itself takes as many as are idle.
        """
        if not is_quota(reason):
            # The backfill scheduler clears a quota's Reason now and then, so none may mean one.
            if (reason and not exact) or _NOT_ITS_SIZE.search(reason):
                return asked
            if idle is not None and idle < asked:  # with too few, even the least would wait
                return idle - idle % self.segment if idle >= self.least else asked
        return self.step_below(asked)  # Slurm does not say how many would do

    def step_below(self, count: int) -> int:
        fewer = count - math.ceil((self.most - self.least) / _STEPS_TO_THE_LEAST)
        return max(fewer - fewer % self.segment, self.least)


def is_quota(reason: str) -> bool:
    """Whether this Reason names a limit that a job with fewer nodes may be within."""
    return bool(_QUOTA.match(reason))


def is_adjustable(settings: Settings) -> bool:
    nodes = NodeRange.of(settings)
    return nodes.least < nodes.most and not any(map(settings.slurm.option, _SIZE_OPTIONS))
