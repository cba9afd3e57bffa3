"""The loop of `outlast watch`."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...run.errors import UserError
from ..alert import Alert
from ..status import HasJob
from .alert_queue import AlertQueue
from .hooks import Hook
from .poller import Poller
from .rules import AlertLimits
from .uploader import Uploader


@dataclass(frozen=True)
class Watcher:
    """Polls one run, sends each hook the alerts that are due, and keeps W&B up to date."""

    root: Path
    hooks: Sequence[Hook]
    limits: AlertLimits
    has_job: HasJob
    state_folder: Path
    wandb: bool

    def watch(self, every_seconds: float | None) -> bool:
        """Polls until the run has finished and every hook has heard, or once if given None.

        Gives whether every alert and upload succeeded.
        """
        poller = Poller(self.root, self.has_job, self.limits.slow_seconds)
        queues = self._queues()
        seen = poller.poll()
        # A run that was never seen is a mistake in the command, and one that vanishes is news.
        if seen.state == "unreadable" and all(queue.is_new for queue in queues):
            raise UserError(seen.reason)
        with contextlib.closing(Uploader(self.state_folder, self.root, self.wandb)) as uploader:
            while True:
                delivered = [queue.update(seen, self.limits) for queue in queues]
                if every_seconds is None or (all(delivered) and seen.state == "finished"):
                    return uploader.finish(seen) and all(delivered)
                uploader.update(seen)
                time.sleep(every_seconds)
                seen = poller.poll()

    def send_test(self) -> bool:
        """Sends each hook a test alert, and gives whether all were delivered."""
        alert = Alert("test", "this is a test of `outlast watch`", 0, time.time())
        delivered = [queue.send(alert) for queue in self._queues()]
        return all(delivered)

    def _queues(self) -> list[AlertQueue]:
        return [AlertQueue(self.state_folder, self.root, hook) for hook in self.hooks]
