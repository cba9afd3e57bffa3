"""Looks, tells each hook what is due, and sees to W&B."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...run.errors import UserError
from ..status import HasJob
from .alert_queue import AlertQueue
from .hooks import Hook
from .poller import Poller
from .rules import Alert, AlertLimits
from .uploader import Uploader


@dataclass(frozen=True)
class Watcher:
    root: Path
    hooks: Sequence[Hook]
    limits: AlertLimits
    has_job: HasJob
    state_folder: Path
    wandb: bool

    def watch(self, every_seconds: float | None) -> bool:
        """Once, or until the run has finished and all have heard. Gives whether all went well."""
        poller = Poller(self.root, self.has_job, self.limits.slow_seconds)
        queues, seen = self._queues(), poller.look()
        # A run that was never seen is a mistake in the command, and one that vanishes is news.
        if seen.state == "unreadable" and all(queue.is_new for queue in queues):
            raise UserError(seen.reason)
        with contextlib.closing(Uploader(self.state_folder, self.root, self.wandb)) as uploader:
            while True:
                told = all([queue.tell(seen, self.limits) for queue in queues])  # noqa: C419
                if every_seconds is None or (told and seen.state == "finished"):
                    return uploader.finish(seen) and told
                uploader.nudge(seen)
                time.sleep(every_seconds)
                seen = poller.look()

    def send_test(self) -> bool:
        alert = Alert("test", "this is a test of `outlast watch`", 0, time.time())
        return all([queue.send(alert) for queue in self._queues()])  # noqa: C419

    def _queues(self) -> list[AlertQueue]:
        return [AlertQueue(self.state_folder, self.root, hook) for hook in self.hooks]
