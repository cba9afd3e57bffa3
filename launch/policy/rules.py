"""The rules of recovery: which nodes to blame, which to train on, and when to give up.

They are pure functions of a `Situation`, which `RecoveryPolicy` puts together.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from ...run.journal.events import Action, Incident
from ...run.settings import Settings
from ...run.system.backoff import Backoff
from ...run.text import duration, plural
from ...run.workload import TRAINER, Workload
from ..history import NodeRecord
from .blame import left_behind
from .corruption import break_tie, unexplained_rollbacks
from .verdict import Interruption, PlannedRestart, Verdict

_NEEDS_A_PERSON = ("user_error", "gpu_oom", "host_oom")
_SAME_TROUBLE_SECONDS = 3600
# An outage of what all nodes share takes minutes to pass, and would use up the restarts in seconds.
_OUTAGES = ("storage", "interconnect")
_OUTAGE_PAUSES = Backoff(15.0, 300.0)


@dataclass(frozen=True)
class Situation:
    """Where a job stands when an attempt has ended."""

    now: float
    step: int
    """The step that was under way."""
    active: Sequence[str]
    spares: Sequence[str]
    struck: Collection[str]
    exclusions: int
    """How many nodes count towards `recovery.max_exclusions`."""
    incidents: Sequence[Incident]
    stalls: int
    """Attempts in a row, this one included, that reached no new step."""
    workload: Workload = TRAINER
    strikes: Sequence[NodeRecord] = ()
    """The strikes that this work has given and that still count, in earlier jobs too."""
    clears: Sequence[NodeRecord] = ()
    """The records of faults that have followed this work from one node to another."""


@dataclass(frozen=True)
class Decision:
    """What to do next, and what to hold against which nodes."""

    action: Action
    active: Sequence[str] = ()
    """The nodes of the next attempt, in rank order."""
    exclude: Sequence[str] = ()
    strike: Sequence[str] = ()
    suspect: Sequence[str] = ()
    """Nodes against which the evidence is worth two strikes."""
    clear: Sequence[str] = ()
    """Nodes whose strikes from this work proved to be software's fault."""
    reason: str = ""
    short_of_nodes: bool = False
    """The run stops only for want of good nodes, so another job could go on."""
    pause_seconds: float = 0.0
    """How long to wait before the next attempt."""


def decide(settings: Settings, why: Interruption, situation: Situation) -> Decision:
    """Blames nodes, then looks for a reason to give up, then arranges the next attempt's nodes."""
    if isinstance(why, PlannedRestart):
        decision = _swap_out(why)
    else:
        decision = _blame(settings, why, situation)
    if reason := _reason_to_stop(settings, why, situation, decision):
        worth_moving = isinstance(why, Verdict) and _may_be_the_nodes(why, situation, decision)
        return replace(decision, action="stop", reason=reason, short_of_nodes=worth_moving)
    active = arrange(settings, situation.active, decision.exclude, situation.spares)
    if active is None:
        left = len(situation.active) - len(decision.exclude) + len(situation.spares)
        least = settings.cluster.fewest_nodes
        reason = (
            f"{plural(left, 'node')} left, and the run needs {least}. Run the same command to go "
            "on; cluster.spares or cluster.min_nodes would have let it go on by itself"
        )
        return replace(decision, action="stop", reason=reason, short_of_nodes=True)
    if isinstance(why, Verdict) and why.check == "tie":
        return _settle_tie(settings, why, situation)
    if decision.action == "replay" and not decision.exclude:
        active = _moved([*active, *situation.spares], why.nodes, len(active))
    elif decision.action == "restart" and decision.exclude:
        decision = replace(
            decision, action="shrink" if len(active) < len(situation.active) else "swap"
        )
    elif isinstance(why, PlannedRestart) and len(active) > len(situation.active):
        decision = replace(decision, action="grow")
    if why.cause in _OUTAGES and not decision.exclude and situation.stalls:
        pause = _OUTAGE_PAUSES.pause(situation.stalls - 1)
        decision = replace(decision, pause_seconds=pause, reason=f"waiting {duration(pause)} first")
    return replace(decision, active=active)


def arrange(
    settings: Settings, active: Sequence[str], gone: Collection[str], spares: Sequence[str]
) -> list[str] | None:
    """Gives the most nodes that the layout can use, in rank order, or None if there are too few.

    Each spare takes a gone node's place, so that no other rank moves.
    """
    cluster, parallel = settings.cluster, settings.parallel
    free = [node for node in spares if node not in gone]
    available = list(active)
    for node in sorted(set(gone).intersection(active), key=active.index):
        if free:
            available[available.index(node)] = free.pop(0)
        else:
            available.remove(node)
    available += free
    for count in range(min(len(available), cluster.nodes), cluster.fewest_nodes - 1, -1):
        if count * cluster.ranks_per_node % parallel.replica_ranks == 0:
            return available[:count]
    return None


def may_swap(settings: Settings, swap: PlannedRestart, situation: Situation) -> bool:
    """Whether to replace an ailing node now. Slowness that followed its rank here is software."""
    if swap.cause == "node_lost":  # the site wants it back, which is worth shrinking for
        return arrange(settings, situation.active, swap.nodes, situation.spares) is not None
    return (
        _within_cap(settings, situation, len(swap.nodes))
        and len(situation.spares) >= len(swap.nodes)
        and not _has_followed(swap, situation)
    )


def may_grow(settings: Settings, active: Sequence[str], spares: Sequence[str]) -> bool:
    """Whether the spares are enough for a shrunken run to take on another replica."""
    return len(arrange(settings, active, [], spares) or ()) > len(active)


def _swap_out(planned: PlannedRestart) -> Decision:
    # Slowness may be the rank's own, which shows only when another node has it.
    is_slow = planned.cause == "straggler" and not planned.by_health_check
    return Decision("restart", exclude=planned.nodes, suspect=planned.nodes if is_slow else ())


def _blame(settings: Settings, verdict: Verdict, situation: Situation) -> Decision:
    """Decides what a failure counts for against which nodes. The next nodes are chosen later."""
    action: Action = "restart"
    if verdict.cause == "numerics" and not verdict.final:
        if replayed := _replayed(situation):
            return _after_replay(settings, verdict, situation, replayed)
        action = "replay"
    if verdict.blame == "outage":
        reason = "left out while this lasts, and not blamed"
        return Decision(action, exclude=verdict.nodes, reason=reason)
    if verdict.blame == "hardware":
        return Decision(action, exclude=verdict.nodes)
    stuck_at = situation.step if situation.stalls else None
    earlier = {each.node for each in left_behind(verdict, stuck_at, situation.strikes)}
    if verdict.blame == "none":  # it may then have begun on any node that trains
        earlier.difference_update(situation.active)
    if earlier:
        reason = "the fault followed the work to another node, so it is software's"
        return Decision(action, clear=sorted(earlier), reason=reason)
    if verdict.blame == "none":
        return Decision(action)
    again = [node for node in verdict.nodes if node in situation.struck]
    if not again:
        return Decision(action, strike=verdict.nodes)
    # Strikes are weak evidence: not worth ending the run for.
    replaceable = arrange(settings, situation.active, again, situation.spares) is not None
    if replaceable and _within_cap(settings, situation, len(again)):
        return Decision(action, exclude=again, strike=again, reason="a second strike")
    return Decision(action, strike=again, reason="a second strike, but the node cannot be spared")


def _settle_tie(settings: Settings, tie: Verdict, situation: Situation) -> Decision:
    order = break_tie(settings, tie.nodes, situation.active, situation.spares, situation.incidents)
    if order:
        return Decision("replay", order, reason="another node does the same work, to break the tie")
    return Decision(
        "stop",
        reason=f"a check for silent corruption cannot tell which is wrong of "
        f"{', '.join(tie.nodes)}, and no other node can break the tie. Run it again with one more "
        "in cluster.spares, or on other nodes. It will then undo the steps that are in doubt",
    )


def _replayed(situation: Situation) -> Incident | None:
    """The last incident, if it was a NaN that this attempt has met again."""
    last = situation.incidents[-1] if situation.incidents else None
    if not last or last.cause != "numerics" or last.action in ("skip_batch", "stop"):
        return None
    if not situation.workload.has_snapshots and last.step is not None:
        # A script may have saved the step that the NaN spoiled, and then fails one step later.
        return last if situation.step <= last.step + 1 or situation.stalls else None
    return last if last.step == situation.step else None


def _after_replay(
    settings: Settings, verdict: Verdict, situation: Situation, replayed: Incident
) -> Decision:
    """Puts a NaN that has come again down to its node, if it kept to one, or to its batch."""
    reason = f"step {situation.step} is not finite in a replay either"
    if not situation.workload.uses_recipe:  # only the script itself could skip a batch
        return Decision("stop", reason=reason)
    per_node = settings.cluster.ranks_per_node
    has_moved = (verdict.rank or 0) // per_node != (replayed.rank or 0) // per_node
    if verdict.nodes == (replayed.suspect,) and has_moved:
        reason = "it recurred on the same node, which had other ranks' work this time"
        return Decision("restart", exclude=verdict.nodes, suspect=verdict.nodes, reason=reason)
    struck = {
        s.node for s in situation.strikes if (s.cause, s.step) == ("numerics", situation.step)
    }
    if settings.numerics.on_nan == "skip":
        return Decision("skip_batch", clear=sorted(struck), reason=reason)
    reason += ". Set numerics.on_nan=skip to go on without its batch"
    return Decision("stop", clear=sorted(struck), reason=reason)


def _has_followed(swap: PlannedRestart, situation: Situation) -> bool:
    """Whether this rank had the same trouble on another node, even if that has been cleared."""
    return bool(left_behind(swap, None, situation.strikes)) or any(
        swap.rank is not None
        and (incident.cause, incident.rank) == (swap.cause, swap.rank)
        and incident.suspect not in swap.nodes
        for incident in situation.incidents
    )


def _within_cap(settings: Settings, situation: Situation, more: int) -> bool:
    cap = settings.recovery.max_exclusions
    return cap is None or situation.exclusions + more <= cap


def _reason_to_stop(
    settings: Settings, why: Interruption, situation: Situation, decision: Decision
) -> str:
    """Says why the run should give up. It is empty if the run should go on."""
    if decision.action == "stop":
        return decision.reason
    if isinstance(why, Verdict) and why.final:
        return why.evidence[0]
    if isinstance(why, Verdict) and why.check == "mismatch" and not decision.exclude:
        times = unexplained_rollbacks(situation.incidents, situation.step) + 1
        if times > settings.recovery.max_restarts:
            return f"{plural(times, 'check')} failed before step {situation.step}, with no culprit"
    if why.cause in _NEEDS_A_PERSON and (often := _keeps_recurring(why, situation)):
        return f"{why.cause} {often}, which another restart would not mend"
    stalled = situation.incidents[-situation.stalls :] if situation.stalls else ()
    waited = situation.now - stalled[0].t if stalled else 0.0
    # A network that has never carried a step is more likely set up wrongly than down.
    was_working = why.cause == "storage" or situation.step > 1
    is_outage = why.cause in _OUTAGES and was_working and not decision.exclude
    is_worth_waiting = is_outage and waited < settings.watchdog.storage_seconds
    if situation.stalls > settings.recovery.max_restarts and not is_worth_waiting:
        return (
            f"{plural(situation.stalls, 'attempt')} in a row reached no new step "
            f"(recovery.max_restarts={settings.recovery.max_restarts})"
        )
    is_unblamed = isinstance(why, Verdict) and why.blame == "outage"
    is_capped = why.cause != "node_lost" and not is_unblamed
    if is_capped and not _within_cap(settings, situation, len(decision.exclude)):
        return (
            f"more nodes are unfit than recovery.max_exclusions={settings.recovery.max_exclusions}"
        )
    return ""


def _may_be_the_nodes(verdict: Verdict, situation: Situation, decision: Decision) -> bool:
    """Whether a fault that stops the run has kept to one node, which another job would avoid."""
    has_followed = any(
        (c.cause, c.step) == (verdict.cause, situation.step) for c in situation.clears
    )
    is_suspect = any(node in situation.struck for node in decision.strike)
    return is_suspect and not has_followed and not verdict.final


def _keeps_recurring(why: Interruption, situation: Situation) -> str:
    """Says how often the same error has come, if another restart would only meet it again."""

    def is_same(incident: Incident) -> bool:
        lines = map(_without_numbers, incident.evidence)
        return incident.cause == why.cause and _without_numbers(why.evidence[-1]) in lines

    before = situation.incidents[-2:]
    if not before or before[-1].cause != why.cause:
        return ""
    if situation.stalls and (before[-1].step == situation.step or is_same(before[-1])):
        return "twice in a row"
    soon = situation.now - before[0].t < _SAME_TROUBLE_SECONDS
    return "three times in an hour" if soon and sum(map(is_same, before)) == 2 else ""


def _without_numbers(line: str) -> str:
    return re.sub(r"\d+", "", line)


def _moved(nodes: Sequence[str], suspects: Collection[str], count: int) -> list[str]:
    """Has each suspect change places with a neighbour, or a lone node with a spare.

    A replay on other GPUs tells a bad GPU from a bad batch.
    """
    order = list(nodes[: max(count, 2)])
    for index in [order.index(node) for node in suspects if node in order]:
        other = (index + 1) % len(order)
        order[index], order[other] = order[other], order[index]
    return order[:count]
