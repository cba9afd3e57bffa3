"""Follows the shards that agents write, and gets snapshots onto disk before they would be lost."""

import asyncio
import itertools
import math
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Literal

from ...run.checkpoint.snapshot import Damaged
from ...run.journal.events import Saved
from ...run.saving.intervals import IntervalTuner
from ...run.text import duration
from .. import protocol as wire
from ..policy.snapshots import CompleteSet
from ..waiting import in_thread
from .context import Context
from .milestones import Milestones

_TRIES = 3
_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 1.0, 5.0
# Slurm's SIGKILL follows its SIGTERM after 30 s, and the run has yet to be handed on.
_ENDING_JOB_SECONDS = 15.0


@dataclass
class _Save:
    written: set[int] = field(default_factory=set)
    failed: set[int] = field(default_factory=set)
    seconds: float = 0.0


class CheckpointCommitter:
    def __init__(
        self, context: Context, tuner: IntervalTuner, milestones: Milestones, steps: list[int]
    ) -> None:
        self._milestones = milestones
        self._context, self._tuner, self._checkpoints = context, tuner, context.run.checkpoints
        self.steps = set(steps)
        """Committed."""
        self.problem: str | None = None
        """Why the last save failed, if it did."""
        self._open: dict[tuple[int, int, int], _Save] = defaultdict(_Save)
        self._lost_copies: set[tuple[str, wire.SnapshotKey]] = set()
        self._failed_writes: Counter[str] = Counter()
        self._waiting = False
        """For storage, which has been said once and is not said at every try."""
        self._checkpoints_lock = asyncio.Lock()
        self._chores: set[asyncio.Task[None]] = set()

    @property
    def newest(self) -> int:
        return max(self.steps, default=0)

    def shard_written(self, node: str, shard: wire.ShardWritten) -> None:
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
            self._chore(self._close(key.step, key.attempt, save))

    def reject(self, step: int, reason: str) -> None:
        if step in self.steps:
            self.steps.remove(step)
            self._chore(self._set_aside(step, reason))

    def pin_before(self, spike: int) -> None:
        self._chore(self._pin_before(spike))

    async def settle(self) -> None:
        """Waits for the writes and commits that are under way."""
        await self._flush({node: [] for node in self._context.connections.nodes})

    @asynccontextmanager
    async def at_rest(self) -> AsyncIterator[None]:
        """Nothing is committed or pruned meanwhile, and the shelf is read anew afterwards."""
        await self.settle()
        async with self._checkpoints_lock:
            yield
            self.steps = set(await self._context.from_storage(self._checkpoints.steps))

    async def secure(self, in_memory: Sequence[CompleteSet], *, wait: bool) -> bool:
        """Gets the newest of these sets that is still whole onto disk.

        Gives False if storage refuses it. The caller must then keep it, if it has a choice. With
        `wait`, it tries until `watchdog.storage_seconds`, a second Ctrl-C or the job's end.
        """
        deadline = time.monotonic() + self._context.settings.watchdog.storage_seconds
        await self.settle()
        try:
            for snapshots in in_memory:
                if (outcome := await self._store(snapshots, deadline, wait)) != "lost":
                    return outcome == "stored"
        finally:
            self._waiting = False
        return True

    async def _store(
        self, snapshots: CompleteSet, deadline: float, wait: bool
    ) -> Literal["stored", "refused", "lost"]:
        context = self._context
        for turn in itertools.count():
            if self.newest >= snapshots.step:
                return "stored"
            if self._writers(snapshots) is None:
                return "lost"
            if context.job_is_ending:
                deadline = min(deadline, self._last_try_in_job())
            if turn and time.monotonic() >= deadline:
                break
            if turn < _TRIES:
                await asyncio.sleep(_RETRY_SECONDS * turn)
            elif not wait or context.stop == "now":
                break
            else:
                self._say_why_it_waits(snapshots.step, deadline)
                pause = min(_RETRY_SECONDS * turn, _LONGEST_RETRY_SECONDS)
                await context.changes.until(lambda: context.stop == "now", pause)
            self._open[snapshots.name].failed.clear()
            await self._flush(self._writers(snapshots) or {})
        self.problem = self.problem or f"step {snapshots.step} could not be saved in time"
        return "refused"

    def _last_try_in_job(self) -> float:
        """For a job that is being ended: near the end of its grace time, if it has one."""
        soon, end = time.monotonic() + _ENDING_JOB_SECONDS, self._context.job_ends_at
        return max(soon, end - _ENDING_JOB_SECONDS) if end and end < math.inf else soon

    def _say_why_it_waits(self, step: int, deadline: float) -> None:
        if not self._waiting:
            self._waiting, patience = True, duration(deadline - time.monotonic())
            self._context.warn(
                f"step {step} is only in the nodes' memory. Waiting up to {patience} for storage "
                f"to take it: make room in {self._checkpoints.folder}, or mend what refuses it"
            )

    def _writers(self, snapshots: CompleteSet) -> dict[str, list[wire.SnapshotKey]] | None:
        """Who is to write each missing shard. None if one of them is held by nobody.

        Nodes whose writes have failed come last, since storage may be broken on one alone.
        """
        written, nodes = self._open[snapshots.name].written, self._context.connections.nodes
        keys: dict[str, list[wire.SnapshotKey]] = defaultdict(list)
        for key, holders in snapshots.holders.items():
            if key.rank not in written:
                able = [n for n in holders if n in nodes and (n, key) not in self._lost_copies]
                if not able:
                    return None
                keys[min(able, key=lambda n: (self._failed_writes[n], len(keys[n])))].append(key)
        return keys

    async def keep_milestones(self, resumed: CompleteSet) -> None:
        """A failure may have cut one short. The resumed step is then saved, to stand in for it."""
        passed = range(self.newest + 1, resumed.step + 1)
        if due := list(filter(self._context.settings.checkpoint.is_milestone, passed)):
            await self.settle()
            if not self.steps.issuperset(due):
                await self.secure([resumed], wait=False)

    async def _flush(self, keys: dict[str, list[wire.SnapshotKey]]) -> None:
        patience = self._context.settings.watchdog.storage_seconds
        requests = {node: wire.FlushSnapshots(its_keys) for node, its_keys in keys.items()}
        await self._context.connections.ask(requests, wire.Acknowledged, patience)
        if self._chores:
            await asyncio.wait(self._chores, timeout=patience)

    def _chore(self, work: Coroutine[None, None, None]) -> None:
        async def in_turn() -> None:
            async with self._checkpoints_lock:
                try:
                    await work
                except OSError as error:
                    self._context.warn(f"the checkpoints folder cannot be tidied: {error}")

        task = self._context.tasks.start(in_turn())
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)

    async def _close(self, step: int, attempt: int, save: _Save) -> None:
        context = self._context
        try:
            events = await in_thread(context.store.commit, attempt, step, save.seconds)
        except (OSError, Damaged) as error:
            if not save.failed and step not in self.steps:
                self._fail(step, str(error))
            return
        for event in events:
            context.journal.write(event)
            if isinstance(event, Saved):
                self._note(event)
        if events:
            for older in [name for name in self._open if name[:2] <= (step, attempt)]:
                del self._open[older]
            self.steps.difference_update(await in_thread(context.store.prune, step))

    def _note(self, saved: Saved) -> None:
        self.steps.add(saved.step)
        self.problem = None
        self._failed_writes.clear()
        self._tuner.write_seconds.append(saved.seconds)
        if self._context.settings.checkpoint.has_job(saved.step):
            self._milestones.follow(saved.step)

    async def _set_aside(self, step: int, reason: str) -> None:
        self._context.warn(await in_thread(self._checkpoints.reject, step, reason))

    async def _pin_before(self, spike: int) -> None:
        for event in await in_thread(self._context.store.pin_before, spike):
            self._context.journal.write(event)

    def _fail(self, step: int, reason: str) -> None:
        self._context.failed_saves += 1
        self.problem = f"step {step} could not be saved ({reason})"
        if not self._waiting:
            self._context.warn(f"{self.problem}. Earlier checkpoints are untouched")
