"""Which nodes train, which wait and which are left out, and why."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Flag, auto
from pathlib import Path

from ...run.journal import events as ev
from ..channel import Address
from ..health.findings import HealthFinding, Severity
from ..history import Exclusions
from ..policy.recovery import NodeSummary
from ..protocol import Prepared, Shutdown
from ..scheduler import Scheduler
from ..topology.hostlist import compress
from . import clock
from .connections import AgentConnections
from .node_findings import NodeFindings
from .node_records import NodeRecords
from .services import Services


class NodeStatus(Flag):
    """Whether the job uses a node, and if it does not, what would bring the node back.

    The reasons are flags, since more can turn up while a node is out: one that the history
    suspects may be lost as well. With none, as after `outlast swap`, it is out for the whole job.
    """

    USABLE = 0
    EXCLUDED = auto()
    """It is left out. Each of the following comes with this."""
    LOST = auto()
    """Its agent went, and no more is against it. It comes back if a new agent passes its checks."""
    UNBLAMED = auto()
    """It may be in an outage. It comes back when its findings clear."""
    BLAMED = auto()
    """Its findings single it out."""
    BY_HISTORY = auto()
    """The node history or its strikes are against it. It comes back if those are voided."""
    RESERVE = auto()
    """It is better than none, and comes back if the job runs short and it passes its checks."""
    JOINING = auto()
    """It has come in a spare job, and is being checked."""


@dataclass
class _Node:
    status: NodeStatus = NodeStatus.USABLE
    facts: Prepared | None = None
    """What its present agent has said of it."""
    drain: HealthFinding | None = None
    """Set while the site is draining it."""
    is_evicted: bool = False
    """It got SIGTERM while the job goes on."""
    is_released: bool = False
    """It is no longer the run's."""
    spare_job: str | None = None
    """The job that it came in, unless that is the main one."""

    @property
    def is_wanted_back(self) -> bool:
        return self.drain is not None or self.is_evicted


class NodePool:
    """The one owner of each node's status, which holds for this job and is journalled.

    It leaves out at once whatever cannot train. Whether that is the node's own fault, and so
    outlives the job, is for `node_blame` to say.
    """

    def __init__(
        self,
        services: Services,
        scheduler: Scheduler,
        connections: AgentConnections,
        history_folder: Path | None,
    ) -> None:
        self.names = list(scheduler.nodes)
        """Every node that the run has had in this job."""
        self.active: list[str] = []
        """The nodes that have the ranks, in rank order."""
        self.findings = NodeFindings(services, len(self.names))
        self.records = NodeRecords(services, history_folder, scheduler.real_nodes, self._gpus_of)
        self._services = services
        self._connections = connections
        self._nodes = defaultdict(_Node, {name: _Node() for name in self.names})
        self._began = clock.unix_time()
        self._site_wide_drain = False
        self._first_order: list[str] = []

    def status(self, node: str) -> NodeStatus:
        return self._nodes[node].status

    def having(self, status: NodeStatus) -> set[str]:
        """Gives the nodes that are left out with this flag."""
        left_out = filter(self.is_excluded, self._nodes)
        return {node for node in left_out if status in self.status(node)}

    def is_excluded(self, node: str) -> bool:
        return self.status(node) is not NodeStatus.USABLE

    def is_present(self, node: str) -> bool:
        return self._connections.is_present(node)

    def is_released(self, node: str) -> bool:
        return self._nodes[node].is_released

    def is_wanted_back(self, node: str) -> bool:
        return self._nodes[node].is_wanted_back

    def spare_job_of(self, node: str) -> str | None:
        return self._nodes[node].spare_job

    @property
    def held(self) -> list[str]:
        """The nodes that the run has now, of use or not."""
        return [node for node in self.names if not self.is_released(node)]

    def peer_address(self, node: str) -> Address:
        """Gives where the node's agent listens for its buddies."""
        facts = self._nodes[node].facts
        assert facts
        return facts.peer_address

    @property
    def fit(self) -> list[str]:
        """The nodes that could train now, active or not."""
        usable = [node for node in self._connections.present if not self.is_excluded(node)]
        return [node for node in usable if not self.findings.fatal(node)]

    @property
    def spares(self) -> list[str]:
        """The fit nodes that do not train, those with nothing against them first."""
        active = set(self.active)
        free = [node for node in self.fit if node not in active]
        return sorted(free, key=lambda node: bool(self.findings.of(node)))

    @property
    def sound_spares(self) -> list[str]:
        """The spares that have no finding against them."""
        return [node for node in self.spares if not self.findings.of(node)]

    @property
    def recovering(self) -> list[str]:
        """The nodes that are unfit only for what may pass, and would then be used."""
        return [
            node
            for node in self._connections.present
            if self.findings.fatal(node) and not self.findings.lasting(node)
            if NodeStatus.BLAMED not in self.status(node)
            if not self.is_excluded(node) or NodeStatus.UNBLAMED in self.status(node)
        ]

    def has_unfit_active_node(self) -> bool:
        """Whether a node that trains is lost, or has a fatal finding that will not pass."""
        troubled = {*filter(self.findings.lasting, self.findings.nodes), *self._connections.lost}
        return any(node in self.active for node in troubled if not self.is_excluded(node))

    def summary(self) -> NodeSummary:
        """Gives what the recovery policy needs to know."""
        return NodeSummary(
            active=self.active,
            spares=self.spares,
            struck=self.records.with_a_past(),
            excluded=self.having(NodeStatus.EXCLUDED) - self.having(NodeStatus.UNBLAMED),
            strikes=self.records.strikes(),
            clears=self.records.clears(),
        )

    def exclusions(self) -> Exclusions:
        """Gives what the next job avoids, with an outage's nodes unless those are most of them."""
        lost = {n for n in self.having(NodeStatus.LOST) if not self._nodes[n].is_wanted_back}
        unfit = set(filter(self.findings.fatal, self.findings.nodes))
        down = self.having(NodeStatus.UNBLAMED) | unfit | lost
        is_local = len(down) <= max(len(self.names) / 2, 1)
        known = Exclusions.of(self.records.known, clock.unix_time())
        return known.looked_at(self.names, self._began).avoiding(down if is_local else ())

    def resolve_alias(self, name: str) -> str:
        """Gives the node that an injected fault means: node0, node1, … go by the first order."""
        match = re.fullmatch(r"node(\d+)", name)
        if name in self.names or not match or int(match[1]) >= len(self._first_order):
            return name
        return self._first_order[int(match[1])]

    def activate(self, nodes: Sequence[str]) -> None:
        """Chooses the nodes of the next attempt, in rank order."""
        self.active = list(nodes)
        self._first_order = self._first_order or [*nodes, *self.spares]

    def exclude(self, node: str, reason: str, why: NodeStatus = NodeStatus.EXCLUDED) -> None:
        """Leaves the node out, or adds `why` to the status of one that is out already."""
        record = self._nodes[node]
        if record.status is NodeStatus.USABLE:
            self._services.journal.write(ev.NodeExcluded(node, reason))
            if self._connections.is_lost(node) and not self.findings.lasting(node):
                record.status |= NodeStatus.LOST
                self._services.changes.notify_all()
        record.status |= NodeStatus.EXCLUDED | why
        if NodeStatus.BLAMED in why:
            record.status &= ~NodeStatus.UNBLAMED

    def readmit(self, node: str, reason: str) -> None:
        """Makes a node that was left out a spare again."""
        record = self._nodes[node]
        record.status = NodeStatus.USABLE
        record.drain = None
        record.is_evicted = False
        self.records.forget_findings(node)
        self._services.journal.write(ev.NodeReadmitted(node, reason))

    def readmit_revived(self, node: str) -> None:
        """Takes back a lost node that has passed its checks, and voids the record of its loss."""
        reason = "it answers again, and has passed its checks"
        self.records.note_return(node, reason)
        self.readmit(node, reason)

    def add(self, node: str, spare_job: str) -> None:
        """Takes in a spare job's node, which is left out until `admit`. It may have been here."""
        if node not in self.names:
            self.names.append(node)
        self.findings.clear(node, lambda _: True)
        self._nodes[node] = _Node(NodeStatus.EXCLUDED | NodeStatus.JOINING, spare_job=spare_job)

    def admit(self, node: str) -> None:
        """Makes a spare of a spare job's node that has passed its checks."""
        if node in self._services.state.excluded:
            self.readmit_revived(node)
        self._nodes[node].status = NodeStatus.USABLE

    def release(self, node: str, reason: str) -> None:
        """Lets go of a node that does not train, and ends its agent. That is no loss."""
        record = self._nodes[node]
        record.status = record.status & ~NodeStatus.JOINING | NodeStatus.EXCLUDED
        self._connections.send([node], Shutdown())
        self._note_gone(node, reason)

    def use_reserves(self, wanted: int, gone: Iterable[str] = ()) -> list[str]:
        """Takes back nodes that are better than none, until there are `wanted`. Gives them."""
        missing = max(wanted - len(set(self.fit).difference(gone)), 0)
        ready = set(filter(self.is_present, self.having(NodeStatus.RESERVE)))
        if chosen := sorted(ready.difference(self.findings.nodes))[:missing]:
            self._services.warn(
                f"history counts against {compress(chosen)}, but this job has too few other "
                "nodes: those that pass their checks are used"
            )
        for node in chosen:
            self.readmit(node, "too few other nodes are left")
        return chosen

    def drop_unfit_spares(self) -> None:
        """Leaves out the spares that cannot train. Only an active node's trouble is an incident."""
        lost = self._connections.lost
        unfit = filter(self.findings.lasting, self.findings.nodes)
        wanted_back = (name for name, node in self._nodes.items() if node.is_wanted_back)
        for node in sorted({*lost, *unfit, *wanted_back}):
            if self.is_excluded(node) or node in self.active:
                continue
            if lasting := self.findings.lasting(node):
                self.exclude(node, lasting[0].message, NodeStatus.UNBLAMED)
            elif node in lost:
                self.exclude(node, lost[node])
                self.record_loss(node, (lost[node],), self.records.has_injected_fault(node))
            else:
                self.exclude(node, self.findings.of(node)[-1].message)

    def record_loss(self, node: str, evidence: Sequence[str], injected: bool) -> None:
        """Puts a loss in the history, if it singles the node out and the site did not cause it."""
        if not self._nodes[node].is_wanted_back and self._connections.is_lost_alone(node):
            self.records.note_loss(node, evidence, injected)

    def note_facts(self, node: str, facts: Prepared) -> None:
        self._nodes[node].facts = facts

    def note_findings(self, node: str, findings: Sequence[HealthFinding]) -> None:
        """Takes in what a node reports as new or as cleared."""
        for finding in findings:
            if finding.severity == "cleared":
                self._clear(node, finding)
            elif self.findings.add(node, finding):
                self._services.warn(finding.message, node)
                self._services.changes.notify_all()

    def note_check(self, node: str, findings: Sequence[HealthFinding]) -> None:
        """Takes in a check's result. It repeats all that stands, so what it omits has passed."""
        self.note_findings(node, findings)
        repeated = {finding.topic for finding in findings if finding.severity != "cleared"}
        for finding in self.findings.fatal(node):
            if finding.may_pass and finding.topic not in repeated:
                self._clear(node, finding)

    def note_job_nodes(self, remaining: Iterable[str]) -> None:
        """Takes in which nodes the main job still has. The others are lost to it for good."""
        for node in sorted(set(self.held).difference(remaining)):
            if not self.spare_job_of(node):
                self._note_gone(node, "Slurm has taken it out of the job")

    def _note_gone(self, node: str, reason: str) -> None:
        if not self.is_released(node):
            self._nodes[node].is_released = True
            self._services.journal.write(ev.NodeReleased(node, reason))
            self._connections.lose(node, reason)

    @property
    def evicted(self) -> list[str]:
        return [name for name, node in self._nodes.items() if node.is_evicted]

    def note_evicted(self, nodes: Iterable[str], message: str) -> None:
        """Takes in the nodes that are about to go while the job goes on.

        A script cannot be swapped. It has time to save only if the node is a spare job's.
        """
        for node in nodes:
            can_wait = self._services.workload.stops_between_steps or self.spare_job_of(node)
            severity: Severity = "swap" if can_wait else "exclude"
            self._nodes[node].is_evicted = True
            finding = HealthFinding("evicted", severity, "node_lost", None, message)
            self.note_findings(node, [finding])

    def note_drained(self, reasons: Mapping[str, str], of: int) -> None:
        """Takes in the site's reasons for draining some of the job's `of` nodes.

        A drain lets running jobs finish, and a drain of most nodes says nothing about any one.
        """
        site_wide = len(reasons) > max(of / 2, 1)
        if site_wide and not self._site_wide_drain:
            why = f"{len(reasons)} of the job's {of} nodes ({next(iter(reasons.values()))})"
            self._services.warn(f"the site is draining {why}, so the run uses them while they last")
        self._site_wide_drain = site_wide
        if site_wide:
            reasons = {}
        for name, reason in reasons.items():
            if name in self.names and (node := self._nodes[name]).drain is None:
                message = f"the site is draining it: {reason}"
                node.drain = HealthFinding("drained", "swap", "node_lost", None, message)
                self.note_findings(name, [node.drain])
        for name, node in self._nodes.items():
            if node.drain and name not in reasons:
                self._end_drain(name, node.drain)

    def _end_drain(self, node: str, drain: HealthFinding) -> None:
        self._nodes[node].drain = None
        self.findings.clear(node, lambda finding: finding == drain)
        is_fit = self.is_present(node) and not self.findings.of(node)
        if is_fit and self.is_excluded(node) and node not in self.records.in_state("excluded"):
            self.readmit(node, "the site has stopped draining it, or is draining most nodes")

    def _clear(self, node: str, finding: HealthFinding) -> None:
        """Ends a finding that has passed, and takes the node back if nothing else is against it."""
        lasting = self.findings.lasting(node)
        if not self.findings.clear(node, lambda f: f.topic == finding.topic and f not in lasting):
            return
        passed = f"this has passed: {finding.message}"
        self._services.inform(passed, node)
        if all(each.check != finding.check for each in self.findings.of(node)):
            self.records.note_cleared(node, finding, passed)
        if self.findings.fatal(node) or not self.is_present(node):
            return
        if NodeStatus.UNBLAMED in self.status(node):
            self.readmit(node, "what it was left out for has passed")
        elif NodeStatus.BLAMED in self.status(node):
            self._nodes[node].status |= NodeStatus.RESERVE

    def _gpus_of(self, node: str) -> tuple[str, ...]:
        facts = self._nodes[node].facts if node in self._nodes else None
        return tuple(facts.gpu_uuids) if facts else ()
