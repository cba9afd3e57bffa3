"""Starts a node's torchruns. Each leaves a sleeping copy of itself, which is woken as the next."""

import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence

from ...run.link.messages import ForkServerReady, Wake
from ..channel import Channel
from ..waiting import Condition
from .machine import is_in_a_job
from .process import Process

# The ranks inherit the ignored signal, as long as torchrun sets no handler for it.
_DEAF_TO_SIGTERM = (
    *("/bin/sh", "-c", 'trap "" TERM; exec "$@"', "sh"),
    *("env", "PET_SIGNALS_TO_HANDLE=SIGINT,SIGHUP,SIGQUIT"),
)


class Torchruns:
    def __init__(
        self,
        ranks: int,
        script: Sequence[str],
        environment: Mapping[str, str],
        changes: Condition,
        warn: Callable[[str], None],
    ) -> None:
        self.ranks = ranks
        self._command = [sys.executable, "-m", "outlast.train.entry.torchrun", str(ranks), *script]
        self._environment, self._changes, self._warn = environment, changes, warn
        self._reserve: tuple[Process, Channel] | None = None
        self._warning: str | None = None

    def start(self, environment: dict[str, str], on_exit: Callable[[], None]) -> Process:
        if self._reserve and self._reserve[0].alive:
            (process, channel), self._reserve = self._reserve, None
            process.on_exit = on_exit
            channel.send(Wake(environment))
            return process
        started = subprocess.Popen(
            [*(_DEAF_TO_SIGTERM if is_in_a_job() else ()), *self._command],
            env={**self._environment, **environment},
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )
        started.returncode = 0  # or subprocess would reap it, before its exit code has been read
        return Process(started.pid, on_exit)

    def hold(self, pid: int, channel: Channel, hello: ForkServerReady) -> None:
        def bury() -> None:
            process.reap()
            self._changes.notify_all()

        if self._reserve:
            self._reserve[0].signal(signal.SIGKILL)
        process = Process(pid, bury)
        self._reserve = process, channel
        if hello.warning and hello.warning != self._warning:
            self._warn(hello.warning)
        self._warning = hello.warning

    async def drop_reserve(self, seconds: float) -> None:
        if self._reserve:
            (process, _), self._reserve = self._reserve, None
            process.signal(signal.SIGKILL)
            await self._changes.until(lambda: not process.alive, seconds)
