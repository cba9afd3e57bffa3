"""Starts a node's torchruns through a fork server, and watches processes for their exit."""

import asyncio
import contextlib
import functools
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from ...run.link.messages import ForkServerReady, Wake
from ...run.system import linux
from ...run.system.processes import exit_code
from ..channel import Channel
from ..protocol import KILL_SECONDS
from ..waiting import Condition

# The ranks inherit the ignored signal, as long as torchrun sets no handler for it.
_IGNORING_SIGTERM = (
    *("/bin/sh", "-c", 'trap "" TERM; exec "$@"', "sh"),
    *("env", "PET_SIGNALS_TO_HANDLE=SIGINT,SIGHUP,SIGQUIT"),
)


def is_in_a_job() -> bool:
    """Whether Slurm runs this. There SIGTERM is a warning to every process, with time to save."""
    return "SLURM_JOB_ID" in os.environ


@functools.cache
def python_path(code: Path) -> str:
    """Gives a PYTHONPATH on which this folder comes first."""
    first = str(code)
    if os.pathsep in first:  # which cannot be quoted, so the folder needs another name
        first = f"/proc/{os.getpid()}/fd/{os.open(code, os.O_RDONLY | os.O_DIRECTORY)}"
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return os.pathsep.join(dict.fromkeys(filter(None, [first, *inherited])))


class WatchedProcess:
    """A process whose exit calls `on_exit`, whoever its parent is.

    It is watched through a pidfd, which works for any process and cannot mistake a reused pid.
    """

    def __init__(self, pid: int, on_exit: Callable[[], None]) -> None:
        self.pid = pid
        self.alive = True
        self.exit_code: int | None = None
        """Negative for a signal. None while it lives, or if its parent reaped it first."""
        self._on_exit = on_exit
        self._descriptor = linux.pidfd_open(pid)
        asyncio.get_running_loop().add_reader(self._descriptor, self._exited)

    def hand_over(self, on_exit: Callable[[], None]) -> None:
        """Reports the exit to a new owner, in place of the one that it had."""
        self._on_exit = on_exit

    def signal(self, number: int) -> None:
        if self.alive:
            with contextlib.suppress(ProcessLookupError):
                linux.pidfd_send_signal(self._descriptor, number)

    def reap(self) -> None:
        """Reaps it and its process group, whom the agent adopted when their parents died."""
        for target in (self.pid, -self.pid):
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(target, os.WNOHANG)[0]:
                    pass

    def _exited(self) -> None:
        asyncio.get_running_loop().remove_reader(self._descriptor)
        os.close(self._descriptor)
        self.alive = False
        self.exit_code = exit_code(self.pid)
        self._on_exit()


class ForkServer:
    """Starts a node's torchruns, so that only the first pays for importing torch.

    Each torchrun forks a copy of itself once its imports are done. That copy, the server process,
    sleeps until it is woken as the next torchrun. Without one, a torchrun starts from nothing.
    """

    def __init__(self, ranks: int, script: Sequence[str], warn: Callable[[str], None]) -> None:
        self._command = [sys.executable, "-m", "outlast.train.entry.torchrun", str(ranks), *script]
        self._warn = warn
        self._server: tuple[WatchedProcess, Channel] | None = None
        self._server_exited = Condition()
        self._last_warning: str | None = None

    def start_torchrun(
        self, environment: Mapping[str, str], extra: dict[str, str], on_exit: Callable[[], None]
    ) -> WatchedProcess:
        """Wakes the server process as a torchrun, or else starts a new interpreter.

        `environment` is the same for all of a node's torchruns, so a fork has it already. `extra`
        holds the variables of this one alone.
        """
        if self._server:
            process, channel = self._server
            if process.alive:
                self._server = None
                process.hand_over(on_exit)
                channel.send(Wake(extra))
                return process
        wrapper = _IGNORING_SIGTERM if is_in_a_job() else ()
        started = subprocess.Popen(
            [*wrapper, *self._command],
            env={**environment, **extra},
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )
        started.returncode = 0  # Or subprocess would reap it before its exit code has been read.
        return WatchedProcess(started.pid, on_exit)

    def register(self, pid: int, channel: Channel, ready: ForkServerReady) -> None:
        """Takes on a server process that has just connected, and kills any earlier one."""

        def reap() -> None:
            process.reap()
            self._server_exited.notify_all()

        self._kill_server()
        process = WatchedProcess(pid, reap)
        self._server = process, channel
        if ready.warning and ready.warning != self._last_warning:
            self._warn(ready.warning)
        self._last_warning = ready.warning

    async def stop(self) -> None:
        """Kills the server process, so that the next torchrun does its imports anew."""
        if process := self._kill_server():
            await self._server_exited.until(lambda: not process.alive, KILL_SECONDS)

    def _kill_server(self) -> WatchedProcess | None:
        if self._server is None:
            return None
        process, _ = self._server
        self._server = None
        process.signal(signal.SIGKILL)
        return process
