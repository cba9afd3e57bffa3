"""The child process that `launcher` starts, with a task, a run's folder and a time to drain."""

import contextlib
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn, cast

import msgspec

from ...run.directory import RunDirectory
from ...run.settings.publishing import Prometheus, Wandb
from ...run.system.logs import configure_logging, log
from ...run.system.timeouts import in_background
from .destination import wandb_settings
from .errors import exit_now, exiting_on_error, without_secrets
from .launcher import PublisherMessage, Task

_NICENESS = 5


class _Parent:
    """This process's two pipes to the one that launched it."""

    def __init__(self, drain_seconds: float) -> None:
        self._drain_seconds = drain_seconds
        # Standard output is kept for messages. Whatever libraries print goes to the log.
        self._messages = os.dup(1)
        os.dup2(2, 1)
        self.settings = sys.stdin.buffer.readline()

    def send(self, message: PublisherMessage) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(self._messages, msgspec.json.encode(message) + b"\n")

    def announce(self, where: str) -> None:
        self.send(PublisherMessage("where", where))

    def report_problem(self, text: str) -> None:
        self.send(PublisherMessage("problem", text.splitlines()[0]))

    def on_finish(self, finish: Callable[[], None]) -> None:
        """Calls `finish` when the parent asks or dies, and exits when the time to drain is up."""

        def wait() -> None:
            sys.stdin.buffer.read()
            finish()
            # A parent that is still alive has the same deadline, and gets the first second.
            time.sleep(self._drain_seconds + 1)
            exit_now(1)

        in_background(wait, "parent")


def main(task: Task, run: RunDirectory, drain_seconds: float) -> NoReturn:
    parent = _Parent(drain_seconds)
    with exiting_on_error(parent.report_problem):
        if task in ("wandb", "prometheus"):
            _publish_for_supervisor(task, run, parent)
        else:
            _upload_for_watcher(run, parent, follow=task == "upload-and-follow")
    exit_now(0)


def _publish_for_supervisor(task: Task, run: RunDirectory, parent: _Parent) -> None:
    os.nice(_NICENESS)  # it shares a node with ranks
    ending = threading.Event()
    parent.on_finish(ending.set)
    try:
        if task == "wandb":
            from .to_wandb import publish_until

            publish_until(ending, run, Wandb.model_validate_json(parent.settings), parent.announce)
        else:
            from .to_prometheus import serve_until

            settings = Prometheus.model_validate_json(parent.settings)
            serve_until(ending, run, settings, parent.announce)
    except Exception:
        log.error(without_secrets(traceback.format_exc().rstrip()))
        raise


def _upload_for_watcher(run: RunDirectory, parent: _Parent, *, follow: bool) -> None:
    """Uploads what W&B lacks, unless the run or this user has no use for that."""

    def decline(reason: str) -> None:
        parent.send(PublisherMessage("declined", reason))

    # An interrupted upload releases its lock, and does not mark the run as finished in W&B.
    parent.on_finish(lambda: os.kill(os.getpid(), signal.SIGINT))
    settings = wandb_settings(run)
    if settings.mode == "disabled":
        decline("")
        return
    locks = run.root / "wandb"
    if not os.access(locks if locks.exists() else run.root, os.W_OK):
        decline(f"you cannot write {locks}, where publishers keep their locks")
        return

    from .client import choose_mode
    from .to_wandb import publish_run

    if choose_mode(settings.model_copy(update={"mode": "auto"})) != "online":
        decline("you are not logged in, or WANDB_MODE says not to")
        return
    publish_run(run, settings, "online", "job" if follow else "nothing", parent.announce)


if __name__ == "__main__":
    configure_logging(times=True)
    main(cast(Task, sys.argv[1]), RunDirectory(Path(sys.argv[2])), float(sys.argv[3]))
