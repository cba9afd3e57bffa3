"""What a part is given, and what it finds."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

_GRACE_SECONDS = 10


@dataclass(frozen=True)
class Result:
    check: str
    status: Literal["pass", "FAIL", "figure", "skipped"]
    """A figure has no target to pass or fail."""
    text: str
    figures: dict[str, Any] = field(default_factory=dict)


def judged(check: str, passed: bool | None, text: str, **figures: Any) -> Result:
    status = "figure" if passed is None else "pass" if passed else "FAIL"
    return Result(check, status, text, figures)


class CommandFailed(Exception):
    pass


@dataclass(frozen=True)
class Context:
    part: str
    folder: Path
    device: Literal["cpu", "cuda"]
    kernels: str
    deadline: float

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    def python(self, *arguments: object, exits: Sequence[int] = (0,), logged: bool = False) -> str:
        """Gives standard output, unless it is `logged`. Errors always go to the part's log."""
        path = self.folder / f"{self.part}.log"
        with path.open("a") as log:
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=log if logged else subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
            )
            try:
                output, _ = process.communicate(timeout=self.deadline - time.monotonic())
            except subprocess.TimeoutExpired:
                raise CommandFailed(f"ran out of time; see {path}") from None
            finally:
                _end(process)
        if process.returncode not in exits:
            last = path.read_text(errors="replace").strip().rpartition("\n")[2]
            raise CommandFailed(f"exit status {process.returncode}: {last[:300]}; see {path}")
        return output or ""

    def outlast(self, *arguments: object, **options: Any) -> str:
        return self.python(Path(sys.executable).with_name("outlast"), *arguments, **options)


def _end(process: subprocess.Popen[str]) -> None:
    if process.poll() is None:
        process.terminate()
        try:
            process.wait(_GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
