"""Linux process facts that psutil does not offer, or not exactly."""

import contextlib
import os
import signal
import socket
import time
from pathlib import Path

import msgspec

from .. import IMPORTED_AT
from .linux import prctl

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
# Positions in /proc/PID/stat, counted from the field after the command's name.
_STATE, _START_TICKS, _EXIT_STATUS = 0, 19, 49


class ProcessId(msgspec.Struct, frozen=True):
    """Names one process for good: a pid alone is reused, and means nothing on another host."""

    host: str
    pid: int
    pid_space: str
    start_ticks: int

    @classmethod
    def current(cls) -> "ProcessId":
        return cls.of(os.getpid())

    @classmethod
    def of(cls, pid: int) -> "ProcessId":
        """Identifies a process on this host that has not been reaped."""
        return cls(socket.gethostname(), pid, _pid_space(), int(_stat(pid)[_START_TICKS]))

    def is_alive(self) -> bool | None:
        """Whether the process is running, or None if that cannot be seen from here."""
        if self.pid_space != _pid_space():
            return None
        stat = _stat(self.pid)
        return bool(stat) and stat[_STATE] != "Z" and int(stat[_START_TICKS]) == self.start_ticks

    def kill(self, seconds: float) -> None:
        """Kills the process if it can be seen from here, and waits up to `seconds` for it to go."""
        deadline = time.monotonic() + seconds
        with contextlib.suppress(ProcessLookupError):
            while self.is_alive() and time.monotonic() < deadline:
                os.kill(self.pid, signal.SIGKILL)
                time.sleep(0.05)


def _pid_space() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{Path('/proc/self/ns/pid').stat().st_ino}"


def _stat(pid: int) -> list[str]:
    try:
        return Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
    except OSError:
        return []


def seconds_alive() -> float:
    """Gives the time since Outlast began to run in this process.

    The kernel's start time would include whatever the process did before an `exec`, such as a
    wrapper that installs Outlast or waits for something.
    """
    return time.monotonic() - IMPORTED_AT


def exit_code(pid: int) -> int | None:
    """Gives the exit code of another parent's dead child, or None once it has been reaped.

    The code is negative for a signal.
    """
    stat = _stat(pid)
    if not stat or stat[_STATE] != "Z":
        return None
    return os.waitstatus_to_exitcode(int(stat[_EXIT_STATUS]))


def nice_session(pid: int, nice: int) -> None:
    """Sets the CPU priority of a process's session.

    Outside a cgroup, Linux shares the CPU between sessions first, and each rank has its own.
    """
    with contextlib.suppress(FileNotFoundError, PermissionError, ProcessLookupError):
        while True:
            try:
                Path(f"/proc/{pid}/autogroup").write_text(str(nice))
                return
            except BlockingIOError:  # one change in 100 ms is allowed, over all ordinary users
                time.sleep(0.1)


def name_process(name: str) -> None:
    """Sets the name, of up to 15 bytes, that `top` shows. A fork keeps its parent's otherwise."""
    Path("/proc/self/comm").write_text(name)


def die_with_parent() -> None:
    """Has the kernel kill this process when its parent dies, even if it is stopped or stuck."""
    prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def wake_when_orphaned() -> None:
    """Has the kernel continue this process, if it is stopped, when its parent dies."""
    prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)


def adopt_orphans() -> None:
    """Makes descendants that lose their parent this process's children, for it to reap."""
    prctl(_PR_SET_CHILD_SUBREAPER, 1)
