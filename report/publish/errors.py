"""How a process that publishes ends: at once, with no child left and no secret in its message."""

import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import NoReturn

import psutil

from ...run.errors import UserError
from ...run.system.logs import log

_PASSWORD_IN_URL = re.compile(r"(?<=://)[^/\s]+(?=@)")


def without_secrets(text: str) -> str:
    """Hides the W&B key, and the user and password of any URL."""
    if key := os.environ.get("WANDB_API_KEY", "").strip():
        text = text.replace(key, "***")
    return _PASSWORD_IN_URL.sub("***", text)


@contextlib.contextmanager
def exiting_on_error(report: Callable[[str], None] = log.error) -> Iterator[None]:
    """Ends the process on any error or on Ctrl-C, once `report` has had the reason."""
    try:
        yield
    except KeyboardInterrupt:
        report("interrupted; the same command goes on from here")
        exit_now(130)
    except Exception as error:  # wandb's errors share no base class
        report(without_secrets(str(error) or repr(error)))
        exit_now(2 if isinstance(error, UserError) else 1)


def exit_now(status: int) -> NoReturn:
    """Exits without running wandb's exit hooks, which wait for a server without limit."""
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    kill_descendants(os.getpid())
    os._exit(status)


def kill_descendants(pid: int) -> None:
    """Kills all that a process has started. No group signal reaches wandb-core's own session."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for child in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
