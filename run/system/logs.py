"""Outlast's logger, and how its records are written.

Information goes to standard output, and warnings and errors to standard error. Records never
reach the root logger, so a user's script may configure that as it likes.
"""

import logging
import sys

from ..text import printable_lines

log = logging.getLogger("outlast")


def configure_logging(*, times: bool) -> None:
    """Sends `log` to the standard streams. Each entry point calls it before it does anything.

    A process whose output is kept as a log asks for `times`. A command that answers a person at a
    terminal does not.
    """
    handler = _StandardStreams()
    handler.setFormatter(_Formatter(times))
    log.handlers = [handler]
    log.propagate = False
    log.setLevel(logging.INFO)


def log_report(text: str) -> None:
    """Logs a report that is laid out in columns and wrapped, so its lines get no times."""
    log.info(text, extra={"is_report": True})


class _Formatter(logging.Formatter):
    """Escapes control characters, since messages quote other programs' and users' words."""

    def __init__(self, times: bool) -> None:
        super().__init__()
        self._times = times

    def format(self, record: logging.LogRecord) -> str:
        text = printable_lines(super().format(record))
        if record.levelno == logging.WARNING:
            text = f"warning: {text}"
        if record.levelno >= logging.WARNING:
            text = f"outlast: {text}"
        if not self._times or getattr(record, "is_report", False):
            return text
        time = self.formatTime(record, "%Y-%m-%d %H:%M:%S")
        return "\n".join(line and f"{time} {line}" for line in text.split("\n"))


class _StandardStreams(logging.Handler):
    """Writes to whatever the standard streams are now, and never raises.

    A closed terminal must not end a run, and the log may lie on the very disk that is full.
    """

    def createLock(self) -> None:
        """Takes no lock, so that a thread blocked on one stream holds up nobody on the other."""
        self.lock = None

    def handle(self, record: logging.LogRecord) -> bool:
        stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout
        try:
            stream.write(f"{self.format(record)}\n")
            stream.flush()
        except (OSError, ValueError):
            return False
        return True
