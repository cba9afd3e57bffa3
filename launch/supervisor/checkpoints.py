"""Follows the shards that agents write, and gets snapshots onto disk before they would be lost."""

import asyncio
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Literal

from ...run.checkpoint.snapshot import Damaged
from ...run.journal.events import Saved
from ...run.saving.intervals import IntervalTuner
from ...run.saving.store import CheckpointStore
from ...run.system.backoff import Backoff
from ...run.text import duration
from .. import protocol as wire
from ..policy.snapshots import CompleteSet
from ..waiting import in_thread
from . import clock
from .connections import AgentConnections
from .services import Services
from .shutdown import GracefulShutdown

_TRIES = 3
_RETRIES = Backoff(1.0, 5.0)
# Slurm's SIGKILL follows its SIGTERM after 30 s, and the run has yet to be handed on.
_ENDING_JOB_SECONDS = 15.0


@dataclass
class _Save:
    """The ranks whose shards of one save have been written, or have failed to be."""

    written: set[int] = field(default_factory=set)
    failed: set[int] = field(default_factory=set)
    seconds: float = 0.0


class CheckpointCommitter:
    """Commits each save once its shards are written, and knows which checkpoints can be loaded.

    The journal's `saved_step` cannot say that. When the ranks find a checkpoint damaged, it falls
    only once they have restored another, which is how a run knows that it must not start over.
    """

    def __init__(
        self,
        services: Services,
        connections: AgentConnections,
        shutdown: GracefulShutdown,
        store: CheckpointStore,
        steps: list[int],
        tuner: IntervalTuner,
        *,
        on_milestone: Callable[[int], None],
        on_failure: Callable[[], None],
    ) -> None:
        """`steps` are on disk. `on_milestone` gets each step that is saved and has a job."""
        self.steps = set(steps)
        """The checkpoints on disk, less those that the ranks have rejected."""
        self.problem: str | None = None
        """Why the last save failed, if it did."""
        self._services = services
        self._connections = connections
        self._shutdown = shutdown
        self._store = store
        self._tuner = tuner
        self._on_milestone = on_milestone
        self._on_failure = on_failure
        self._checkpoints = services.run.checkpoints
        self._open: dict[wire.SnapshotSetId, _Save] = defaultdict(_Save)
        self._lost_copies: set[tuple[str, wire.SnapshotKey]] = set()
        self._failed_writes: Counter[str] = Counter()
        self._last_commit = 0
        self._waiting = False
        """The run has said that it waits for storage, and does not say so at every try."""
        self._checkpoints_lock = asyncio.Lock()
        self._in_background: set[asyncio.Task[None]] = set()

    @property
    def newest(self) -> int:
        return max(self.steps, default=0)

    def shard_written(self, node: str, shard: wire.ShardWritten) -> None:
        """Takes in how one write ended, and closes the save once every rank's has."""
        key, save = shard.key, self._open[shard.key.set_id]
        save.seconds = max(save.seconds, shard.seconds)
        if shard.error is None:
            save.written.add(key.rank)
            save.failed.discard(key.rank)
        else:
            if not save.failed:
                self._fail(key.step, f"{node}: {shard.error}")
            save.failed.add(key.rank)
            self._failed_writes[node] += 1
            if shard.copy_is_lost:
                self._lost_copies.add((node, key))
        if len(save.written) + len(save.failed) >= key.ranks:
            del self._open[key.set_id]
            self._start(self._close(key.step, key.attempt, save))

    def reject(self, step: int, reason: str) -> None:
        """Sets aside a checkpoint that the ranks could not load."""
        if step in self.steps:
            self.steps.remove(step)
            self._start(self._set_aside(step, reason))

    def pin_before(self, spike: int) -> None:
        """Keeps the last checkpoint before a loss spike, for a rewind to go back to."""
        self._start(self._pin_before(spike))

    async def prune(self) -> None:
        """Applies retention anew, if anything has been committed."""
        if self._last_commit in self.steps:
            self._start(self._prune(self._last_commit))
            timeout = self._services.settings.watchdog.storage_seconds
            await asyncio.wait(self._in_background, timeout=timeout)

    async def settle(self) -> None:
        """Waits for the writes and commits that are under way."""
        await self._flush({node: [] for node in self._connections.present})

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Commits and prunes nothing meanwhile, and lists the checkpoints anew afterwards."""
        await self.settle()
        async with self._checkpoints_lock:
            yield
            self.steps = set(await self._services.from_storage(self._checkpoints.steps))

    async def flush_to_disk(self, in_memory: Sequence[CompleteSet], *, wait: bool) -> bool:
        """Gets the newest of these sets that is still whole onto disk.

        Gives False if storage refuses it. The caller must then keep it, if it has a choice. With
        `wait`, it tries until `watchdog.storage_seconds`, a second Ctrl-C or the job's end.
        """
        deadline = clock.monotonic() + self._services.settings.watchdog.storage_seconds
        await self.settle()
        try:
            for snapshots in in_memory:
                if (outcome := await self._write_set(snapshots, deadline, wait)) != "lost":
                    return outcome == "stored"
        finally:
            self._waiting = False
        return True

    async def _write_set(
        self, snapshots: CompleteSet, deadline: float, wait: bool
    ) -> Literal["stored", "refused", "lost"]:
        """Has the set's holders write it, again and again. It is lost if a shard has no holder."""
        shutdown = self._shutdown
        for tries in itertools.count():
            if self.newest >= snapshots.step:
                return "stored"
            if self._writers(snapshots) is None:
                return "lost"
            if shutdown.job_is_ending:
                deadline = min(deadline, self._last_try_in_job())
            if tries and clock.monotonic() >= deadline:
                break
            pause = _RETRIES.pause(tries - 1) if tries else 0.0
            if tries < _TRIES:
                await asyncio.sleep(pause)
            elif not wait or shutdown.is_immediate:
                break
            else:
                self._say_why_it_waits(snapshots.step, deadline)
                await self._services.changes.until(lambda: shutdown.is_immediate, pause)
            self._open[snapshots.set_id].failed.clear()
            await self._flush(self._writers(snapshots) or {})
        self.problem = self.problem or f"step {snapshots.step} could not be saved in time"
        return "refused"

    def _last_try_in_job(self) -> float:
        """Gives the deadline in a job that is being ended: late in its grace time, if any."""
        soon, end = clock.monotonic() + _ENDING_JOB_SECONDS, self._shutdown.job_ends_at
        return max(soon, end - _ENDING_JOB_SECONDS) if end and end < math.inf else soon

    def _say_why_it_waits(self, step: int, deadline: float) -> None:
        if not self._waiting:
            self._waiting = True
            timeout = duration(deadline - clock.monotonic())
            self._services.warn(
                f"step {step} is only in the nodes' memory. Waiting up to {timeout} for storage "
                f"to take it: make room in {self._checkpoints.folder}, or mend what refuses it"
            )

    def _writers(self, snapshots: CompleteSet) -> dict[str, list[wire.SnapshotKey]] | None:
        """Gives who is to write each missing shard, or None if nobody holds one of them.

        Nodes whose writes have failed come last, since storage may be broken on one alone.
        """
        written = self._open[snapshots.set_id].written
        nodes = set(self._connections.present)
        keys: dict[str, list[wire.SnapshotKey]] = defaultdict(list)
        for key, holders in snapshots.holders.items():
            if key.rank not in written:
                able = [n for n in holders if n in nodes and (n, key) not in self._lost_copies]
                if not able:
                    return None
                keys[min(able, key=lambda n: (self._failed_writes[n], len(keys[n])))].append(key)
        return keys

    async def keep_milestones(self, resumed: CompleteSet) -> None:
        """Saves the resumed step in place of a milestone whose save a failure has cut short."""
        passed = range(self.newest + 1, resumed.step + 1)
        if due := list(filter(self._services.settings.checkpoint.is_milestone, passed)):
            await self.settle()
            if not self.steps.issuperset(due):
                await self.flush_to_disk([resumed], wait=False)

    async def _flush(self, keys: dict[str, list[wire.SnapshotKey]]) -> None:
        timeout = self._services.settings.watchdog.storage_seconds
        requests = {node: wire.FlushSnapshots(its_keys) for node, its_keys in keys.items()}
        await self._connections.ask(requests, wire.Acknowledged, timeout)
        if self._in_background:
            await asyncio.wait(self._in_background, timeout=timeout)

    def _start(self, work: Coroutine[None, None, None]) -> None:
        """Starts work on the checkpoints folder in the background, behind all earlier work."""

        async def locked() -> None:
            async with self._checkpoints_lock:
                try:
                    await work
                except OSError as error:
                    self._services.warn(f"the checkpoints folder cannot be tidied: {error}")

        task = self._services.tasks.start(locked())
        self._in_background.add(task)
        task.add_done_callback(self._in_background.discard)

    async def _close(self, step: int, attempt: int, save: _Save) -> None:
        """Commits a save whose writers are all done, and prunes older checkpoints."""
        services = self._services
        try:
            events = await in_thread(self._store.commit, attempt, step, save.seconds)
        except (OSError, Damaged) as error:
            if not save.failed and step not in self.steps:
                self._fail(step, str(error))
            return
        for event in events:
            services.journal.write(event)
            if isinstance(event, Saved):
                self._note_saved(event)
        if events:
            for older in [name for name in self._open if name[:2] <= (step, attempt)]:
                del self._open[older]
            self._last_commit = step
            await self._prune(step)

    async def _prune(self, committed: int) -> None:
        self.steps.difference_update(await in_thread(self._store.prune, committed))

    def _note_saved(self, saved: Saved) -> None:
        self.steps.add(saved.step)
        self.problem = None
        self._failed_writes.clear()
        self._tuner.write_seconds.append(saved.seconds)
        if self._services.settings.checkpoint.has_job(saved.step):
            self._on_milestone(saved.step)

    async def _set_aside(self, step: int, reason: str) -> None:
        self._services.warn(await in_thread(self._checkpoints.reject, step, reason))

    async def _pin_before(self, spike: int) -> None:
        for event in await in_thread(self._store.pin_before, spike):
            self._services.journal.write(event)

    def _fail(self, step: int, reason: str) -> None:
        self._on_failure()
        self.problem = f"step {step} could not be saved ({reason})"
        if not self._waiting:
            self._services.warn(f"{self.problem}. Earlier checkpoints are untouched")
