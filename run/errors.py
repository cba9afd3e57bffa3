import contextlib
import sys


class UserError(Exception):
    """Bad usage, settings or input. Shown as a message with no traceback, and never retried."""


class CannotList(UserError, OSError):
    """Both, since a command shows it and a run treats it like any other trouble with storage."""


def complain(text: str) -> None:
    """Never raises: standard error may be a log on the very disk that is full."""
    with contextlib.suppress(OSError):
        print(f"outlast: {text}", file=sys.stderr, flush=True)
