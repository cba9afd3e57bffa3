"""Checks nodes, and checks them again, to tell a fault that passes from one that stays."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

from ...run.text import duration
from .. import protocol as wire
from ..health.findings import DATA
from ..health.monitor import longest_check_seconds
from ..health.pair_test import PairResult, PairTrial, both_passed, culprits, next_round
from ..policy.blame import is_shared
from ..policy.deaths import judge_findings
from ..policy.verdict import Interruption, PlannedRestart, Verdict
from ..topology.hostlist import compress
from . import clock
from .connections import AgentConnections
from .node_blame import record_passed_checks, review_findings, review_suspects
from .nodes import NodePool
from .services import Services
from .shutdown import GracefulShutdown

_CHECKS_PER_WAIT = 16
# A run that has trained, and can go on only with the nodes of an outage, would rather not queue.
_LONGER_TO_KEEP_THE_JOB = 8
# With fewer, a failed pair cannot say which of the two is at fault.
_FEWEST_NODES_FOR_PAIRS = 3


@dataclass(frozen=True)
class NodeChecks:
    """Has the agents check their nodes: at the start, beside training, and after a failure."""

    services: Services
    connections: AgentConnections
    shutdown: GracefulShutdown
    pool: NodePool
    data_files: list[str]

    async def check(self, nodes: list[str], *, thorough: bool) -> bool:
        """Checks the nodes, compares their ports with their peers', and gives if all answered."""
        pool = self.pool
        answered = await asyncio.gather(*(self._check_one(node, thorough) for node in nodes))
        for node, finding in pool.findings.compare_ports().items():
            if self.connections.is_connected(node):
                pool.note_findings(node, [finding])
        record_passed_checks(pool, [n for n, did in zip(nodes, answered, strict=True) if did])
        return all(answered)

    async def gather_fit_nodes(self) -> None:
        """After a job's first check, makes as many nodes fit as it can, and leaves out the rest."""
        pool, wanted = self.pool, self.services.settings.cluster.nodes
        while reserves := pool.use_reserves(wanted):
            await self.check(reserves, thorough=True)
        pool.findings.note_all_polled()
        pool.drop_unfit_spares()
        await self._wait_for_recovery(wanted)
        review_findings(pool)

    async def watch_idle_nodes(self) -> NoReturn:
        """Runs beside training, so that nodes that were left out come back, or are blamed."""
        while True:
            await asyncio.sleep(self._check_seconds)
            if self.services.state.state == "training":
                await self.review_idle_nodes()

    async def review_idle_nodes(self) -> None:
        pool = self.pool
        await self.check([n for n in pool.recovering if n not in pool.active], thorough=False)
        review_findings(pool)
        if self.services.state.state == "training":
            review_suspects(pool)

    async def investigate(self, why: Interruption) -> Interruption:
        """Gives the verdict as it stands once the nodes have been compared, and could recover."""
        pool = self.pool
        pool.findings.note_all_polled()  # as their ranks were halted
        if isinstance(why, PlannedRestart):
            return why
        verdict = why
        if verdict.cause == "user_error" and self.data_files:
            verdict = await self._find_nodes_without_data() or verdict
        if verdict.by_health_check:
            await self._wait_for_recovery(len(pool.active))
            return self._judge_again(verdict)
        verdict = self._excuse_if_the_network_failed(verdict)
        return await self._test_fabric(verdict) if verdict.test_fabric else verdict

    @property
    def _check_seconds(self) -> float:
        return self.services.settings.recovery.outage_seconds / _CHECKS_PER_WAIT

    async def _check_one(self, node: str, thorough: bool) -> bool:
        """Notes the result at once, since a later poll may clear it while others are awaited."""
        lacks_data = any(finding.check == DATA for finding in self.pool.findings.of(node))
        request = wire.CheckHealth(thorough, self.data_files if lacks_data else [])
        reply = (await self._ask([node], request)).get(node)
        if reply is None:
            return False
        self.pool.note_check(node, reply.findings)
        self.pool.findings.note_ports(node, reply.port_rates, anew=thorough)
        return True

    async def _ask(
        self, nodes: Sequence[str], check: wire.CheckHealth
    ) -> dict[str, wire.HealthReport]:
        timeout = longest_check_seconds(self.services.settings.health)
        return await self.connections.ask(dict.fromkeys(nodes, check), wire.HealthReport, timeout)

    async def _wait_for_recovery(self, wanted: int) -> None:
        """Checks the nodes whose findings may pass, until `wanted` are fit or the time is up."""
        pool, began, announced = self.pool, clock.monotonic(), False
        while len(pool.fit) < wanted and (nodes := pool.recovering):
            timeout = self._recovery_seconds(nodes)
            if clock.monotonic() - began >= timeout:
                return
            if not announced:
                message = pool.findings.fatal(nodes[0])[0].message
                waiting = f"waiting up to {duration(timeout)} for {compress(nodes)} to recover"
                self.services.warn(f"{waiting}, which blames no node: {message}")
                announced = True
            if await self.shutdown.stops_within(self._check_seconds):
                return
            await self.check(pool.recovering, thorough=False)

    def _recovery_seconds(self, recovering: Sequence[str]) -> float:
        settings = self.services.settings
        is_stuck = len(self.pool.fit) < settings.cluster.fewest_nodes
        if is_stuck and len(recovering) > 1 and self.services.state.attempt > 0:
            return settings.recovery.outage_seconds * _LONGER_TO_KEEP_THE_JOB
        return settings.recovery.outage_seconds

    def _judge_again(self, verdict: Verdict) -> Verdict:
        """Revises a verdict that rests on findings, by those that still stand."""
        findings = self.pool.findings
        unfit = tuple(node for node in self.pool.active if findings.fatal(node))
        if not unfit:
            evidence = (*verdict.evidence, "it has passed, so no node is blamed")
            return replace(verdict, rank=None, nodes=(), blame="none", evidence=evidence)
        if self.shutdown.is_stopping and not any(map(findings.lasting, unfit)):
            return replace(verdict, rank=None, nodes=(), blame="none")
        own = all(map(findings.own, unfit))
        return replace(verdict, nodes=unfit, blame="hardware" if own else "outage")

    def _excuse_if_the_network_failed(self, verdict: Verdict) -> Verdict:
        """Withdraws a strike for a crash or hang that another node's link may have caused."""
        troubled = self.pool.findings.recent_network_trouble().intersection(self.pool.active)
        others = sorted(troubled.difference(verdict.nodes))
        if verdict.blame != "strike" or verdict.cause == "numerics" or not others:
            return verdict
        why = f"no node is blamed, since the network has just failed on {compress(others)}"
        return replace(verdict, nodes=(), blame="none", evidence=(*verdict.evidence, why))

    async def _find_nodes_without_data(self) -> Verdict | None:
        """Blames a lost mount, and not the user, for data that only some nodes lack."""
        pool = self.pool
        replies = await self._ask(pool.fit, wire.CheckHealth(False, self.data_files))
        missing = {
            node: [finding for finding in reply.findings if finding.check == DATA]
            for node, reply in replies.items()
        }
        if all(missing.values()):
            return None
        for node, findings in missing.items():
            pool.note_findings(node, findings)
        return judge_findings({node: missing.get(node, []) for node in pool.active})

    async def _test_fabric(self, suspicion: Verdict) -> Verdict:
        """Tests the nodes in pairs. Several that fail have lost a switch, which is waited for."""
        pool = self.pool
        deadline = clock.monotonic() + self.services.settings.recovery.outage_seconds
        while True:
            verdict = await self._find_bad_link(suspicion, [*pool.active, *pool.spares])
            if not is_shared(verdict.cause, len(verdict.nodes)):
                return verdict
            replaceable = len(set(pool.fit).difference(verdict.nodes)) >= len(pool.active)
            if replaceable or clock.monotonic() >= deadline:
                return replace(verdict, blame="outage")
            if await self.shutdown.stops_within(self._check_seconds):
                return suspicion

    async def _find_bad_link(self, verdict: Verdict, nodes: Sequence[str]) -> Verdict:
        if len(nodes) < _FEWEST_NODES_FOR_PAIRS:
            return verdict
        self.services.inform(f"the network is suspected, so {len(nodes)} nodes are tested in pairs")
        rounds: list[list[PairTrial]] = []
        while not self.shutdown.is_stopping and (pairs := next_round(nodes, rounds)):
            rounds.append(await asyncio.gather(*(self.test_pair(*pair) for pair in pairs)))
        found = culprits(nodes, rounds)
        if not found:
            return replace(verdict, evidence=(*verdict.evidence, "pair tests named no node"))
        return replace(
            verdict,
            cause="interconnect",
            rank=verdict.rank if verdict.suspect in found else None,
            nodes=tuple(found),
            blame="hardware",
            evidence=(*verdict.evidence, *(f"{node} {why}" for node, why in found.items())),
        )

    async def test_pair(self, first: str, second: str) -> PairTrial:
        """Has two nodes that do not train all-reduce with each other."""
        ask = self.connections.ask
        offers = await ask({first: wire.ChoosePairTestAddress()}, wire.PairTestAddress)
        halves = {
            node: wire.RunPairTest(offer.address, rank)
            for offer in offers.values()
            for rank, node in enumerate((first, second))
        }
        replies = await ask(halves, wire.PairTestResult)
        results = [PairResult(reply.passed, reply.detail) for reply in replies.values()]
        passed = both_passed(*results) if len(results) == 2 else None
        rate = min(reply.rate for reply in replies.values()) if passed else 0.0
        return PairTrial(first, second, passed, rate)
