"""Which nodes train, which wait and which are out, and what their checks found."""

import re
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from msgspec.structs import asdict, replace

from ...run.journal import events as ev
from ..health.findings import UNKILLABLE, GpuSummary, HealthFinding, Severity
from ..history import Exclusions, NodeRecord
from ..policy.rules import Decision
from ..policy.verdict import Interruption, PlannedRestart, Verdict
from ..topology.hostlist import compress
from .context import Context
from .node_findings import NodeFindings
from .node_records import NodeRecords

# These say more about what else runs on a node than about the node. "none" is a person's wish,
# and a finding of "node_lost" is the site's.
_UNRECORDED_CAUSES = ("storage", "gpu_oom", "none", "node_lost")
# Readings then add at most 100 MB a month to the journal, however many nodes there are.
_SECONDS_PER_READING = 5.0


class NodePool:
    """Leaving a node out holds for this job. Only what `judgement.blame` allows is recorded."""

    def __init__(self, context: Context, nodes: Sequence[str], folder: Path | None) -> None:
        self._context, self._nodes = context, nodes
        self.records, self.findings = NodeRecords(context, folder), NodeFindings(context)
        self.active: list[str] = []
        self.rehearsed: set[str] = set()
        """Nodes that a rehearsed fault has been aimed at."""
        self.merely_lost: set[str] = set()
        """Excluded for no more than that their agents went."""
        self.evicted: set[str] = set()
        self.unblamed: set[str] = set()
        """Left out for what may be an outage. They come back when their findings clear."""
        self._blamed: set[str] = set()
        """Left out for findings that single them out."""
        self._recorded: dict[tuple[str, str], NodeRecord] = {}
        """The exclusions for findings, by node and check. An ailing node may still be in use."""
        self._left_out_by_history: set[str] = set()
        """Or by strikes. They come back if those records are voided."""
        self._reserves: set[str] = set()
        """Left out, but better than none if they pass their checks."""
        self._drained: dict[str, HealthFinding] = {}
        self._site_wide_drain = False
        self._first_order: list[str] = []
        self._readings: dict[str, dict[str, float | None]] = {}
        self._readings_written_at = time.monotonic()

    @property
    def excluded(self) -> set[str]:
        return self._context.journal.state.excluded

    @property
    def fit(self) -> list[str]:
        """The nodes that could train now, active or not."""
        connected, excluded = self._context.connections.nodes, self.excluded
        present = [node for node in self._nodes if node in connected and node not in excluded]
        return [node for node in present if not self.findings.fatal(node)]

    @property
    def spares(self) -> list[str]:
        """Those with nothing against them first."""
        active = set(self.active)
        free = [node for node in self.fit if node not in active]
        return sorted(free, key=lambda node: bool(self.findings.of(node)))

    @property
    def sound_spares(self) -> list[str]:
        return [node for node in self.spares if not self.findings.of(node)]

    @property
    def recovering(self) -> list[str]:
        """The nodes that are unfit only for what may pass, and would then be used."""
        return [
            node
            for node in self._nodes
            if node in self._context.connections.nodes and node not in self._blamed
            if node not in self.excluded or node in self.unblamed
            if self.findings.fatal(node) and not self.findings.lasting(node)
        ]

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
        found = self.records.standings()
        return {node for node, standing in found.items() if standing.state in states}

    def exclusions(self) -> Exclusions:
        """For the next job, which also avoids an outage's nodes, unless those are most of them."""
        unfit = {node for node in self.findings.nodes if self.findings.fatal(node)}
        down = self.unblamed | unfit | self.merely_lost.difference(self._drained, self.evicted)
        is_local = len(down) <= max(len(self._nodes) / 2, 1)
        return Exclusions.of(self.records.known, time.time()).avoiding(down if is_local else ())

    def was_lost_since(self, node: str, when: float) -> bool:
        return any(
            (r.kind, r.node, r.cause) == ("exclude", node, "node_lost") and r.time > when
            for r in self.records.known
        )

    async def recall(self) -> None:
        """Leaves out the nodes that the history excludes or suspects."""
        await self.records.recall()
        known = self.exclusions()
        self._left_out_by_history = set(self._nodes) & known.nodes
        self._reserves = set(self._nodes) & known.avoided
        for node in sorted(self._left_out_by_history):
            self.exclude(node, f"by the history in {self.records.folder}; see `outlast nodes`")

    def identify(self, nodes: Iterable[str]) -> None:
        """Records the GPUs of nodes with a past, which voids it if the machine is a new one."""
        with_a_past = self.in_state("struck", "suspect", "excluded", "expired", "probation")
        for node in sorted(with_a_past.intersection(nodes)):
            if (seen := self.records.new("seen", node, "none", ())).gpus:
                self.records.add(seen)
        self._readmit_cleared("its GPUs have been replaced since the history excluded it")

    def use_reserves(self, wanted: int, gone: Iterable[str] = ()) -> list[str]:
        """Takes back nodes that are better than none, until there are `wanted`. Gives them."""
        missing = max(wanted - len(set(self.fit).difference(gone)), 0)
        ready = self._reserves.intersection(self._context.connections.nodes)
        if chosen := sorted(ready.difference(self.findings.nodes))[:missing]:
            self._context.warn(
                f"history counts against {compress(chosen)}, but this job has too few other "
                "nodes: those that pass their checks are used"
            )
        for node in chosen:
            self.readmit(node, "too few other nodes are left")
        return chosen

    def passed_check(self, nodes: Sequence[str]) -> None:
        for node in self.in_state("expired").intersection(nodes) if nodes else ():
            if not self.findings.of(node):
                self.records.add(self.records.new("pass", node, "none", ()))

    def note(self, node: str, findings: Sequence[HealthFinding]) -> None:
        for finding in findings:
            if finding.severity == "cleared":
                self._clear(node, finding)
            elif self.findings.add(node, finding):
                self._context.warn(finding.message, node)
                self._context.changes.notify_all()

    def note_check(self, node: str, findings: Sequence[HealthFinding]) -> None:
        """A check repeats all that stands, so what may pass and is not repeated has passed."""
        self.note(node, findings)
        repeated = {finding.topic for finding in findings if finding.severity != "cleared"}
        for finding in self.findings.fatal(node):
            if finding.may_pass and finding.topic not in repeated:
                self._clear(node, finding)

    def _clear(self, node: str, finding: HealthFinding) -> None:
        lasting = self.findings.lasting(node)
        if not self.findings.clear(node, lambda f: f.topic == finding.topic and f not in lasting):
            return
        passed = f"this has passed: {finding.message}"
        self._context.inform(passed, node)
        if all(each.check != finding.check for each in self.findings.of(node)):
            exclusion = self._recorded.pop((node, finding.check), None)
            if exclusion and finding.may_pass:
                self.records.withdraw(exclusion, passed, node in self.rehearsed)
        if self.findings.fatal(node) or node not in self._context.connections.nodes:
            return
        if node in self.unblamed:
            self.readmit(node, "what it was left out for has passed")
        elif node in self._blamed:
            self._reserves.add(node)

    def note_evicted(self, nodes: Iterable[str]) -> None:
        for node in nodes:
            self.evicted.add(node)
            # A script's ranks are not asked to wait for a step boundary.
            severity: Severity = "exclude" if self._context.script else "swap"
            message = "it got SIGTERM while the job goes on, so it is being shut down"
            self.note(node, [HealthFinding("evicted", severity, "node_lost", None, message)])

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
            self._drained[node] = HealthFinding("drained", "swap", "node_lost", None, message)
            self.note(node, [self._drained[node]])
        for node in self._drained.keys() - reasons.keys():
            finding = self._drained.pop(node)
            self.findings.clear(node, finding.__eq__)
            fit = node in self._context.connections.nodes and not self.findings.of(node)
            if fit and node in self.excluded - self.in_state("excluded"):
                self.readmit(node, "the site no longer singles it out")

    def note_reading(self, node: str, reading: GpuSummary) -> None:
        self._readings[node] = asdict(reading)
        period = max(
            self._context.settings.health.poll_seconds, _SECONDS_PER_READING * len(self._nodes)
        )
        if time.monotonic() - self._readings_written_at >= period:
            self._context.journal.write(ev.NodeHealth(self._readings))
            self._readings, self._readings_written_at = {}, time.monotonic()

    def has_unfit_active_node(self) -> bool:
        """A finding that may pass does not count, since the ranks may well outlast it."""
        troubled = {
            *filter(self.findings.lasting, self.findings.nodes),
            *self._context.connections.lost,
        }
        return any(node in self.active for node in troubled - self.excluded)

    def ailing(self) -> list[PlannedRestart]:
        """Reasons to swap an active node: the site wants it back, or a finding singles it out."""
        verdicts = []
        for node in sorted(set(self.findings.nodes).intersection(self.active)):
            wanted_back = [each for each in self.findings.of(node) if each.cause == "node_lost"]
            for finding in (wanted_back or self.findings.own(node))[:1]:
                verdicts.append(
                    PlannedRestart(finding.message, finding.cause, node, by_health_check=True)
                )
        return verdicts

    def drop_unfit_spares(self) -> None:
        """Training goes on: only an active node's trouble is an incident."""
        lost = self._context.connections.lost
        unfit = filter(self.findings.lasting, self.findings.nodes)
        for node in sorted({*lost, *unfit, *self._drained, *self.evicted} - self.excluded):
            if node in self.active:
                continue
            if lasting := self.findings.lasting(node):
                self.exclude(node, lasting[0].message)
                self.unblamed.add(node)
            elif node in lost:
                self.exclude(node, lost[node])
                self._record_loss(node, (lost[node],), node in self.rehearsed)
            else:
                self.exclude(node, self.findings.of(node)[-1].message)

    def review(self) -> None:
        """Records the nodes that their findings single out, and drains those that are out."""
        connected = self._context.connections.nodes
        for node in sorted(set(self.findings.nodes) - self._blamed):
            if node not in connected:  # nothing can say whether these have passed
                self.findings.clear(node, lambda finding: finding.may_pass)
            own = [each for each in self.findings.own(node) if each.cause not in _UNRECORDED_CAUSES]
            if not own or (node in self.active and self.findings.lasting(node)):  # about to halt
                continue
            worst = max(own, key=lambda finding: finding.severity == "exclude")
            if node in self.excluded or (worst.severity == "exclude" and node not in self.active):
                self._blame(node, worst)
            else:
                self._record_finding(node, worst)
        self.records.drain_lasting_losses()

    def close_trials(self) -> None:
        for record in self.records.close_trials(self.active):
            self._context.warn(
                f"it is excluded for {record.cause}: {record.evidence[-1]}", record.node
            )
            self.records.drain(record)
            if record.node in self._nodes:
                self.exclude(record.node, record.evidence[-1])
                self._left_out_by_history.add(record.node)
        self._readmit_cleared("what counted against it has run out")

    def exclude(self, node: str, reason: str) -> None:
        if node not in self.excluded:
            self._context.journal.write(ev.NodeExcluded(node, reason))
            if node in self._context.connections.lost and not self.findings.lasting(node):
                self.merely_lost.add(node)
                self._context.changes.notify_all()

    def readmit(self, node: str, reason: str) -> None:
        left_out = self.merely_lost, self.evicted, self.unblamed, self._left_out_by_history
        for nodes in (*left_out, self._blamed, self._reserves):
            nodes.discard(node)
        self._drained.pop(node, None)
        self._recorded = {key: record for key, record in self._recorded.items() if key[0] != node}
        self._context.journal.write(ev.NodeReadmitted(node, reason))

    def welcome_back(self, node: str) -> None:
        """A lost node has passed its checks, so its loss was no lasting fault."""
        reason = "it answers again, and has passed its checks"
        self.records.note_return(node, reason, node in self.rehearsed)
        self.readmit(node, reason)

    def apply(self, decision: Decision, verdict: Interruption, step: int, rehearsed: bool) -> None:
        records = self.records
        records.note_failure(verdict.cause)
        if verdict.cause == "storage":  # ranks stuck in its I/O say nothing about their nodes
            for node in self.findings.nodes:
                self.findings.clear(node, lambda finding: finding.check == UNKILLABLE)
        for node in decision.strike:
            records.strike("strike", node, verdict, step, rehearsed)
        for node in decision.suspect:
            records.strike("suspect", node, verdict, step, rehearsed)
        for node in decision.exclude:
            self.exclude(node, decision.reason or verdict.cause)
            if node in decision.strike or node in decision.suspect:
                self._left_out_by_history.add(node)
            elif verdict.cause == "node_lost":
                self._record_loss(node, verdict.evidence, rehearsed)
            elif (
                isinstance(verdict, Verdict) and verdict.blame == "outage"
            ) or verdict.by_health_check:
                self.unblamed.add(node)  # until the review below, or a later one
            elif verdict.cause not in _UNRECORDED_CAUSES:
                record = records.new("exclude", node, verdict.cause, verdict.evidence)
                records.add(record, lasting=not rehearsed)
                records.drain(record)
        for node in decision.clear:
            records.clear(node, verdict.cause, step, decision.reason, rehearsed)
        self._readmit_cleared(decision.reason)
        self.active = list(decision.active)
        self.review()

    def clear_if_it_followed(self, verdict: Interruption) -> None:
        """For slowness, which ends no attempt when it turns up in the same rank on a new node."""
        reason = f"the slowness followed rank {verdict.rank} to another node, so it is software's"
        self.records.note_failure(verdict.cause)
        for node in self.records.left_behind(verdict):
            self.records.clear(node, verdict.cause, None, reason, rehearsed=False)
        self._readmit_cleared(reason)

    def _readmit_cleared(self, reason: str) -> None:
        nodes = self._left_out_by_history.intersection(self._context.connections.nodes)
        for node in sorted(nodes and nodes - self.in_state("suspect", "excluded")):
            if not self.findings.of(node):
                self.readmit(node, reason)

    def _blame(self, node: str, finding: HealthFinding) -> None:
        self.exclude(node, finding.message)
        self.unblamed.discard(node)
        self._blamed.add(node)
        self.records.drain(self._record_finding(node, finding))

    def _record_finding(self, node: str, finding: HealthFinding) -> NodeRecord:
        self.findings.mark_blamed(node)
        if (key := (node, finding.check)) not in self._recorded:
            record = self.records.new("exclude", node, finding.cause, [finding.message])
            self._recorded[key] = replace(record, check=finding.check)
            self.records.add(self._recorded[key], lasting=node not in self.rehearsed)
        return self._recorded[key]

    def _record_loss(self, node: str, evidence: Sequence[str], rehearsed: bool) -> None:
        known_to_the_site = node in self._drained or node in self.evicted
        if not known_to_the_site and self._context.connections.is_lost_alone(node):
            self.records.note_loss(node, evidence, rehearsed)
