"""A process that the agent watches, whoever its parent is."""

import asyncio
import contextlib
import os
from collections.abc import Callable

from ...run.system import linux
from ...run.system.processes import exit_code


class Process:
    """Watched through a pidfd, which works for any process and cannot mistake a reused pid."""

    def __init__(self, pid: int, on_exit: Callable[[], None]) -> None:
        self.pid, self.alive, self.on_exit = pid, True, on_exit
        self.exit_code: int | None = None
        self._descriptor = linux.pidfd_open(pid)
        asyncio.get_running_loop().add_reader(self._descriptor, self._exited)

    def _exited(self) -> None:
        asyncio.get_running_loop().remove_reader(self._descriptor)
        os.close(self._descriptor)
        self.alive, self.exit_code = False, exit_code(self.pid)
        self.on_exit()

    def signal(self, number: int) -> None:
        if self.alive:
            with contextlib.suppress(ProcessLookupError):
                linux.pidfd_send_signal(self._descriptor, number)

    def reap(self) -> None:
        """With its group, since all became the agent's children when their parents died."""
        for target in (self.pid, -self.pid):
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(target, os.WNOHANG)[0]:
                    pass
