"""Turns the shards that agents write into checkpoints. Nobody else commits or removes one."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from ...run.checkpoint.snapshot import Damaged
from ...run.intervals import Pacer
from ...run.journal.events import Saved
from .. import protocol as wire
from ..judgement.snapshots import CompleteSet
from ..waiting import in_thread
from .context import Context
from .milestones import Milestones, pin_in_place_of

_TRIES = 3
_RETRY_SECONDS = 1.0


@dataclass
class _Save:
    written: set[int] = field(default_factory=set)
    failed: set[int] = field(default_factory=set)
    seconds: float = 0.0


class Saves:
    def __init__(
        self, context: Context, pacer: Pacer, milestones: Milestones, steps: list[int]
    ) -> None:
        self._milestones = milestones
        self._context, self._pacer, self._shelf = context, pacer, context.run.shelf
        self.steps = set(steps)
        """Committed."""
        self.problem: str | None = None
        """Why the last save failed, if it did."""
        self._open: dict[tuple[int, int, int], _Save] = defaultdict(_Save)
        self._shelf_lock = asyncio.Lock()
        self._chores: set[asyncio.Task[None]] = set()

    @property
    def newest(self) -> int:
        return max(self.steps, default=0)

    def shard_written(self, node: str, shard: wire.ShardWritten) -> None:
        key, save = shard.key, self._open[shard.key.set]
        save.seconds = max(save.seconds, shard.seconds)
        if shard.error is None:
            save.written.add(key.rank)
            save.failed.discard(key.rank)
        else:
            if not save.failed:
                self._fail(key.step, f"{node}: {shard.error}")
            save.failed.add(key.rank)
        if len(save.written) + len(save.failed) >= key.ranks:
            del self._open[key.set]
            self._chore(self._close(key.step, key.attempt, save))

    def reject(self, step: int, reason: str) -> None:
        if step in self.steps:
            self.steps.remove(step)
            self._chore(self._set_aside(step, reason))

    def pin_before(self, step: int, reason: str) -> int | None:
        earlier = max((each for each in self.steps if each < step), default=None)
        if earlier is not None:
            self._chore(self._pin(earlier, reason))
        return earlier

    async def settle(self) -> None:
        """Waits for the writes and commits that are under way."""
        await self._flush({node: [] for node in self._context.fleet.nodes})

    @asynccontextmanager
    async def at_rest(self) -> AsyncIterator[None]:
        """Nothing is committed or pruned meanwhile, and the shelf is read anew afterwards."""
        await self.settle()
        async with self._shelf_lock:
            yield
            self.steps = set(await self._context.from_storage(self._shelf.steps))

    async def secure(self, snapshots: CompleteSet) -> bool:
        """Gets these snapshots onto disk, from whichever nodes hold them."""
        await self.settle()
        for turn in range(_TRIES):
            if self.newest >= snapshots.step:
                break
            await asyncio.sleep(_RETRY_SECONDS * turn)
            written = self._open[snapshots.name].written
            keys: dict[str, list[wire.Key]] = defaultdict(list)
            for key, holders in snapshots.holders.items():
                alive = [node for node in holders if node in self._context.fleet.nodes]
                if not alive and key.rank not in written:
                    return False
                if key.rank not in written:
                    keys[alive[turn % len(alive)]].append(key)
            self._open[snapshots.name].failed.clear()
            await self._flush(keys)
        return self.newest >= snapshots.step

    async def keep_milestones(self, resumed: CompleteSet) -> None:
        """A failure may have cut one short, and the ranks will not come by that step again."""
        passed = range(self.newest + 1, resumed.step + 1)
        if due := list(filter(self._context.settings.checkpoint.is_milestone, passed)):
            await self.settle()
            lost = [step for step in due if step not in self.steps]
            if lost and await self.secure(resumed) and lost != [resumed.step]:
                self._chore(pin_in_place_of(self._context, lost[0], resumed.step))

    async def _flush(self, keys: dict[str, list[wire.Key]]) -> None:
        patience = self._context.settings.watchdog.storage_seconds
        requests = {node: wire.Flush(its_keys) for node, its_keys in keys.items()}
        await self._context.fleet.ask(requests, wire.Acknowledged, patience)
        if self._chores:
            await asyncio.wait(self._chores, timeout=patience)

    def _chore(self, work: Coroutine[None, None, None]) -> None:
        async def in_turn() -> None:
            async with self._shelf_lock:
                try:
                    await work
                except OSError as error:
                    self._context.warn(f"the checkpoints folder cannot be tidied: {error}")

        task = self._context.tasks.start(in_turn())
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)

    async def _close(self, step: int, attempt: int, save: _Save) -> None:
        if not save.failed and await self._commit(step, attempt, save):
            if not self._context.rewind_waits:
                retention = self._context.settings.checkpoint
                self.steps.difference_update(await in_thread(self._shelf.prune, retention, step))
            for older in [name for name in self._open if name[0] <= step]:
                del self._open[older]
                await in_thread(self._shelf.discard, older[1], older[0])
        else:  # on a full disk, its other shards would only keep it full
            await in_thread(self._shelf.discard, attempt, step)

    async def _commit(self, step: int, attempt: int, save: _Save) -> bool:
        began, journal = time.monotonic(), self._context.journal
        # The journal first: a checkpoint ahead of it would leave a gap in the run's steps.
        await in_thread(journal.sync)
        try:
            if await in_thread(journal.is_superseded) or journal.state.is_void(attempt):
                return False
            held = self._context.settings.checkpoint.has_job(step)
            size = await in_thread(self._shelf.commit, attempt, step, held)
        except (OSError, Damaged) as error:
            self._fail(step, str(error))
            return False
        self.steps.add(step)
        self.problem = None
        self._pacer.write_seconds.append(save.seconds + time.monotonic() - began)
        journal.write(Saved(step, size, self._pacer.write_seconds[-1]))
        if held:
            self._milestones.follow(step)
        return True

    async def _set_aside(self, step: int, reason: str) -> None:
        self._context.warn(await in_thread(self._shelf.reject, step, reason))

    async def _pin(self, step: int, reason: str) -> None:
        await in_thread(self._shelf.pin, step, reason)

    def _fail(self, step: int, reason: str) -> None:
        self._context.failed_saves += 1
        self.problem = f"step {step} could not be saved ({reason})"
        self._context.warn(f"{self.problem}. Earlier checkpoints are untouched")
