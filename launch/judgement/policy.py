"""What to do about a verdict: which nodes to blame, which to train on, and when to give up."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from ...run.journal.events import Action, Incident
from ...run.settings import Settings
from ...run.units import duration, plural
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


@dataclass(frozen=True)
class Decision:
    action: Action
    active: Sequence[str] = ()
    """For the next attempt, in rank order."""
    exclude: Sequence[str] = ()
    strike: Sequence[str] = ()
    clear: Sequence[str] = ()
    """Nodes whose strikes in this run proved to be software's fault."""
    reason: str = ""
    short_of_nodes: bool = False
    """It stops only for that, so another job could go on."""
    pause_seconds: float = 0.0
    """Before the next attempt."""


def decide(settings: Settings, verdict: Verdict, situation: Situation) -> Decision:
    decision = _blame(settings, verdict, situation)
    if reason := _reason_to_stop(settings, verdict, situation, decision):
        return replace(decision, action="stop", reason=reason)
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
        and not _left_behind(verdict, situation)
    )


def may_grow(settings: Settings, active: Sequence[str], spares: Sequence[str]) -> bool:
    return len(arrange(settings, active, [], spares) or ()) > len(active)


def _blame(settings: Settings, verdict: Verdict, situation: Situation) -> Decision:
    last = situation.incidents[-1] if situation.incidents else None
    action: Action = "restart"
    if verdict.cause == "numerics" and not verdict.final:
        # A script may have saved the weights that the NaN spoiled, and then fails one step later.
        is_stuck = situation.is_script and situation.stalls > 0
        if not (last and last.action == "replay" and (last.step == situation.step or is_stuck)):
            action = "replay"
        elif situation.is_script:  # only the script itself could skip a batch
            return Decision(
                "stop", reason=f"step {situation.step} is not finite in a replay either"
            )
        elif verdict.nodes == (last.suspect,) and verdict.rank != last.rank:
            reason = "it recurred on the same node, which had other ranks' work this time"
            return Decision("restart", exclude=verdict.nodes, reason=reason)
        else:
            action = "skip_batch" if settings.numerics.on_nan == "skip" else "stop"
            reason = f"step {situation.step} is not finite in a replay either"
            if action == "stop":
                reason += ". Set numerics.on_nan=skip to go on without its batch"
            return Decision(action, clear=[last.suspect] if last.suspect else [], reason=reason)
    if verdict.blame == "hardware":
        return Decision(action, exclude=verdict.nodes)
    if verdict.blame == "none":
        return Decision(action)
    if verdict.cause != "numerics" and (earlier := _left_behind(verdict, situation)):
        reason = f"the fault followed rank {verdict.rank} to another node, so it is software's"
        return Decision(action, clear=earlier, reason=reason)
    again = [node for node in verdict.nodes if node in situation.struck]
    if not again:
        return Decision(action, strike=verdict.nodes)
    # Strikes are weak evidence: not worth ending the run for.
    replaceable = arrange(settings, situation.active, again, situation.spares) is not None
    if replaceable and _within_cap(settings, situation, len(again)):
        return Decision(action, exclude=again, strike=again, reason="a second strike")
    return Decision(action, strike=again, reason="a second strike, but the node cannot be spared")


def _left_behind(verdict: Verdict, situation: Situation) -> list[str]:
    """Other nodes that this rank has had the same trouble on."""
    return sorted(
        {
            incident.suspect
            for incident in situation.incidents
            if verdict.rank is not None
            and (incident.cause, incident.rank) == (verdict.cause, verdict.rank)
            and incident.suspect
            and incident.suspect not in verdict.nodes
        }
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
    if verdict.cause in _NEEDS_A_PERSON and situation.incidents:
        last = situation.incidents[-1]
        soon = situation.now - last.t < _SAME_TROUBLE_SECONDS or situation.step == last.step
        if last.cause == verdict.cause and soon:
            return f"{verdict.cause} twice in a row, which another restart would not mend"
    stalled = situation.incidents[-situation.stalls :] if situation.stalls else ()
    waited = situation.now - stalled[0].t if stalled else 0.0
    patient = verdict.cause == "storage" and waited < settings.watchdog.storage_seconds
    if situation.stalls > settings.recovery.max_restarts and not patient:
        return (
            f"{plural(situation.stalls, 'attempt')} in a row reached no new step "
            f"(recovery.max_restarts={settings.recovery.max_restarts})"
        )
    if verdict.cause != "node_lost" and not _within_cap(settings, situation, len(decision.exclude)):
        return (
            f"more nodes are unfit than recovery.max_exclusions={settings.recovery.max_exclusions}"
        )
    return ""


def _moved(nodes: Sequence[str], suspects: Collection[str], count: int) -> list[str]:
    """A replay on other GPUs tells a bad GPU from a bad batch. A lone node yields to a spare."""
    order = list(nodes[: max(count, 2)])
    for index in [order.index(node) for node in suspects if node in order]:
        other = (index + 1) % len(order)
        order[index], order[other] = order[other], order[index]
    return order[:count]
