"""Checks nodes, and checks them again, to tell a fault that passes from one that stays."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from ...run.text import duration
from .. import protocol as wire
from ..health.findings import DATA, HealthFinding
from ..health.monitor import longest_check_seconds
from ..policy.blame import is_shared
from ..policy.deaths import judge_findings
from ..policy.verdict import Interruption, PlannedRestart, Verdict
from ..topology.hostlist import compress
from .context import Context
from .fabric import find_bad_link
from .nodes import NodePool

_CHECKS_PER_WAIT = 16
# A run that has trained, and can go on only with the nodes of an outage, would rather not queue.
_LONGER_TO_KEEP_THE_JOB = 8


async def check_health(context: Context, pool: NodePool, nodes: list[str], thorough: bool) -> bool:
    """Gives whether all of them answered. Their ports are then compared with their peers'."""

    async def check(node: str) -> bool:
        lacks_data = any(finding.check == DATA for finding in pool.findings.of(node))
        request = wire.CheckHealth(thorough, context.data_files if lacks_data else [])
        # Noted at once, since a later poll may clear a finding while slower nodes are awaited.
        for reply in (await _ask(context, [node], request)).values():
            pool.note_check(node, reply.findings)
            pool.findings.note_ports(node, reply.port_rates, anew=thorough)
            return True
        return False

    answered = await asyncio.gather(*map(check, nodes))
    for node, finding in pool.findings.compare_ports().items():
        if node in context.connections.connected:
            pool.note(node, [finding])
    pool.passed_check([node for node, did in zip(nodes, answered, strict=True) if did])
    return all(answered)


async def sort_out(context: Context, pool: NodePool) -> None:
    """After a job's first check: makes as many nodes fit as it can, and leaves out the rest."""
    wanted = context.settings.cluster.nodes
    while reserves := pool.use_reserves(wanted):
        await check_health(context, pool, reserves, thorough=True)
    pool.findings.note_all_polled()
    pool.drop_unfit_spares()
    await wait_for_recovery(context, pool, wanted)
    pool.review()


async def wait_for_recovery(context: Context, pool: NodePool, wanted: int) -> None:
    """Checks the nodes whose findings may pass, until `wanted` nodes are fit or the time is up."""
    began, announced = context.journal.now(), False
    while len(pool.fit) < wanted and (nodes := pool.recovering):
        patience = _patience(context, pool, nodes)
        if context.journal.now() - began >= patience:
            return
        if not announced:
            message = pool.findings.fatal(nodes[0])[0].message
            waiting = f"waiting up to {duration(patience)} for {compress(nodes)} to recover"
            context.warn(f"{waiting}, which blames no node: {message}")
            announced = True
        if await context.changes.until(lambda: context.stop != "no", _check_seconds(context)):
            return
        await check_health(context, pool, pool.recovering, thorough=False)


async def watch_idle_nodes(context: Context, pool: NodePool) -> None:
    """Runs beside training, so that nodes that were left out come back, or are blamed."""
    while True:
        await asyncio.sleep(_check_seconds(context))
        if context.journal.state.state == "training":
            await review_idle_nodes(context, pool)


async def review_idle_nodes(context: Context, pool: NodePool) -> None:
    idle = [node for node in pool.recovering if node not in pool.active]
    await check_health(context, pool, idle, thorough=False)
    pool.review()
    if context.journal.state.state == "training":
        pool.close_trials()


async def investigate(context: Context, pool: NodePool, verdict: Interruption) -> Interruption:
    """Gives the verdict as it stands once the nodes have been compared, and had time to recover."""
    pool.findings.note_all_polled()  # as their ranks were halted
    if isinstance(verdict, PlannedRestart):
        return verdict
    if verdict.cause == "user_error" and context.data_files:
        verdict = await _find_nodes_without_data(context, pool) or verdict
    if verdict.by_health_check:
        await wait_for_recovery(context, pool, len(pool.active))
        return _judge_again(context, pool, verdict)
    others = pool.findings.recent_network_trouble().intersection(pool.active)
    may_be_the_network = verdict.blame == "strike" and verdict.cause != "numerics"
    if may_be_the_network and (others := others.difference(verdict.nodes)):
        why = f"no node is blamed, since the network has just failed on {compress(sorted(others))}"
        verdict = replace(verdict, nodes=(), blame="none", evidence=(*verdict.evidence, why))
    if verdict.test_fabric:
        return await _test_fabric(context, pool, verdict)
    return verdict


def _judge_again(context: Context, pool: NodePool, verdict: Verdict) -> Verdict:
    unfit = tuple(node for node in pool.active if pool.findings.fatal(node))
    if not unfit:
        evidence = (*verdict.evidence, "it has passed, so no node is blamed")
        return replace(verdict, rank=None, nodes=(), blame="none", evidence=evidence)
    if context.stop != "no" and not any(map(pool.findings.lasting, unfit)):
        return replace(verdict, rank=None, nodes=(), blame="none")
    own = all(map(pool.findings.own, unfit))
    return replace(verdict, nodes=unfit, blame="hardware" if own else "outage")


async def _test_fabric(context: Context, pool: NodePool, suspicion: Verdict) -> Verdict:
    """Several nodes that fail their pair tests have lost a switch, which is waited for."""
    deadline = context.journal.now() + context.settings.recovery.outage_seconds
    while True:
        verdict = await find_bad_link(context, suspicion, [*pool.active, *pool.spares])
        if not is_shared(verdict.cause, len(verdict.nodes)):
            return verdict
        replaceable = len(set(pool.fit).difference(verdict.nodes)) >= len(pool.active)
        if replaceable or context.journal.now() >= deadline:
            return replace(verdict, blame="outage")
        if await context.changes.until(lambda: context.stop != "no", _check_seconds(context)):
            return suspicion


async def _find_nodes_without_data(context: Context, pool: NodePool) -> Verdict | None:
    """Data that is missing on only some nodes is their lost mount, and not the user's mistake."""
    replies = await _ask(context, pool.fit, wire.CheckHealth(False, context.data_files))
    missing: dict[str, list[HealthFinding]] = {
        node: [finding for finding in reply.findings if finding.check == DATA]
        for node, reply in replies.items()
    }
    if all(missing.values()):
        return None
    for node, findings in missing.items():
        pool.note(node, findings)
    return judge_findings({node: missing.get(node, []) for node in pool.active})


async def _ask(
    context: Context, nodes: Sequence[str], check: wire.CheckHealth
) -> dict[str, wire.HealthReport]:
    patience = longest_check_seconds(context.settings.health)
    return await context.connections.ask(dict.fromkeys(nodes, check), wire.HealthReport, patience)


def _patience(context: Context, pool: NodePool, recovering: Sequence[str]) -> float:
    settings = context.settings
    is_stuck = len(pool.fit) < settings.cluster.fewest_nodes
    keeps_job = is_stuck and len(recovering) > 1 and context.journal.state.attempt > 0
    return settings.recovery.outage_seconds * (_LONGER_TO_KEEP_THE_JOB if keeps_job else 1)


def _check_seconds(context: Context) -> float:
    return context.settings.recovery.outage_seconds / _CHECKS_PER_WAIT
