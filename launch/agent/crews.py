"""Keeps a crew warm for the next attempt, and has one ready when it is needed."""

import asyncio
import os
import time
from collections.abc import Callable, Sequence

from ...run.link import messages as rank
from ...run.runtime.environment import training_environment, watch_environment
from ...run.settings import Settings
from ...run.settings.kernels import WITHOUT_ENGINE, may_use_engine
from ...run.text import size
from ..health.gpus import used_memory
from ..protocol import KILL_SECONDS
from ..topology import numa
from ..waiting import Condition, in_thread
from .crew import Crew
from .torchruns import Torchruns

_RESPAWN_SECONDS = 30.0
_POLL_SECONDS = 0.1
_HURRY_SECONDS = 0.3
# More than the CUDA contexts of a standby and a desktop's own changes come to.
_GPU_SLACK_BYTES = 2_000_000_000


class Crews:
    def __init__(
        self,
        settings: Settings,
        script: Sequence[str],
        device: rank.Device,
        host: str,
        changes: Condition,
        warn: Callable[[str], None],
    ) -> None:
        self._size, self._device = settings.cluster.ranks_per_node, device
        self._changes, self._warn = changes, warn
        environment = {
            **watch_environment(settings),
            **({} if script else training_environment(settings, device)),
            **os.environ,
            **({rank.HEED_SIGTERM: "1"} if script else {}),
            **({rank.FORK_RANKS: "1"} if settings.recovery.fork_ranks and not script else {}),
            **({} if script or may_use_engine(settings) else {WITHOUT_ENGINE: "1"}),
            rank.DEVICE: device,
            rank.LISTEN_ADDRESS: host,
        }
        self._torchruns = Torchruns(self._size, script, environment, changes, warn)
        self._next: Crew | None = None
        self._respawn_at = 0.0
        self._lock = asyncio.Lock()
        self._idle_gpu_memory: list[int] | None = None
        self._cores: list[numa.Cores] | None = None

    async def survey_gpus(self) -> None:
        if self._device == "cuda":
            self._idle_gpu_memory = await in_thread(used_memory)
            self._cores, notice = await in_thread(numa.cores_for_ranks, self._size)
            if notice:
                self._warn(notice)

    def bind(self, crew: Crew) -> None:
        """Before the ranks allocate anything large, so that it lies near their GPUs too."""
        for local_rank, cores in enumerate(self._cores or ()):
            if notice := numa.bind(crew.members[local_rank].process.pid, cores):
                self._warn(notice)

    async def keep_warm(self) -> None:
        async with self._lock:
            if self._next and self._next.broken:
                self._warn("the standby died, and will be started again")
                self._respawn_at = time.monotonic() + _RESPAWN_SECONDS
                await self.drop_standby()
            if self._next is None and time.monotonic() >= self._respawn_at:
                self._next = await self._start({rank.STANDBY: "1"})

    async def await_warm(self, on_chosen: Callable[[Crew], None]) -> Crew:
        """The standby, or a new crew if that is sooner. Returns when it is warm or broken."""
        while True:
            async with self._lock:
                if self._next and self._next.broken:
                    await self.drop_standby()
                crew = self._next = self._next or await self._start({})
            on_chosen(crew)
            # Again and again, since the ranks start after their torchrun, and then give way too.
            while crew.warm or crew.hurry():
                if await self._changes.until(crew.is_settled, _HURRY_SECONDS):
                    return crew
            await self.drop_standby()

    def employ(self) -> None:
        """The crew has been launched, and is no longer this object's to replace or to kill."""
        self._next = None

    async def await_free_gpus(self) -> None:
        """The driver can take seconds to free a dead rank's memory."""
        deadline = time.monotonic() + KILL_SECONDS
        while self._idle_gpu_memory and (used := await in_thread(used_memory)):
            excess = max(now - idle for now, idle in zip(used, self._idle_gpu_memory, strict=False))
            if excess < _GPU_SLACK_BYTES:
                return
            if time.monotonic() > deadline:
                self._warn(f"a GPU still holds {size(excess)} that it did not at the start")
                return
            await asyncio.sleep(_POLL_SECONDS)

    async def drop_standby(self) -> None:
        crew, self._next = self._next, None
        if crew:
            await crew.kill(KILL_SECONDS)

    async def dismiss(self) -> None:
        """The next crew then starts from nothing."""
        await self.drop_standby()
        await self._torchruns.drop_reserve(KILL_SECONDS)

    async def _start(self, environment: dict[str, str]) -> Crew:
        crew = Crew(self._torchruns, self._changes)
        await crew.start(environment)
        return crew
