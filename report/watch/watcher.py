"""Looks, tells each hook what is due, and sees to W&B."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...run.errors import UserError
from ..status import HasJob
from .hooks import Hook
from .judgement import Alert, Limits
from .looking import Lookout
from .mailbox import Mailbox
from .uploading import Uploader


@dataclass(frozen=True)
class Watcher:
    root: Path
    hooks: Sequence[Hook]
    limits: Limits
    has_job: HasJob
    state_folder: Path
    wandb: bool

    def watch(self, every_seconds: float | None) -> bool:
        """Once, or until the run has finished and all have heard. Gives whether all went well."""
        lookout = Lookout(self.root, self.has_job, self.limits.slow_seconds)
        mailboxes, seen = self._mailboxes(), lookout.look()
        # A run that was never seen is a mistake in the command, and one that vanishes is news.
        if seen.state == "unreadable" and all(mailbox.is_new for mailbox in mailboxes):
            raise UserError(seen.reason)
        with contextlib.closing(Uploader(self.state_folder, self.root, self.wandb)) as uploader:
            while True:
                told = all([mailbox.tell(seen, self.limits) for mailbox in mailboxes])  # noqa: C419
                if every_seconds is None or (told and seen.state == "finished"):
                    return uploader.finish(seen) and told
                uploader.nudge(seen)
                time.sleep(every_seconds)
                seen = lookout.look()

    def send_test(self) -> bool:
        alert = Alert("test", "this is a test of `outlast watch`", 0, time.time())
        return all([mailbox.send(alert) for mailbox in self._mailboxes()])  # noqa: C419

    def _mailboxes(self) -> list[Mailbox]:
        return [Mailbox(self.state_folder, self.root, hook) for hook in self.hooks]
