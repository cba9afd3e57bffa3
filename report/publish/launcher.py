"""Starts a publisher as a child process, and listens to it.

The parent writes one line of settings to the child's standard input, and closes it when the child
is to finish. The kernel closes it if the parent is killed, so no publisher outlives its parent for
long. The child answers with a `PublisherMessage` on each line of its standard output.
"""

import contextlib
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Literal

import msgspec

from ...run.directory import RunDirectory
from ...run.settings.publishing import Prometheus, Wandb
from ...run.system.timeouts import in_background
from .errors import kill_descendants

Task = Literal["wandb", "prometheus", "upload", "upload-and-follow"]
"""The first two publish for a supervisor until it ends. The others upload to W&B for a watcher."""


@dataclass(frozen=True)
class PublisherMessage:
    """What a publisher tells its parent."""

    kind: Literal["where", "problem", "declined"]
    """Where the figures can be seen, why it is exiting, or why it will not upload this run."""
    text: str


class PublisherProcess:
    """A running publisher. Creating one starts it, and raises OSError if that fails."""

    def __init__(
        self,
        task: Task,
        run: RunDirectory,
        on_message: Callable[[PublisherMessage], None],
        *,
        drain_seconds: float,
        settings: Wandb | Prometheus | None = None,
        log_file: IO[bytes] | None = None,
    ) -> None:
        """`on_message` is called from another thread.

        The child exits by itself if it is still running `drain_seconds` after it was asked to
        finish. Its log goes to `log_file`, or else to this process's standard error.
        """
        self._on_message = on_message
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __package__, task, run.root, str(drain_seconds)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log_file,
            bufsize=0,
            process_group=0,  # so that the terminal's Ctrl-C does not reach it
        )
        assert self._process.stdin and self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout
        self._listener = in_background(self._listen, f"{task}-messages")
        with contextlib.suppress(BrokenPipeError):
            self._input.write(f"{settings.model_dump_json() if settings else ''}\n".encode())

    def wait(self, seconds: float | None) -> int | None:
        """Gives the exit status once all its messages are handled, or None if it still runs."""
        try:
            status = self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        self._listener.result()
        self._input.close()
        return status

    def ask_to_finish(self) -> None:
        self._input.close()

    def kill(self) -> None:
        """Kills it and its descendants, and waits for it."""
        if self._process.poll() is None:
            kill_descendants(self._process.pid)
            self._process.kill()
        self.wait(None)

    def _listen(self) -> None:
        with self._output:
            for line in self._output:
                with contextlib.suppress(msgspec.MsgspecError):  # a kill has cut the line short
                    self._on_message(msgspec.json.decode(line, type=PublisherMessage))
