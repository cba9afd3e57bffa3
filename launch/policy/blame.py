"""The one rule for blame: a node is at fault only on evidence that singles it out.

1. What several nodes show at once is an outage or a setting (`is_shared`).
2. What passes by itself is no fault (`is_own_fault`).
3. What follows the work to another node is software's (`left_behind`), so strikes exclude a node
   only once the same work has run well elsewhere (`has_run_well`).
4. A tie blames nobody (`is_own_loss`).

"The same work" has the same code, script, arguments, and `model`, `data`, `train`, `optimizer` and
`parallel` settings. It has "run well" once it has passed the failed step and trained for ten
minutes, or for three times the interval between the strikes if that is longer. A user's script must
do so within the same job, since its imports may be fixed between jobs.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ...run.journal.causes import Cause
from ..health.findings import HealthFinding
from ..health.trends import WINDOW_SECONDS
from ..history import NodeRecord
from ..history.standing import DAY
from .verdict import Interruption

# GPUs fail independently, so a large job finds a few bad ones at once by chance.
_NODES_PER_CHANCE_FAULT = 20
# What a rack's cooling or power brings about, or a site's script looks at, is not independent.
_NEVER_BY_CHANCE = ("temperature", "throttling", "warming", "script")
_CHANCE_OF_A_REPEAT = 0.1
_SHORTEST_TRIAL_SECONDS = 600.0
_TRIAL_MARGIN = 3


def is_shared(cause: Cause, nodes: int, among: int = 0) -> bool:
    """Whether so many nodes, of `among`, that fail alike at once point to what they share."""
    by_chance = among // _NODES_PER_CHANCE_FAULT if cause == "gpu_hardware" else 0
    return nodes > max(by_chance, 1)


def singles_out(finding: HealthFinding, nodes: int, among: int) -> bool:
    """Whether a finding that `nodes` of `among` nodes show is evidence against each of them."""
    has_control = nodes < among or not finding.may_be_a_setting
    independent = 0 if finding.check in _NEVER_BY_CHANCE else among
    return has_control and not is_shared(finding.cause, nodes, independent)


def is_own_loss(lost_together: int, witnesses: int) -> bool:
    """Whether a lost node is at fault.

    `witnesses` are the other hosts that the supervisor still hears. With none, its own link is as
    likely to be the one that failed.
    """
    return witnesses > 0 and not is_shared("node_lost", lost_together)


@dataclass
class Observation:
    """A finding on a node, from when it was reported until it was cleared."""

    node: str
    finding: HealthFinding
    began: float
    ended: float = math.inf
    blamed: bool = False
    """It has been put down to its node, and so makes no other node's finding look shared."""
    inherited: bool = False
    """It was there when the job began, and the job before had ended in an outage of its kind."""


@dataclass(frozen=True)
class Comparison:
    """What the job's nodes show, to weigh one observation against."""

    observations: Sequence[Observation]
    """The observations of the same check, oldest first."""
    nodes: int
    now: float
    polled_until: float
    """Every node has looked for what had begun by then."""
    poll_seconds: float
    outage_seconds: float


def is_own_fault(observation: Observation, others: Comparison) -> bool:
    """Whether the node alone shows the finding, and has for long enough."""
    finding = observation.finding
    if observation.inherited or observation.began > others.polled_until:
        return False
    if finding.may_pass and others.now - observation.began < others.outage_seconds:
        return False
    alike = {observation.node}
    for other in reversed(others.observations):
        if not other.blamed and _goes_with(other, observation, others):
            alike.add(other.node)
            if not singles_out(finding, len(alike), others.nodes):
                return False
    return singles_out(finding, len(alike), others.nodes)


def _goes_with(other: Observation, observation: Observation, others: Comparison) -> bool:
    """Whether `other` may come from the same outage as `observation`."""
    if other.finding.severity == "warning":
        # One outage may take a counter over its threshold on only one of the nodes.
        together = abs(other.began - observation.began) <= 2 * others.poll_seconds
        recent = others.now - other.began < WINDOW_SECONDS
        return observation.finding.severity == "swap" and together and recent
    # Nodes recover from an outage one by one, and the last of them is no worse than the rest.
    return others.now - other.ended < others.outage_seconds


def left_behind(
    why: Interruption, step: int | None, strikes: Iterable[NodeRecord]
) -> list[NodeRecord]:
    """The work's strikes against other nodes for the same fault: in that rank, or at that step.

    `step` is given only if the run has not got past it.
    """
    return [
        strike
        for strike in strikes
        if strike.node not in why.nodes and strike.cause == why.cause
        if (why.rank is not None and strike.rank == why.rank)
        or (step is not None and strike.step == step)
    ]


def has_run_well(strikes: Sequence[NodeRecord], quiet_seconds: float, step: int | None) -> bool:
    """Whether the work has gone without a suspect's fault for longer than luck would explain.

    It has reached `step`, which is None for a script that reports none.
    """
    times = [strike.time for strike in strikes[-2:]]
    needed = max(_TRIAL_MARGIN * (times[-1] - times[0]), _SHORTEST_TRIAL_SECONDS)
    return quiet_seconds >= needed and (step is None or step >= (strikes[-1].step or 0))


def may_be_chance(last: NodeRecord, strikes: Iterable[NodeRecord], among: int) -> bool:
    """Whether the work has failed alike on so many of `among` nodes that one would be hit twice."""
    alike = [strike.node for strike in strikes if strike.cause == last.cause]
    is_scattered = len(set(alike) - {last.node}) > 1
    return is_scattered and math.comb(len(alike), 2) >= _CHANCE_OF_A_REPEAT * among


def is_known_bug(cause: Cause, clears: Iterable[NodeRecord], now: float) -> bool:
    """Whether such a fault has followed this work lately, so that a strike would prove nothing."""
    return any(clear.cause == cause and now - clear.time < DAY for clear in clears)
