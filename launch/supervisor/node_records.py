"""What the run learns of its nodes goes to their lasting history, and to the site's drain hook."""

import hashlib
import json
import time
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from ...run.journal.causes import Cause
from .. import history
from ..history import NodeRecord, Standing
from ..history.records import RecordKind
from ..history.standing import strike_ends, valid_records
from ..hooks import run_hook
from ..policy.blame import has_run_well, is_known_bug, left_behind
from ..policy.verdict import Interruption
from ..waiting import in_thread
from .context import Context

_SETTINGS_OF_THE_WORK = {"model", "data", "train", "optimizer", "parallel"}
# A strike that proves nothing only keeps the next tries off the node, and never excludes it.
_DOUBTFUL_STRIKE_SECONDS = 3600.0


class NodeRecords:
    def __init__(self, context: Context, folder: Path | None) -> None:
        """Without a folder, the history lasts only as long as this supervisor."""
        self._context, self.folder = context, folder
        self.known: list[NodeRecord] = []
        self._source = str(context.run.root)
        self._unstored: set[NodeRecord] = set()
        """Those of rehearsals, which count only within this job."""
        self._losses: dict[str, NodeRecord] = {}
        self._undrained: list[NodeRecord] = []
        self._began = self._clocks()
        self._failed_at: dict[Cause, tuple[float, float]] = {}

    async def recall(self) -> None:
        if self.folder is None:
            return
        try:
            self.known, skipped = await in_thread(history.read_records, self.folder)
        except OSError as error:
            skipped = [f"node history cannot be read: {error}"]
        for line in skipped:
            self._context.warn(line)

    def standings(self) -> dict[str, Standing]:
        return history.standings(self.known, time.time())

    def new(self, kind: RecordKind, node: str, cause: Cause, evidence: Sequence[str]) -> NodeRecord:
        facts = self._context.facts.get(node)
        gpus = tuple(facts.gpu_uuids) if facts else ()
        return NodeRecord(kind, node, time.time(), cause, tuple(evidence), self._source, gpus=gpus)

    def add(self, record: NodeRecord, *, lasting: bool = True) -> None:
        self.known.append(record)
        if not lasting:
            self._unstored.add(record)
        elif self.folder:
            self._context.tasks.start(self._store(self.folder, record))

    def drain(self, record: NodeRecord) -> None:
        """Hands the node of an exclusion to the site, unless it was only rehearsed."""

        async def run(*arguments: str) -> None:
            if problem := await in_thread(run_hook, "recovery.drain_command", command, *arguments):
                self._context.warn(problem, record.node)

        command = self._context.settings.recovery.drain_command
        if command and self._context.scheduler.real_nodes and record not in self._unstored:
            reason = ": ".join([record.cause, *record.evidence[:1]])
            self._context.tasks.start(run(record.node, reason))

    def note_loss(self, node: str, evidence: Sequence[str], rehearsed: bool) -> None:
        loss = self._losses[node] = self.new("exclude", node, "node_lost", evidence)
        self.add(loss, lasting=not rehearsed)
        self._undrained.append(loss)

    def note_return(self, node: str, reason: str, rehearsed: bool) -> None:
        if loss := self._losses.pop(node, None):
            self.withdraw(loss, reason, rehearsed)

    def withdraw(self, exclusion: NodeRecord, reason: str, rehearsed: bool) -> None:
        """Voids an exclusion for a fault that has passed."""
        record = self.new("return", exclusion.node, exclusion.cause, [reason])
        self.add(
            replace(record, since=exclusion.time, check=exclusion.check), lasting=not rehearsed
        )

    def drain_lasting_losses(self) -> None:
        """A drain cannot be taken back, so it waits until the node has had time to return."""
        since = time.time() - self._context.settings.recovery.outage_seconds
        while self._undrained and self._undrained[0].time <= since:
            if (loss := self._undrained.pop(0)) is self._losses.get(loss.node):
                self.drain(loss)

    def strikes(self) -> list[NodeRecord]:
        """Those that this run, or any run of the same work, has given and that still count."""
        return [
            record
            for record in valid_records(self.known)
            if record.kind in ("strike", "suspect") and strike_ends(record) > time.time()
            if record.source == self._source or record.work == self._work
        ]

    def clears(self) -> list[NodeRecord]:
        """Of the faults that have followed this work from one node to another."""
        return [each for each in self.known if each.kind == "clear" and each.work == self._work]

    def note_failure(self, cause: Cause) -> None:
        self._failed_at[cause] = self._clocks()

    def strike(
        self, kind: RecordKind, node: str, verdict: Interruption, step: int, rehearsed: bool
    ) -> None:
        record = self.new(kind, node, verdict.cause, verdict.evidence)
        record = replace(record, work=self._work, rank=verdict.rank, step=step)
        if rehearsed or is_known_bug(verdict.cause, self.clears(), record.time):
            record = replace(record, seconds=_DOUBTFUL_STRIKE_SECONDS)
        self.add(record, lasting=not rehearsed)

    def clear(self, node: str, cause: Cause, step: int | None, why: str, rehearsed: bool) -> None:
        """Voids the work's strikes against the node, since the fault is software's."""
        record = replace(self.new("clear", node, cause, [why]), work=self._work, step=step)
        for source in sorted({each.source for each in self.strikes() if each.node == node}):
            self.add(replace(record, source=source), lasting=not rehearsed)

    def left_behind(self, verdict: Interruption) -> list[str]:
        return sorted({each.node for each in left_behind(verdict, None, self.strikes())})

    def close_trials(self, active: Sequence[str]) -> list[NodeRecord]:
        """Excludes the suspects without which the work has now run well, and gives the records."""
        state, exclusions = self._context.journal.state, []
        step = state.step if state.furthest_step or not self._context.script else None
        for node, standing in self.standings().items():
            strikes = standing.records
            if standing.state != "suspect" or node in active or strikes[-1].work != self._work:
                continue
            last = strikes[-1]
            wall, trained = self._failed_at.get(last.cause, self._began)
            quiet = time.time() - wall if step is None else state.step_seconds - trained
            are_telling = all(strike.seconds == "auto" for strike in strikes[-2:])
            if are_telling and has_run_well(strikes, quiet, step):
                evidence = (*last.evidence[:1], "the same work has since run well on other nodes")
                exclusions.append(
                    replace(last, kind="exclude", time=time.time(), evidence=evidence)
                )
                self.add(exclusions[-1])
        return exclusions

    def _clocks(self) -> tuple[float, float]:
        """The time, and the seconds spent on steps, by which a stall is no sign of health."""
        return time.time(), self._context.journal.state.step_seconds

    @cached_property
    def _work(self) -> str:
        """A digest of the code and settings. Once a bug is fixed, it is no longer the same work."""
        context, started = self._context, self._context.journal.state.started
        settings = context.settings.model_dump(mode="json", include=_SETTINGS_OF_THE_WORK)
        parts = [settings, list(context.script), started.software if started else {}]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]

    async def _store(self, folder: Path, record: NodeRecord) -> None:
        try:
            await in_thread(history.write_record, folder, record)
        except (OSError, ValueError) as error:
            self._context.warn(f"node history cannot be written: {error}")
