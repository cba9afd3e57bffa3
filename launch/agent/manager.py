"""Takes a node's workers through each attempt, and keeps a standby group warm for the next."""

import asyncio
import os
import signal
import time
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path

from ...run.directory import RunDirectory
from ...run.frozen import FrozenRun
from ...run.journal.events import Step
from ...run.link import messages as link
from ...run.runtime.environment import training_environment, watch_environment
from ...run.settings import Settings
from ...run.settings.kernels import WITHOUT_ENGINE, may_use_engine
from ...run.system.files import is_there
from ...run.system.logs import log
from ...run.text import plural, size
from ...run.user_code.copies import COPIES
from ...run.workload import Workload
from .. import protocol as wire
from ..health.findings import UNKILLABLE, HealthFinding
from ..health.gpus import used_memory
from ..topology import numa
from ..waiting import Tasks, in_thread
from . import diagnostics
from .processes import ForkServer, python_path
from .snapshots import SnapshotReplicator
from .stacks import read_stacks
from .workers import WorkerGroup

_REMEMBERED_STEPS = 10_000
_STANDBY_RESTART_SECONDS = 30.0
_PRIORITY_POLL_SECONDS = 0.3
_GPU_POLL_SECONDS = 0.1
# This is more than a standby's CUDA contexts and a desktop's own changes come to.
_GPU_SLACK_BYTES = 2_000_000_000


class WorkerManager:
    """Owns a node's worker groups: the present attempt's, and the standby for the next attempt.

    After `configure`, each attempt is a `warm_up`, a `launch` and a `halt`. The standby is the
    group that has not been launched, so between `warm_up` and `launch` the two are the same one.
    """

    def __init__(
        self,
        *,
        node: str,
        host: str,
        settings: Settings,
        workload: Workload,
        replicator: SnapshotReplicator,
        tasks: Tasks,
        tell_supervisor: Callable[[wire.ControlMessage], None],
    ) -> None:
        self.recent_steps: deque[Step] = deque(maxlen=_REMEMBERED_STEPS)
        """The last steps of all attempts, since a supervisor may die before it journals them."""
        self._node = node
        self._host = host
        self._settings = settings
        self._workload = workload
        self._replicator = replicator
        self._tasks = tasks
        self._tell_supervisor = tell_supervisor
        self._run = RunDirectory.of(settings)
        self._size = settings.cluster.ranks_per_node
        self._fork_server = ForkServer(self._size, workload.command, self._warn)
        self._frozen: FrozenRun | None = None

        # `configure` sets these.
        self._device: link.Device | None = None
        self._environment: dict[str, str] = {}
        self._standby_allowed = False
        self._idle_gpu_memory: list[int] | None = None
        self._cores: list[numa.Cores] | None = None

        self._current: WorkerGroup | None = None
        self._standby: WorkerGroup | None = None
        self._standby_is_outdated = False
        """It and the fork server were started for other code or settings."""
        self._standby_lock = asyncio.Lock()
        self._stacks_lock = asyncio.Lock()
        self._restart_standby_at = 0.0
        self._warming_up: asyncio.Task[object] | None = None
        self._is_spare = False

    @property
    def ranks(self) -> Sequence[int]:
        """The node's ranks in the present attempt."""
        return self._current.ranks if self._current else ()

    async def configure(self, request: wire.Configure) -> None:
        """Adopts the run's device. On GPUs, notes their idle memory and the cores near each."""
        self._standby_allowed = request.standby
        self._device = request.device
        self._environment = self._worker_environment(request.device)
        if request.device == "cuda":
            self._idle_gpu_memory = await in_thread(used_memory)
            self._cores, notice = await in_thread(numa.cores_for_ranks, self._size)
            if notice:
                self._warn(notice)

    def adopt(self, settings: Settings) -> None:
        """Takes on new settings. Workers that wait with another environment will be replaced."""
        self._settings = settings
        if self._device and (wanted := self._worker_environment(self._device)) != self._environment:
            self._environment = wanted
            self._standby_is_outdated = True

    def use(self, program: wire.Program | None) -> None:
        """Has all workers that start from now on run this program, if one is given."""
        if program:
            self._frozen = FrozenRun(Path(program.folder))
            self.adopt(Settings.model_validate_json(program.settings))

    async def preload(self, program: wire.Program) -> wire.Preloaded:
        """Replaces the standby while the ranks train, and answers once it is warm or has failed."""
        if not (self._current and self._current.is_launched):  # `warm_up` will say what to run
            return wire.Preloaded()
        self.use(program)
        async with self._standby_lock:
            await self._drop_outdated()
            if self._standby is None:  # at the usual priority, since a person waits for it
                self._standby = await self._start_group(standby=False)
            group = self._standby
        await group.changed.until(lambda: group.is_warm or group.has_failed)
        if not group.has_failed:
            return wire.Preloaded()
        told = [worker.failure.text for worker in group.workers.values() if worker.failure]
        last_line = told[0].strip().rpartition("\n")[2] if told else "its ranks died"
        return wire.Preloaded(f"{last_line} (see {self._run.node_log(self._node)})")

    async def warm_up(self, request: wire.WarmUp) -> wire.WarmedUp | None:
        """Gets a group ready to launch. Gives None if it fails first, which it reports itself."""
        self._warming_up = asyncio.current_task()
        self._is_spare = False
        self.use(request.program)
        group = await self._assign_warm_group(request)
        if not group.is_warm:
            return None
        pids = [group.workers[local_rank].process.pid for local_rank in range(group.size)]
        self._bind_to_cores(pids)
        await self._await_free_gpus()
        imports_done = group.workers[0].imports_done
        assert imports_done
        return wire.WarmedUp(pids, (self._host, imports_done.store_port or 0))

    async def launch(self, request: wire.Launch) -> None:
        """Begins an attempt, in which this node trains, is a spare, or is excluded."""
        self.use(request.program)
        self._replicator.buddy = request.buddy
        self._replicator.begin(request.resumed, self.ranks)
        self._is_spare = request.config is None and not request.excluded
        if request.config and (group := self._current):
            self._standby = None
            group.launch(request.config, self._node)
            log.info("attempt %d launched, with %s here", group.attempt, _name_ranks(group.ranks))
        elif request.excluded:
            await self._drop_standby_and_fork_server()

    async def halt(self, drop_unready: bool) -> wire.Halted:
        """Ends the attempt. Says which ranks had failed, and which snapshots the node holds."""
        if self._warming_up:
            self._warming_up.cancel()
        exits: list[wire.RankExit] = []
        findings: list[HealthFinding] = []
        if group := self._current:
            exits = group.rank_exits()
            findings = await self._end_attempt(group, drop_unready)
            await diagnostics.attach_logs(exits, group.attempt, self._run, self._node)
            log.info(
                "attempt %d halted, with %s here", group.attempt, plural(len(exits), "failure")
            )
        self._current = None
        return wire.Halted(exits, await self._replicator.settle(), findings)

    async def shut_down(self) -> None:
        """Kills every process that the manager has started."""
        if self._current and self._current.is_launched:
            await self._current.kill()
        await self._drop_standby_and_fork_server()

    def heartbeat(self) -> wire.Heartbeat:
        if self._current is None:
            return wire.Heartbeat(0, {})
        return wire.Heartbeat(self._current.attempt, self._current.heartbeats())

    def keep_standby_warm(self) -> None:
        """Starts a standby if there is none, unless that would slow an attempt's start-up."""
        has_time = self._current.is_past_start_up if self._current else self._is_spare
        if self._standby_allowed and has_time:
            self._tasks.start(self._replenish_standby())

    def tell(self, rank: int, message: link.ToRank) -> None:
        if self._current:
            self._current.tell(rank, message)

    def tell_all(self, message: link.ToRank) -> None:
        """Sends a message to all ranks. `Stop` comes with SIGTERM where that must stop them."""
        if self._current:
            self._current.tell_all(message)
        if isinstance(message, link.Stop) and message.by_signal:
            self.signal_ranks(signal.SIGTERM)  # This is how torchrun itself would ask.

    def signal_ranks(self, number: signal.Signals) -> None:
        if self._current:
            self._current.signal_all(number)

    async def probe(self) -> wire.ProbeResults | None:
        return await diagnostics.probe(self._current, self._run) if self._current else None

    async def read_stacks(self) -> wire.StacksRead | None:
        async with self._stacks_lock:  # two readings at once would take each other's answers
            return await read_stacks(self._current) if self._current else None

    async def collect_evidence(self, ask_nccl: bool) -> None:
        if self._current:
            await diagnostics.collect_evidence(self._current, self._run, ask_nccl)

    async def _assign_warm_group(self, request: wire.WarmUp) -> WorkerGroup:
        """Gives the attempt the standby, or a new group if that will be warm sooner.

        Returns once the group is warm or has failed.
        """
        while True:
            async with self._standby_lock:
                await self._drop_outdated()
                if self._standby and self._standby.has_failed:
                    await self._drop_standby()
                if self._standby is None:
                    self._standby = await self._start_group(standby=False)
                group = self._standby
            self._current = group
            group.assign(request.attempt, request.first_rank)
            if await _await_imports(group):
                return group
            await self._drop_standby()

    async def _end_attempt(self, group: WorkerGroup, drop_unready: bool) -> list[HealthFinding]:
        """Kills a group that was launched. One that was not stays as the standby, if it is fit."""
        findings = []
        failed_to_start = group.failed_to_start
        if group.is_launched and (stuck := await group.kill()):
            message = f"processes {stuck} outlived SIGKILL by {wire.KILL_SECONDS:g} s"
            findings.append(HealthFinding(UNKILLABLE, "exclude", "hang", None, message))
        group.unassign()
        if failed_to_start:  # The fault may lie in the imports, which every fork inherits.
            await self._drop_standby_and_fork_server()
        elif drop_unready and not group.is_warm:
            await self._drop_standby()
        return findings

    async def _replenish_standby(self) -> None:
        async with self._standby_lock:
            await self._drop_outdated()
            if self._standby and self._standby.has_failed:
                self._warn("the standby died, and will be started again")
                self._restart_standby_at = time.monotonic() + _STANDBY_RESTART_SECONDS
                await self._drop_standby()
            if self._standby is None and time.monotonic() >= self._restart_standby_at:
                self._standby = await self._start_group(standby=True)

    async def _drop_outdated(self) -> None:
        if self._standby_is_outdated:
            self._standby_is_outdated = False
            await self._drop_standby_and_fork_server()

    async def _drop_standby(self) -> None:
        if group := self._standby:
            self._standby = None
            await group.kill()

    async def _drop_standby_and_fork_server(self) -> None:
        await self._drop_standby()
        await self._fork_server.stop()

    async def _start_group(self, *, standby: bool) -> WorkerGroup:
        group = WorkerGroup(
            self._size,
            self._fork_server,
            self._replicator,
            self._tasks,
            self._tell_supervisor,
            on_step=self.recent_steps.append,
        )
        await group.start(self._environment, standby=standby)
        return group

    def _worker_environment(self, device: link.Device) -> dict[str, str]:
        """Gives the workers' variables. The user's own override Outlast's choices for NCCL."""
        settings = self._settings
        defaults = dict(watch_environment(settings))
        required = {link.DEVICE: device, link.LISTEN_ADDRESS: self._host}
        if self._workload.uses_recipe:
            defaults |= training_environment(settings, device)
            if settings.recovery.fork_ranks:
                required[link.FORK_RANKS] = "1"
            if not may_use_engine(settings):
                required[WITHOUT_ENGINE] = "1"
        if not self._workload.stops_between_steps:
            required[link.HEED_SIGTERM] = "1"
        if self._frozen:
            required["PYTHONPATH"] = python_path(self._frozen.code)
            if text := self._frozen.script_text(self._workload.command):
                required[link.SCRIPT_TEXT] = str(text)
            if is_there(self._frozen.modules):
                required[COPIES] = str(self._frozen.modules)
        return {**defaults, **os.environ, **required}

    def _bind_to_cores(self, pids: Sequence[int]) -> None:
        """Binds each worker to the cores near its GPU, before it allocates anything large."""
        for pid, cores in zip(pids, self._cores or (), strict=False):
            if notice := numa.bind(pid, cores):
                self._warn(notice)

    async def _await_free_gpus(self) -> None:
        """Waits for the driver to free the last attempt's GPU memory, which can take seconds."""
        deadline = time.monotonic() + wire.KILL_SECONDS
        while self._idle_gpu_memory and (used := await in_thread(used_memory)):
            excess = max(now - idle for now, idle in zip(used, self._idle_gpu_memory, strict=False))
            if excess < _GPU_SLACK_BYTES:
                return
            if time.monotonic() > deadline:
                self._warn(f"a GPU still holds {size(excess)} that it did not at the start")
                return
            await asyncio.sleep(_GPU_POLL_SECONDS)

    def _warn(self, text: str) -> None:
        self._tell_supervisor(wire.AgentWarning(text))


async def _await_imports(group: WorkerGroup) -> bool:
    """Waits until the group is warm or has failed. Gives False if a new one would be faster.

    The priority is restored again and again, since a standby's workers start after its torchrun,
    and then lower their own.
    """
    while group.is_warm or group.restore_priority():
        if await group.changed.until(
            lambda: group.is_warm or group.has_failed, _PRIORITY_POLL_SECONDS
        ):
            return True
    return False


def _name_ranks(ranks: range) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {ranks[0]} to {ranks[-1]}"
