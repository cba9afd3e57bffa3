"""Carries out the rule for blame (`policy.blame`), between this job's nodes and their history.

What singles a node out is recorded, so that later jobs avoid the node. What earlier jobs have
recorded leaves nodes out of this one.
"""

from collections.abc import Iterable

from ..health.findings import UNKILLABLE
from ..policy.rules import Decision
from ..policy.verdict import Interruption, PlannedRestart, Verdict
from .nodes import NodePool, NodeStatus

# These say more about what else runs on a node than about the node. "none" is a person's wish,
# and a finding of "node_lost" is the site's.
_UNRECORDED_CAUSES = ("storage", "gpu_oom", "none", "node_lost")


async def apply_history(pool: NodePool) -> None:
    """Reads the node history, and leaves out the nodes that it excludes or suspects."""
    await pool.records.load()
    known = pool.exclusions()
    reason = f"by the history in {pool.records.folder}; see `outlast nodes`"
    for node in sorted(known.nodes.intersection(pool.names)):
        pool.exclude(node, reason, NodeStatus.BY_HISTORY)
        if node in known.avoided:
            pool.exclude(node, reason, NodeStatus.RESERVE)


def identify_hardware(pool: NodePool, nodes: Iterable[str]) -> None:
    """Records the GPUs of nodes with a past, which voids it if the machine is a new one."""
    records = pool.records
    for node in sorted(records.with_a_past().intersection(nodes)):
        if (seen := records.new("seen", node, "none", ())).gpus:
            records.add(seen)
    _readmit_cleared(pool, "its GPUs have been replaced since the history excluded it")


def record_passed_checks(pool: NodePool, nodes: list[str]) -> None:
    """Records a clean check for those of the nodes whose exclusions have expired."""
    if not nodes:
        return
    for node in pool.records.in_state("expired").intersection(nodes):
        if not pool.findings.of(node):
            pool.records.add(pool.records.new("pass", node, "none", ()))


def ailing_nodes(pool: NodePool) -> list[PlannedRestart]:
    """Gives a swap for each active node that the site wants back, or that a finding singles out."""
    swaps = []
    for node in sorted(set(pool.findings.nodes).intersection(pool.active)):
        wanted_back = [each for each in pool.findings.of(node) if each.cause == "node_lost"]
        if findings := wanted_back or pool.findings.own(node):
            first = findings[0]
            swaps.append(PlannedRestart(first.message, first.cause, node, by_health_check=True))
    return swaps


def apply_decision(
    pool: NodePool, decision: Decision, why: Interruption, step: int, injected: bool
) -> None:
    """Strikes, excludes and clears nodes as decided, and chooses the next attempt's.

    What comes from an `injected` fault counts only within this job.
    """
    records = pool.records
    records.note_failure(why.cause)
    if why.cause == "storage":  # ranks stuck in its I/O say nothing about their nodes
        for node in pool.findings.nodes:
            pool.findings.clear(node, lambda finding: finding.check == UNKILLABLE)
    for node in decision.strike:
        records.strike("strike", node, why, step, injected)
    for node in decision.suspect:
        records.strike("suspect", node, why, step, injected)
    for node in decision.exclude:
        _exclude(pool, node, decision, why, injected)
    for node in decision.clear:
        records.clear(node, why.cause, step, decision.reason, injected)
    _readmit_cleared(pool, decision.reason)
    pool.activate(decision.active)
    review_findings(pool)


def review_findings(pool: NodePool) -> None:
    """Records the nodes that their findings single out, and drains those that are left out."""
    findings, records = pool.findings, pool.records
    for node in sorted(set(findings.nodes) - pool.having(NodeStatus.BLAMED)):
        if not pool.is_present(node):  # nothing can say whether these have passed
            findings.clear(node, lambda finding: finding.may_pass)
        own = [each for each in findings.own(node) if each.cause not in _UNRECORDED_CAUSES]
        is_about_to_halt = node in pool.active and bool(findings.lasting(node))
        if not own or is_about_to_halt:
            continue
        worst = max(own, key=lambda finding: finding.severity == "exclude")
        findings.mark_blamed(node)
        exclusion = records.note_finding(node, worst)
        if pool.is_excluded(node) or (worst.severity == "exclude" and node not in pool.active):
            pool.exclude(node, worst.message, NodeStatus.BLAMED)
            records.drain(exclusion)
    records.drain_lasting_losses()


def review_suspects(pool: NodePool) -> None:
    """Excludes the suspects without which the work has run well, and frees those that are clear."""
    for record in pool.records.confirm_suspects(pool.active):
        if record.node in pool.names:
            pool.exclude(record.node, record.evidence[-1], NodeStatus.BY_HISTORY)
    _readmit_cleared(pool, "what counted against it has run out")


def clear_if_it_followed(pool: NodePool, swap: PlannedRestart) -> None:
    """Clears the nodes that were swapped for a rank's slowness, once the rank is slow elsewhere."""
    reason = f"the slowness followed rank {swap.rank} to another node, so it is software's"
    pool.records.note_failure(swap.cause)
    for node in pool.records.left_behind(swap):
        pool.records.clear(node, swap.cause, None, reason, injected=False)
    _readmit_cleared(pool, reason)


def _exclude(
    pool: NodePool, node: str, decision: Decision, why: Interruption, injected: bool
) -> None:
    has_cause = isinstance(why, Verdict) or why.cause != "none"
    reason = decision.reason or (why.cause if has_cause else why.evidence[0])
    is_outage = isinstance(why, Verdict) and why.blame == "outage"
    if node in decision.strike or node in decision.suspect:
        pool.exclude(node, reason, NodeStatus.BY_HISTORY)
    elif why.cause == "node_lost":
        pool.exclude(node, reason)
        pool.record_loss(node, why.evidence, injected)
    elif is_outage or why.by_health_check:
        pool.exclude(node, reason, NodeStatus.UNBLAMED)  # until `review_findings` blames it
    else:
        pool.exclude(node, reason)
        if why.cause not in _UNRECORDED_CAUSES:
            record = pool.records.new("exclude", node, why.cause, why.evidence)
            pool.records.add(record, lasting=not injected)
            pool.records.drain(record)


def _readmit_cleared(pool: NodePool, reason: str) -> None:
    """Takes back the nodes that the history had left out, and no longer holds anything against."""
    if nodes := set(filter(pool.is_present, pool.having(NodeStatus.BY_HISTORY))):
        for node in sorted(nodes - pool.records.in_state("suspect", "excluded")):
            if not pool.findings.of(node):
                pool.readmit(node, reason)
