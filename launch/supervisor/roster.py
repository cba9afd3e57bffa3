"""Which nodes train, which wait and which are out, and what their checks found."""

import re
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from msgspec.structs import asdict

from ...run.causes import Cause
from ...run.journal import events as ev
from .. import history
from ..health.findings import UNKILLABLE, Finding, Reading, Severity
from ..history.records import Kind
from ..judgement.policy import Decision
from ..judgement.verdict import Verdict
from ..scheduler import Exclusions
from ..topology.hostlist import compress
from .context import Context
from .node_records import NodeRecords

# These say more about what else runs on a node than about the node. "none" is a person's wish.
_PASSING_CAUSES = ("storage", "gpu_oom", "none")
# Readings then add at most 100 MB a month to the journal, however many nodes there are.
_SECONDS_PER_READING = 5.0


class Roster:
    def __init__(self, context: Context, nodes: Sequence[str], folder: Path | None) -> None:
        self._context, self._nodes, self._records = context, nodes, NodeRecords(context, folder)
        self.active: list[str] = []
        self.findings: dict[str, list[Finding]] = defaultdict(list)
        """Standing reasons to swap or exclude."""
        self.rehearsed: set[str] = set()
        """Nodes that a rehearsed fault has been aimed at."""
        self.merely_lost: set[str] = set()
        """Excluded for no more than that their agents went."""
        self.evicted: set[str] = set()
        self._drained: dict[str, Finding] = {}
        self._site_wide_drain = False
        self._first_order: list[str] = []
        self._readings: dict[str, dict[str, float | None]] = {}
        self._readings_written_at = time.monotonic()
        self._excluded_on_strikes: set[str] = set()

    @property
    def excluded(self) -> set[str]:
        return self._context.journal.state.excluded

    @property
    def spares(self) -> list[str]:
        """Those with nothing against them first."""
        taken, connected = {*self.active, *self.excluded}, self._context.fleet.nodes
        free = [node for node in self._nodes if node in connected and node not in taken]
        return sorted(free, key=lambda node: bool(self.findings.get(node)))

    @property
    def sound_spares(self) -> list[str]:
        return [node for node in self.spares if not self.findings.get(node)]

    def begin(self, active: list[str]) -> None:
        self.active = active
        self._first_order = [*active, *self.spares]

    def named(self, name: str) -> str:
        """A rehearsed fault's node0, node1, … also stand for real nodes, in their first order."""
        match = re.fullmatch(r"node(\d+)", name)
        if name in self._nodes or not match or int(match[1]) >= len(self._first_order):
            return name
        return self._first_order[int(match[1])]

    def in_state(self, *states: str) -> set[str]:
        found = history.standings(self._records.known, time.time())
        return {node for node, standing in found.items() if standing.state in states}

    def exclusions(self) -> Exclusions:
        return Exclusions.of(self._records.known, time.time())

    def was_lost_since(self, node: str, when: float) -> bool:
        return any(
            r.node == node and r.cause == "node_lost" and r.time > when for r in self._records.known
        )

    async def recall(self) -> None:
        """Leaves out the nodes that earlier runs excluded."""
        await self._records.recall()
        known, wanted = self.exclusions(), self._context.settings.cluster.nodes
        out = set(self._nodes) & known.nodes
        short = len(self._nodes) - len(out) < wanted
        if short and self._context.scheduler.job and (lost := sorted(out & known.lost)):
            out.difference_update(lost)
            self._context.warn(
                f"history excludes {compress(lost)} only for going silent, and this job has too "
                "few other nodes: those that pass their checks are used"
            )
        for node in sorted(out):
            self.exclude(node, f"by the history in {self._records.folder}; see `outlast nodes`")

    def passed_check(self, nodes: Sequence[str]) -> None:
        for node in self.in_state("expired").intersection(nodes):
            if not self.findings.get(node):
                self._record("pass", node, "none", (), rehearsed=False)

    def note(self, node: str, findings: Sequence[Finding]) -> None:
        for finding in findings:
            if finding not in self.findings[node]:
                self._context.warn(finding.message, node)
                if finding.severity != "warning":
                    self.findings[node].append(finding)
                    self._context.changes.announce()

    def note_evicted(self, nodes: Iterable[str]) -> None:
        for node in nodes:
            self.evicted.add(node)
            # A script's ranks are not asked to wait for a step boundary.
            severity: Severity = "exclude" if self._context.script else "swap"
            message = "it got SIGTERM while the job goes on, so it is being shut down"
            self.note(node, [Finding("evicted", severity, "node_lost", None, message)])

    def note_drained(self, reasons: Mapping[str, str], of: int) -> None:
        """A drain lets running jobs finish, and one of most nodes says nothing about any."""
        site_wide = len(reasons) > max(of / 2, 1)
        if site_wide and not self._site_wide_drain:
            why = f"{len(reasons)} of the job's {of} nodes ({next(iter(reasons.values()))})"
            self._context.warn(f"the site is draining {why}, so the run uses them while they last")
        self._site_wide_drain = site_wide
        if site_wide:
            reasons = {}
        for node in reasons.keys() - self._drained.keys():
            message = f"the site is draining it: {reasons[node]}"
            self._drained[node] = Finding("drained", "swap", "node_lost", None, message)
            self.note(node, [self._drained[node]])
        for node in self._drained.keys() - reasons.keys():
            finding = self._drained.pop(node)
            self.findings[node] = [each for each in self.findings[node] if each != finding]
            fit = node in self._context.fleet.nodes and not self.findings[node]
            if fit and node in self.excluded - self.in_state("excluded"):
                self.readmit(node, "the site no longer singles it out")

    def note_reading(self, node: str, reading: Reading) -> None:
        self._readings[node] = asdict(reading)
        period = max(
            self._context.settings.health.poll_seconds, _SECONDS_PER_READING * len(self._nodes)
        )
        if time.monotonic() - self._readings_written_at >= period:
            self._context.journal.write(ev.NodeHealth(self._readings))
            self._readings, self._readings_written_at = {}, time.monotonic()

    def fatal(self, node: str) -> Finding | None:
        found = self.findings.get(node, ())
        return next((each for each in found if each.severity == "exclude"), None)

    def has_unfit_active_node(self) -> bool:
        troubled = [node for node, found in self.findings.items() if found and self.fatal(node)]
        return any(
            node in self.active for node in {*troubled, *self._context.fleet.lost} - self.excluded
        )

    def drop_unfit_spares(self) -> None:
        """Training goes on: only an active node's trouble is an incident."""
        lost = self._context.fleet.lost
        unfit = [node for node, found in self.findings.items() if found and self.fatal(node)]
        for node in {*lost, *unfit, *self._drained, *self.evicted} - self.excluded:
            if node in self.active:
                continue
            fatal = self.fatal(node) or (None if node in lost else self.findings[node][-1])
            reason = fatal.message if fatal else lost[node]
            self.exclude(node, reason)
            cause = fatal.cause if fatal else "node_lost"
            self._record("exclude", node, cause, (reason,), node in self.rehearsed)

    def exclude(self, node: str, reason: str) -> None:
        if node not in self.excluded:
            self._context.journal.write(ev.NodeExcluded(node, reason))
            if node in self._context.fleet.lost and not self.fatal(node):
                self.merely_lost.add(node)
                self._context.changes.announce()

    def readmit(self, node: str, reason: str) -> None:
        self.merely_lost.discard(node)
        self.evicted.discard(node)
        self._drained.pop(node, None)
        self._context.journal.write(ev.NodeReadmitted(node, reason))

    def apply(self, decision: Decision, verdict: Verdict, rehearsed: bool) -> None:
        if verdict.cause == "storage":  # ranks stuck in its I/O say nothing about their nodes
            for found in self.findings.values():
                found[:] = [finding for finding in found if finding.check != UNKILLABLE]
        for node in decision.strike:
            self._record("strike", node, verdict.cause, verdict.evidence, rehearsed)
        for node in decision.exclude:
            self.exclude(node, decision.reason or verdict.cause)
            if node in decision.strike:
                self._excluded_on_strikes.add(node)
                self._records.drain(node, verdict.cause, verdict.evidence, rehearsed)
            elif verdict.cause not in _PASSING_CAUSES:
                self._record("exclude", node, verdict.cause, verdict.evidence, rehearsed)
        for node in decision.clear:
            self._record("clear", node, verdict.cause, (decision.reason,), rehearsed)
            if node in self._excluded_on_strikes and node in self._context.fleet.nodes:
                self._excluded_on_strikes.remove(node)
                self.readmit(node, decision.reason)
        self.active = list(decision.active)

    def _record(
        self, kind: Kind, node: str, cause: Cause, evidence: Sequence[str], rehearsed: bool
    ) -> None:
        if kind == "exclude":
            known_to_the_site = node in self._drained or node in self.evicted
            if cause == "node_lost" and (
                known_to_the_site or self._context.fleet.has_lost_touch(node)
            ):
                return
            self._records.drain(node, cause, evidence, rehearsed)
        self._records.add(kind, node, cause, evidence, rehearsed)
