"""What the run learns of its nodes goes to their lasting history, and to the site's drain hook."""

import time
from collections.abc import Sequence
from pathlib import Path

from ...run.causes import Cause
from .. import history
from ..history.records import Kind
from ..waiting import in_thread
from .context import Context
from .hooks import run_hook


class NodeRecords:
    def __init__(self, context: Context, folder: Path | None) -> None:
        """Without a folder, the history lasts only as long as this supervisor."""
        self._context, self.folder = context, folder
        self.known: list[history.Record] = []

    async def recall(self) -> None:
        if self.folder is None:
            return
        try:
            self.known, skipped = await in_thread(history.read_records, self.folder)
        except OSError as error:
            skipped = [f"node history cannot be read: {error}"]
        for line in skipped:
            self._context.warn(line)

    def add(
        self, kind: Kind, node: str, cause: Cause, evidence: Sequence[str], rehearsed: bool
    ) -> None:
        source = str(self._context.run.root)
        self.known.append(history.Record(kind, node, time.time(), cause, tuple(evidence), source))
        if self.folder and not rehearsed:
            self._context.tasks.start(self._store(self.folder, self.known[-1]))

    def drain(self, node: str, cause: Cause, evidence: Sequence[str], rehearsed: bool) -> None:
        async def run(*arguments: str) -> None:
            if problem := await in_thread(run_hook, "recovery.drain_command", command, *arguments):
                self._context.warn(problem, node)

        command = self._context.settings.recovery.drain_command
        if command and self._context.scheduler.real_nodes and not rehearsed:
            self._context.tasks.start(run(node, ": ".join([cause, *evidence[:1]])))

    async def _store(self, folder: Path, record: history.Record) -> None:
        try:
            await in_thread(history.write_record, folder, record)
        except (OSError, ValueError) as error:
            self._context.warn(f"node history cannot be written: {error}")
