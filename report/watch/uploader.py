"""Keeps W&B up to date where the job cannot. In a child process, so that no alert waits for it."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from ...run.directory import RunDirectory
from ...run.journal.reading import SEGMENT, epoch_folder, epochs
from ...run.system.files import write_atomically
from ...run.system.logs import configure_logging
from ...run.system.processes import die_with_parent
from ..publish.commands import exiting_on_error, wandb_settings
from ..publish.lock import publisher_lock
from .alert_queue import state_file, warn
from .rules import Observation

_DECLINED = 3
_RETRY_SECONDS = 300.0
_LAST_SECONDS = 600.0
_EXIT_SECONDS = 5.0


class Uploader:
    def __init__(self, folder: Path, root: Path, wanted: bool) -> None:
        self._run, self._wanted = RunDirectory(root), wanted
        self._mark = state_file(folder, root, "wandb")
        self._child: subprocess.Popen[bytes] | None = None
        self._sending = b""
        self._not_before = 0.0

    def nudge(self, seen: Observation, follow: bool = True) -> None:
        """Starts an upload if there is news and nobody else is at it."""
        if self._child and self._child.poll() is None:
            return
        self._collect()
        # While a job starts, its own publisher should get the first chance.
        if not self._wanted or seen.state in ("unreadable", "starting"):
            return
        try:
            if not follow or time.monotonic() >= self._not_before:
                self._start(seen, follow)
        except OSError as error:
            warn(f"W&B was not brought up to date: {error}")
            self._not_before = time.monotonic() + _RETRY_SECONDS

    def finish(self, seen: Observation) -> bool:
        """Sends what is left. Gives whether that went well."""
        self._wait()
        self.nudge(seen, follow=False)
        self._wait()
        return self._collect()

    def close(self) -> None:
        if self._child and self._child.poll() is None:
            self._child.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.wait(_EXIT_SECONDS)
            self._child.kill()
            self._child.wait()

    def _start(self, seen: Observation, follow: bool) -> None:
        if not (newest := max(epochs(self._run.journal), default=0)):
            return
        size = (epoch_folder(self._run.journal, newest) / SEGMENT).stat().st_size
        self._sending = f"{seen.since} {seen.state} {newest} {size}".encode()
        sent = self._mark.exists() and self._mark.read_bytes() == self._sending
        if not sent and not publisher_lock(self._run, "online").rival():
            arguments = [str(self._run.root), "follow" if follow else "once"]
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *arguments],
                stdin=subprocess.DEVNULL,
                process_group=0,
            )

    def _wait(self) -> None:
        if self._child:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.wait(_LAST_SECONDS)
            self.close()

    def _collect(self) -> bool:
        child, self._child = self._child, None
        if child is None:
            return True
        if child.returncode == 0:
            with contextlib.suppress(OSError):  # the next upload then finds nothing to send
                write_atomically(self._mark, self._sending, durable=False)
        elif child.returncode == _DECLINED:
            self._wanted = False
        else:
            self._not_before = time.monotonic() + _RETRY_SECONDS
        return child.returncode in (0, _DECLINED)


def _upload(run: RunDirectory, follow: bool) -> None:
    def decline(reason: str) -> None:
        warn(f"W&B is not kept up to date, since {reason}. --no-wandb silences this.")
        sys.exit(_DECLINED)

    with exiting_on_error():
        chosen = wandb_settings(run, None, None)
        if chosen.mode == "disabled":
            sys.exit(_DECLINED)
        if not os.access(claims if (claims := run.root / "wandb").exists() else run.root, os.W_OK):
            decline(f"you cannot write {claims}, where publishers take turns")

        from ..publish.client import choose_mode
        from ..publish.to_wandb import publish_run

        if choose_mode(chosen.model_copy(update={"mode": "auto"})) != "online":
            decline("you are not logged in, or WANDB_MODE says not to")
        publish_run(run, chosen, "online", "job" if follow else "nothing", lambda where: None)


if __name__ == "__main__":
    configure_logging(times=True)
    die_with_parent()
    _upload(RunDirectory(Path(sys.argv[1])), sys.argv[2] == "follow")
