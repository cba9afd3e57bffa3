"""Runs a checking program, for a limited time whatever it does."""

import contextlib
import os
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import IO

import psutil

from . import linux
from .timeouts import TimedOut, TimeLimit

GRACE_SECONDS = 10.0
_KEPT_BYTES = 4_000_000


@dataclass(frozen=True)
class CommandResult:
    """How a program ended, and the end of what it wrote."""

    status: int | None
    """None if it could not start or ran out of time, and then `errors` ends with which."""
    output: str
    errors: str

    @property
    def last_output(self) -> str:
        lines = f"{self.output}\n{self.errors}".splitlines()
        return " | ".join([line.strip() for line in lines if line.strip()][-3:])[-500:]


def run_command(
    command: Sequence[str], seconds: float, variables: Mapping[str, str] | None = None
) -> CommandResult:
    """Runs a program for up to `seconds`. However this ends, it and its children end too."""
    # Not pipes, which a stray child would hold open, and not /tmp, which may be what is wrong.
    with _memory_file() as output, _memory_file() as errors:

        def start() -> subprocess.Popen[bytes]:
            environment = {**os.environ, **(variables or {})}
            return subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=errors, env=environment
            )

        try:
            # Even starting a program blocks if it lies on a stalled mount.
            process = TimeLimit(command[0], GRACE_SECONDS)(start)
        except (TimedOut, OSError) as error:
            return CommandResult(None, "", str(error))
        try:
            return CommandResult(process.wait(seconds), _tail(output), _tail(errors))
        except subprocess.TimeoutExpired:
            return CommandResult(
                None, _tail(output), f"{_tail(errors)}\nno result within {seconds:g} s"
            )
        finally:
            _end(process)


def _end(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is not None:
        return
    # By descent, because torchrun gives each rank a process group of its own.
    parent = psutil.Process(process.pid)
    for member in [parent, *parent.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            member.kill()
    # One that is stuck in the driver cannot die yet.
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(GRACE_SECONDS)


def _memory_file() -> IO[bytes]:
    return os.fdopen(linux.memfd_create("outlast-check"), "w+b")


def _tail(file: IO[bytes]) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - _KEPT_BYTES))
    return file.read(_KEPT_BYTES).decode(errors="replace")
