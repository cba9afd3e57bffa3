"""Keeps W&B up to date where the job cannot, such as on nodes with no route to it."""

import contextlib
import time
from pathlib import Path

from ...run.directory import RunDirectory
from ...run.journal.reading import epochs, segment_path
from ...run.system.files import write_atomically
from ..publish.launcher import PublisherMessage, PublisherProcess, Task
from ..publish.lock import publisher_lock
from .alert_queue import state_file, warn
from .rules import RunObservation

_RETRY_SECONDS = 300.0
_LAST_UPLOAD_SECONDS = 600.0
_EXIT_SECONDS = 5.0


class Uploader:
    """Starts a publisher whenever the journal has grown. No alert ever waits for one."""

    def __init__(self, folder: Path, root: Path, enabled: bool) -> None:
        self._run = RunDirectory(root)
        self._enabled = enabled
        self._publisher: PublisherProcess | None = None
        self._uploading = b""
        """How far the journal had got when the present upload began."""
        self._uploaded = state_file(folder, root, "wandb")
        """The file that holds the same for the last upload that succeeded."""
        self._not_before = 0.0

    def update(self, seen: RunObservation) -> None:
        """Starts an upload that follows the present job, unless one runs or has just failed."""
        if self._publisher and self._publisher.wait(0) is None:
            return
        self._collect()
        if time.monotonic() >= self._not_before:
            self._start("upload-and-follow", seen)

    def finish(self, seen: RunObservation) -> bool:
        """Uploads what is left and waits for that. Gives whether it went well."""
        self._collect()
        self._start("upload", seen)
        return self._collect()

    def close(self) -> None:
        """Ends the upload that is running, if there is one."""
        if self._publisher:
            self._publisher.ask_to_finish()
            self._publisher.wait(_EXIT_SECONDS)
            self._publisher.kill()

    def _start(self, task: Task, seen: RunObservation) -> None:
        # While a job starts, its own publisher should get the first chance.
        if not self._enabled or seen.state in ("unreadable", "starting"):
            return
        try:
            if not (newest := max(epochs(self._run.journal), default=0)):
                return
            size = segment_path(self._run.journal, newest).stat().st_size
            self._uploading = f"{seen.since} {seen.state} {newest} {size}".encode()
            is_current = self._uploaded.exists() and self._uploaded.read_bytes() == self._uploading
            if not is_current and not publisher_lock(self._run, "online").rival():
                self._publisher = PublisherProcess(
                    task, self._run, self._on_message, drain_seconds=_EXIT_SECONDS
                )
        except OSError as error:
            warn(f"W&B was not brought up to date: {error}")
            self._not_before = time.monotonic() + _RETRY_SECONDS

    def _on_message(self, message: PublisherMessage) -> None:
        if message.kind == "problem":
            warn(f"W&B was not brought up to date: {message.text}")
        elif message.kind == "declined":
            self._enabled = False
            if message.text:
                warn(f"W&B is not kept up to date, since {message.text}. --no-wandb silences this.")

    def _collect(self) -> bool:
        """Waits for the upload, if there is one, and records how it went. False if it failed."""
        if self._publisher is None:
            return True
        if self._publisher.wait(_LAST_UPLOAD_SECONDS) is None:
            self.close()
        status = self._publisher.wait(None)
        self._publisher = None
        if status != 0:
            self._not_before = time.monotonic() + _RETRY_SECONDS
        elif self._enabled:
            with contextlib.suppress(OSError):  # the next upload then finds nothing to send
                write_atomically(self._uploaded, self._uploading, durable=False)
        return status == 0
