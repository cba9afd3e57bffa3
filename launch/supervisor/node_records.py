"""What the run learns of its nodes goes to their lasting history, and to the site's drain hook."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from ...run.journal.causes import Cause
from .. import history
from ..health.findings import HealthFinding
from ..history import NodeRecord, Standing
from ..history.records import RecordKind
from ..history.standing import strike_ends, valid_records
from ..hooks import run_hook
from ..policy.blame import has_run_well, is_known_bug, left_behind, may_be_chance
from ..policy.verdict import Interruption
from ..waiting import in_thread
from . import clock
from .services import Services

_SETTINGS_OF_THE_WORK = {"model", "data", "train", "optimizer", "parallel"}
# A strike that proves nothing only keeps the next tries off the node, and never excludes it.
_DOUBTFUL_STRIKE_SECONDS = 3600.0


class _Moment(NamedTuple):
    unix_time: float
    step_seconds: float
    """The time spent on steps so far, by which a stall is no sign of health."""


class NodeRecords:
    """The node history as this job has read it, and all that the job adds to it.

    The records of an injected fault count within the job, but are never stored or drained.
    """

    def __init__(
        self,
        services: Services,
        folder: Path | None,
        real_nodes: bool,
        gpus_of: Callable[[str], tuple[str, ...]],
    ) -> None:
        """Without a folder, the history lasts only as long as this supervisor."""
        self.folder = folder
        self.known: list[NodeRecord] = []
        self._services = services
        self._real_nodes = real_nodes
        self._gpus_of = gpus_of
        self._source = str(services.run.root)
        self._fault_targets: set[str] = set()
        self._unstored: set[NodeRecord] = set()
        self._for_findings: dict[str, dict[str, NodeRecord]] = {}
        """The exclusions for findings, by node and check. An ailing node may still be in use."""
        self._losses: dict[str, NodeRecord] = {}
        self._undrained: list[NodeRecord] = []
        self._began = self._now()
        self._failed_at: dict[Cause, _Moment] = {}

    async def load(self) -> None:
        """Reads what earlier jobs have recorded. What cannot be read costs a warning."""
        if self.folder is None:
            return
        try:
            self.known, skipped = await in_thread(history.read_records, self.folder)
        except OSError as error:
            skipped = [f"node history cannot be read: {error}"]
        for line in skipped:
            self._services.warn(line)

    async def refresh(self) -> None:
        """Takes in what people and other runs have recorded since. `load` has warned of damage."""
        if self.folder:
            with contextlib.suppress(OSError):
                stored, _ = await in_thread(history.read_records, self.folder)
                self.known = list(dict.fromkeys([*self.known, *stored]))

    def in_state(self, *states: str) -> set[str]:
        """Gives the nodes whose standing in the history is one of these."""
        return {node for node, standing in self._standings().items() if standing.state in states}

    def with_a_past(self) -> set[str]:
        """Gives the nodes that have a strike against them, or worse."""
        return self.in_state("struck", "suspect", "excluded", "expired", "probation")

    def was_lost_since(self, node: str, when: float) -> bool:
        return any(
            (each.kind, each.node, each.cause) == ("exclude", node, "node_lost")
            for each in self.known
            if each.time > when
        )

    def strikes(self) -> list[NodeRecord]:
        """Gives the strikes that still count, from this run or any run of the same work."""
        return [
            record
            for record in valid_records(self.known)
            if record.kind in ("strike", "suspect") and strike_ends(record) > clock.unix_time()
            if record.source == self._source or record.work == self._work
        ]

    def clears(self) -> list[NodeRecord]:
        """Gives the records of faults that have followed this work from one node to another."""
        return [each for each in self.known if each.kind == "clear" and each.work == self._work]

    def left_behind(self, why: Interruption) -> list[str]:
        """Gives the other nodes that were struck for the same fault in the same rank."""
        return sorted({each.node for each in left_behind(why, None, self.strikes())})

    def note_injected_fault(self, node: str) -> None:
        self._fault_targets.add(node)

    def has_injected_fault(self, node: str) -> bool:
        return node in self._fault_targets

    def new(self, kind: RecordKind, node: str, cause: Cause, evidence: Sequence[str]) -> NodeRecord:
        """Gives a record from this run and this moment, which has yet to be added."""
        now, gpus = clock.unix_time(), self._gpus_of(node)
        return NodeRecord(kind, node, now, cause, tuple(evidence), self._source, gpus=gpus)

    def add(self, record: NodeRecord, *, lasting: bool = True) -> None:
        """Makes the record count at once, and stores a `lasting` one in the background."""
        self.known.append(record)
        if not lasting:
            self._unstored.add(record)
        elif self.folder:
            self._services.tasks.start(self._store(self.folder, record))

    def drain(self, record: NodeRecord) -> None:
        """Hands the node of a lasting exclusion to the site, with `recovery.drain_command`."""

        async def run(*arguments: str) -> None:
            if problem := await in_thread(run_hook, "recovery.drain_command", command, *arguments):
                self._services.warn(problem, record.node)

        command = self._services.settings.recovery.drain_command
        if command and self._real_nodes and record not in self._unstored:
            reason = ": ".join([record.cause, *record.evidence[:1]])
            self._services.tasks.start(run(record.node, reason))

    def note_finding(self, node: str, finding: HealthFinding) -> NodeRecord:
        """Records an exclusion for the finding's check, unless there is one, and gives it."""
        recorded = self._for_findings.setdefault(node, {})
        if finding.check not in recorded:
            record = self.new("exclude", node, finding.cause, [finding.message])
            recorded[finding.check] = replace(record, check=finding.check)
            self.add(recorded[finding.check], lasting=not self.has_injected_fault(node))
        return recorded[finding.check]

    def note_cleared(self, node: str, finding: HealthFinding, reason: str) -> None:
        """Voids the exclusion for a check that the node passes again, if its fault may pass."""
        exclusion = self._for_findings.get(node, {}).pop(finding.check, None)
        if exclusion and finding.may_pass:
            self._withdraw(exclusion, reason)

    def forget_findings(self, node: str) -> None:
        """Has the node's findings recorded anew, should they come again."""
        self._for_findings.pop(node, None)

    def note_loss(self, node: str, evidence: Sequence[str], injected: bool) -> None:
        loss = self._losses[node] = self.new("exclude", node, "node_lost", evidence)
        self.add(loss, lasting=not injected)
        self._undrained.append(loss)

    def note_return(self, node: str, reason: str) -> None:
        """Voids the exclusion of a lost node that has come back."""
        if loss := self._losses.pop(node, None):
            self._withdraw(loss, reason)

    def drain_lasting_losses(self) -> None:
        """Drains the lost nodes that have had time to return, since a drain cannot be undone."""
        since = clock.unix_time() - self._services.settings.recovery.outage_seconds
        while self._undrained and self._undrained[0].time <= since:
            if (loss := self._undrained.pop(0)) is self._losses.get(loss.node):
                self.drain(loss)

    def note_failure(self, cause: Cause) -> None:
        """Restarts the time for which the work has run without this kind of fault."""
        self._failed_at[cause] = self._now()

    def strike(
        self, kind: RecordKind, node: str, why: Interruption, step: int, injected: bool
    ) -> None:
        """Records weak evidence against a node: one strike, or a "suspect" that is worth two."""
        record = self.new(kind, node, why.cause, why.evidence)
        record = replace(record, work=self._work, rank=why.rank, step=step)
        if injected or is_known_bug(why.cause, self.clears(), record.time):
            record = replace(record, seconds=_DOUBTFUL_STRIKE_SECONDS)
        self.add(record, lasting=not injected)

    def clear(self, node: str, cause: Cause, step: int | None, why: str, injected: bool) -> None:
        """Voids the work's strikes against the node, since the fault is software's."""
        record = replace(self.new("clear", node, cause, [why]), work=self._work, step=step)
        for source in sorted({each.source for each in self.strikes() if each.node == node}):
            self.add(replace(record, source=source), lasting=not injected)

    def confirm_suspects(self, active: Sequence[str]) -> list[NodeRecord]:
        """Excludes the suspects without which the work has now run well, and gives the records."""
        exclusions = []
        for node, standing in self._standings().items():
            if standing.state != "suspect" or node in active:
                continue
            last = standing.records[-1]
            if not self._is_the_same_work(last) or not self._has_run_well_since(standing.records):
                continue
            if not may_be_chance(last, self.strikes(), len(active)):
                proof = "the same work has since run well on other nodes"
                evidence = (*last.evidence[:1], proof)
                exclusion = replace(last, kind="exclude", time=clock.unix_time(), evidence=evidence)
                self.add(exclusion)
                self._services.warn(f"it is excluded for {last.cause}: {proof}", node)
                self.drain(exclusion)
                exclusions.append(exclusion)
        return exclusions

    def _is_the_same_work(self, strike: NodeRecord) -> bool:
        """What a script imports is in no digest, and may have been mended since an earlier job."""
        in_this_job = strike.time >= self._began.unix_time
        return strike.work == self._work and (in_this_job or self._services.workload.uses_recipe)

    def _has_run_well_since(self, strikes: Sequence[NodeRecord]) -> bool:
        if any(strike.seconds != "auto" for strike in strikes[-2:]):  # a doubtful one
            return False
        state, now = self._services.state, self._now()
        then = self._failed_at.get(strikes[-1].cause, self._began)
        if state.furthest_step or self._services.workload.always_reports_steps:
            return has_run_well(strikes, now.step_seconds - then.step_seconds, state.step)
        return has_run_well(strikes, now.unix_time - then.unix_time, None)

    def _withdraw(self, exclusion: NodeRecord, reason: str) -> None:
        record = self.new("return", exclusion.node, exclusion.cause, [reason])
        record = replace(record, since=exclusion.time, check=exclusion.check)
        self.add(record, lasting=not self.has_injected_fault(exclusion.node))

    def _standings(self) -> dict[str, Standing]:
        return history.standings(self.known, clock.unix_time())

    def _now(self) -> _Moment:
        return _Moment(clock.unix_time(), self._services.state.step_seconds)

    @property
    def _work(self) -> str:
        """A digest of the code and settings. Once a bug is fixed, it is no longer the same work."""
        services, started = self._services, self._services.state.started
        settings = services.settings.model_dump(mode="json", include=_SETTINGS_OF_THE_WORK)
        parts = [settings, list(services.workload.command), started.software if started else {}]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]

    async def _store(self, folder: Path, record: NodeRecord) -> None:
        try:
            await in_thread(history.write_record, folder, record)
        except (OSError, ValueError) as error:
            self._services.warn(f"node history cannot be written: {error}")
