"""What to do about a verdict: which nodes to blame, which to train on, and when to give up."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from ...run.journal.events import Action, Incident
from ...run.settings import Settings
from ...run.text import duration, plural
from ..history import NodeRecord
from .blame import left_behind
from .verdict import Verdict

_NEEDS_A_PERSON = ("user_error", "gpu_oom", "host_oom")
_SAME_TROUBLE_SECONDS = 3600
# An outage of what all nodes share takes minutes to pass, and would use up the restarts in seconds.
_OUTAGES = ("storage", "interconnect")
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 15.0, 300.0


@dataclass(frozen=True)
class Situation:
    now: float
    step: int
    """The step that was under way."""
    active: Sequence[str]
    spares: Sequence[str]
    struck: Collection[str]
    exclusions: int
    """Of nodes that still answer."""
    incidents: Sequence[Incident]
    stalls: int
    """Attempts in a row, this one included, that reached no new step."""
    is_script: bool = False
    strikes: Sequence[NodeRecord] = ()
    """Those that this work has given and that still count, in earlier jobs too."""
    clears: Sequence[NodeRecord] = ()
    """Of the faults that have followed this work from one node to another."""


@dataclass(frozen=True)
class Decision:
    action: Action
    active: Sequence[str] = ()
    """For the next attempt, in rank order."""
    exclude: Sequence[str] = ()
    strike: Sequence[str] = ()
    suspect: Sequence[str] = ()
    """Nodes against which the evidence is worth two strikes."""
    clear: Sequence[str] = ()
    """Nodes whose strikes from this work proved to be software's fault."""
    reason: str = ""
    short_of_nodes: bool = False
    """It stops only for that, so another job could go on."""
    pause_seconds: float = 0.0
    """Before the next attempt."""


def decide(settings: Settings, verdict: Verdict, situation: Situation) -> Decision:
    decision = _blame(settings, verdict, situation)
    if reason := _reason_to_stop(settings, verdict, situation, decision):
        worth_moving = _may_be_the_nodes(verdict, situation, decision)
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
    if decision.action == "replay" and not decision.exclude:
        active = _moved([*active, *situation.spares], verdict.nodes, len(active))
    elif decision.action == "restart" and decision.exclude:
        decision = replace(
            decision, action="shrink" if len(active) < len(situation.active) else "swap"
        )
    elif verdict.planned and len(active) > len(situation.active):
        decision = replace(decision, action="grow")
    if verdict.cause in _OUTAGES and not decision.exclude and situation.stalls:
        pause = min(
            _FIRST_PAUSE_SECONDS * 2 ** min(situation.stalls - 1, 8), _LONGEST_PAUSE_SECONDS
        )
        decision = replace(decision, pause_seconds=pause, reason=f"waiting {duration(pause)} first")
    return replace(decision, active=active)


def arrange(
    settings: Settings, active: Sequence[str], gone: Collection[str], spares: Sequence[str]
) -> list[str] | None:
    """Each spare takes a gone node's place, so that no other rank moves. None if too few."""
    cluster, parallel = settings.cluster, settings.parallel
    free = [node for node in spares if node not in gone]
    places = [node if node not in gone else free.pop(0) if free else None for node in active]
    available = [node for node in places if node] + free
    for count in range(min(len(available), cluster.nodes), cluster.fewest_nodes - 1, -1):
        if count * cluster.ranks_per_node % parallel.replica_ranks == 0:
            return available[:count]
    return None


def may_swap(settings: Settings, verdict: Verdict, situation: Situation) -> bool:
    """Whether to replace an ailing node now. Slowness that followed its rank here is software."""
    if verdict.cause == "node_lost":  # the site wants it back, which is worth shrinking for
        return arrange(settings, situation.active, verdict.nodes, situation.spares) is not None
    room = _within_cap(settings, situation, len(verdict.nodes))
    return (
        room
        and len(situation.spares) >= len(verdict.nodes)
        and not _has_followed(verdict, situation)
    )


def may_grow(settings: Settings, active: Sequence[str], spares: Sequence[str]) -> bool:
    return len(arrange(settings, active, [], spares) or ()) > len(active)


def _blame(settings: Settings, verdict: Verdict, situation: Situation) -> Decision:
    action: Action = "restart"
    if verdict.cause == "numerics" and not verdict.final:
        if replayed := _replayed(situation):
            return _after_replay(settings, verdict, situation, replayed)
        action = "replay"
    if verdict.blame == "outage":
        reason = "left out while this lasts, and not blamed"
        return Decision(action, exclude=verdict.nodes, reason=reason)
    if verdict.blame == "hardware":
        # Slowness may be the rank's own, which shows only when another node has it.
        is_slow = verdict.cause == "straggler" and not verdict.by_health_check
        return Decision(action, exclude=verdict.nodes, suspect=verdict.nodes if is_slow else ())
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


def _replayed(situation: Situation) -> Incident | None:
    """The last incident, if it was a NaN that this attempt has met again."""
    last = situation.incidents[-1] if situation.incidents else None
    if not last or last.cause != "numerics" or last.action in ("skip_batch", "stop"):
        return None
    if situation.is_script and last.step is not None:
        # It may have saved the step that the NaN spoiled, and then fails one step later.
        return last if situation.step <= last.step + 1 or situation.stalls else None
    return last if last.step == situation.step else None


def _after_replay(
    settings: Settings, verdict: Verdict, situation: Situation, replayed: Incident
) -> Decision:
    reason = f"step {situation.step} is not finite in a replay either"
    if situation.is_script:  # only the script itself could skip a batch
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


def _has_followed(verdict: Verdict, situation: Situation) -> bool:
    """Whether this rank had the same trouble on another node, even if that has been cleared."""
    return bool(left_behind(verdict, None, situation.strikes)) or any(
        verdict.rank is not None
        and (incident.cause, incident.rank) == (verdict.cause, verdict.rank)
        and incident.suspect not in verdict.nodes
        for incident in situation.incidents
    )


def _within_cap(settings: Settings, situation: Situation, more: int) -> bool:
    cap = settings.recovery.max_exclusions
    return cap is None or situation.exclusions + more <= cap


def _reason_to_stop(
    settings: Settings, verdict: Verdict, situation: Situation, decision: Decision
) -> str:
    if decision.action == "stop":
        return decision.reason
    if verdict.final:
        return verdict.evidence[0]
    if verdict.cause in _NEEDS_A_PERSON and (often := _keeps_recurring(verdict, situation)):
        return f"{verdict.cause} {often}, which another restart would not mend"
    stalled = situation.incidents[-situation.stalls :] if situation.stalls else ()
    waited = situation.now - stalled[0].t if stalled else 0.0
    # A network that has never carried a step is more likely set up wrongly than down.
    was_working = verdict.cause == "storage" or situation.step > 1
    is_outage = verdict.cause in _OUTAGES and was_working and not decision.exclude
    patient = is_outage and waited < settings.watchdog.storage_seconds
    if situation.stalls > settings.recovery.max_restarts and not patient:
        return (
            f"{plural(situation.stalls, 'attempt')} in a row reached no new step "
            f"(recovery.max_restarts={settings.recovery.max_restarts})"
        )
    is_capped = verdict.cause != "node_lost" and verdict.blame != "outage"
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


def _keeps_recurring(verdict: Verdict, situation: Situation) -> str:
    """Says how often the same error has come, if another restart would only meet it again."""

    def is_same(incident: Incident) -> bool:
        lines = map(_without_numbers, incident.evidence)
        return incident.cause == verdict.cause and _without_numbers(verdict.evidence[-1]) in lines

    before = situation.incidents[-2:]
    if not before or before[-1].cause != verdict.cause:
        return ""
    if situation.stalls and (before[-1].step == situation.step or is_same(before[-1])):
        return "twice in a row"
    soon = situation.now - before[0].t < _SAME_TROUBLE_SECONDS
    return "three times in an hour" if soon and sum(map(is_same, before)) == 2 else ""


def _without_numbers(line: str) -> str:
    return re.sub(r"\d+", "", line)


def _moved(nodes: Sequence[str], suspects: Collection[str], count: int) -> list[str]:
    """A replay on other GPUs tells a bad GPU from a bad batch. A lone node yields to a spare."""
    order = list(nodes[: max(count, 2)])
    for index in [order.index(node) for node in suspects if node in order]:
        other = (index + 1) % len(order)
        order[index], order[other] = order[other], order[index]
    return order[:count]
