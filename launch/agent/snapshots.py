"""What becomes of a staged snapshot: it is sealed, sent to the buddy, and sometimes written."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Container

from ...run.checkpoint.folder import CheckpointFolder
from ...run.checkpoint.snapshot import Damaged, is_intact, seal
from ...run.checkpoint.stored import shard_name
from ...run.link import messages as rank
from ...run.system.files import is_there
from ..channel import Address
from ..protocol import AgentWarning, ControlMessage, FetchSnapshots, ShardWritten, SnapshotKey
from ..waiting import Tasks, in_thread
from .peers import SnapshotTransport, over_memory
from .vault import Slot, SnapshotBuffers

_RETRY_SECONDS = (0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 1.0, 1.0, 1.0, 2.0)
_STORAGE_RETRY_SECONDS = 5.0


class SnapshotReplicator:
    def __init__(
        self,
        checkpoints: CheckpointFolder,
        secret: bytes,
        tell_supervisor: Callable[[ControlMessage], None],
        tell_rank: Callable[[int, rank.ToRank], None],
        on_error: Callable[[BaseException], None],
    ) -> None:
        self._checkpoints, self._tell_supervisor, self._tell_rank = (
            checkpoints,
            tell_supervisor,
            tell_rank,
        )
        self.buffers = SnapshotBuffers()
        self.transport = SnapshotTransport(self.buffers, secret, on_error)
        self.buddy: Address | None = None
        self.buddy_delay = self.disk_delay = 0.0
        """Rehearsed faults."""
        self._resumed: tuple[int, int, int] | None = None
        self._lent: dict[int, list[Slot]] = {}
        self._seals, self._pushes, self._writes = Tasks(on_error), Tasks(on_error), Tasks(on_error)

    def begin(self, resumed: tuple[int, int, int] | None, own_ranks: Container[int]) -> None:
        self._resumed, self._lent = resumed, {}
        self.buffers.keep_only(resumed, own_ranks)
        self.transport.accepting = True

    async def settle(self) -> list[SnapshotKey]:
        """Once the ranks are gone: ends transfers, and gives what is held. Writes go on."""
        self._lent = {}
        await self._seals.finish()
        await self._pushes.cancel()
        await self.transport.stop_accepting()
        return self.buffers.held()

    async def lend(self, number: int, need: rank.NeedSlots) -> None:
        slots = self._lent[number] = await self.buffers.provide(number, need.count, need.bytes)
        key = SnapshotKey(*self._resumed, number) if self._resumed else None
        restored = self.buffers.find(key) if key else None
        writing = [index for index, slot in enumerate(slots) if slot.writes]
        index = slots.index(restored) if restored else None
        self._tell_rank(number, rank.Slots([slot.path for slot in slots], index, writing))
        if key and restored:  # the buddy may be new, or may have been the one that died
            self._pushes.start(self._push(key, restored))

    def staging(self, number: int, index: int) -> None:
        self._lent[number][index].key = None

    def staged(self, key: SnapshotKey, staged: rank.Staged) -> None:
        self._seals.start(self._seal(key, self._lent[key.rank][staged.slot], staged))

    async def _seal(self, key: SnapshotKey, slot: Slot, staged: rank.Staged) -> None:
        await over_memory(seal, slot)
        slot.key = key
        if staged.to_buddy:
            self._pushes.start(self._push(key, slot))
        if staged.to_disk:
            self._start_write(key, slot)

    async def _push(self, key: SnapshotKey, slot: Slot) -> None:
        """Until it ends, all ranks skip their snapshots, and the last complete one stays whole."""
        await asyncio.sleep(self.buddy_delay)
        failures = 0
        while self.buddy:
            try:
                if await self.transport.push(self.buddy, key, slot):
                    break
                if not await self._verify(key, slot):
                    break
                problem = "it arrives damaged"
            except OSError as error:
                problem = str(error) or "it takes too long"
            await asyncio.sleep(_RETRY_SECONDS[min(failures, len(_RETRY_SECONDS) - 1)])
            failures += 1
            if failures == len(_RETRY_SECONDS):
                self._warn(f"snapshots are paused, as {_name(key)} cannot be sent: {problem}")
        self._tell_rank(key.rank, rank.Copied())

    async def fetch(self, fetch: FetchSnapshots) -> bool:
        return all(await asyncio.gather(*(self._obtain(*wanted) for wanted in fetch.holders)))

    async def _obtain(self, key: SnapshotKey, holders: list[Address]) -> bool:
        if (slot := self.buffers.find(key)) and await self._verify(key, slot):
            return True
        for holder in holders:
            try:
                if await self.transport.pull(holder, key):
                    return True
                self._warn(f"the buddy's copy of {_name(key)} is damaged or gone")
            except OSError as error:
                self._warn(f"{_name(key)} cannot be fetched: {error or 'it takes too long'}")
        return False

    async def _verify(self, key: SnapshotKey, slot: Slot) -> bool:
        if await over_memory(is_intact, slot):
            return True
        slot.key = None
        self._warn(f"{_name(key)} is damaged in memory, and was dropped")
        return False

    async def flush(self, keys: list[SnapshotKey]) -> None:
        for key in keys:
            if slot := self.buffers.find(key):
                self._start_write(key, slot)
            else:
                self._tell_supervisor(ShardWritten(key, 0.0, f"{_name(key)} is gone", True))
        await self._writes.finish()

    def _start_write(self, key: SnapshotKey, slot: Slot) -> None:
        slot.writes += 1
        self._writes.start(self._write(key, slot))

    async def _write(self, key: SnapshotKey, slot: Slot) -> None:
        began, problem, damaged = time.monotonic(), None, False
        await asyncio.sleep(self.disk_delay)
        try:
            await in_thread(
                self._checkpoints.write_shard, key.attempt, key.step, key.rank, slot.memory
            )
        except OSError as error:
            problem = str(error)
        except Damaged as error:
            problem, damaged, slot.key = str(error), True, None
        slot.writes -= 1
        self._tell_supervisor(ShardWritten(key, time.monotonic() - began, problem, damaged))
        with contextlib.suppress(KeyError, ValueError):  # the rank that staged it may be gone
            self._tell_rank(key.rank, rank.Written(self._lent[key.rank].index(slot)))

    async def flush_unasked(self, own_ranks: Container[int], seconds: float = 0.0) -> None:
        """With no supervisor to name a step: all nodes hold at least one of the last two.

        Storage that refuses them is tried for `seconds`, since they go when the agent does.
        """
        await self._writes.finish()
        deadline = time.monotonic() + seconds
        while True:
            await self.flush([key for key in await self._unstored() if key.rank in own_ranks])
            await self.flush(await self._unstored())
            if time.monotonic() >= deadline or not await self._unstored():
                return
            await asyncio.sleep(_STORAGE_RETRY_SECONDS)

    async def _unstored(self) -> list[SnapshotKey]:
        held = self.buffers.held()
        newest = sorted({key.set_id for key in held})[-2:]
        keys = [key for key in held if key.set_id in newest]
        try:
            return await in_thread(self._not_on_disk, keys)
        except OSError:  # better to write a step twice than not at all
            return keys

    def _not_on_disk(self, keys: list[SnapshotKey]) -> list[SnapshotKey]:
        checkpoints = self._checkpoints
        saved = max(checkpoints.steps(), default=0)
        return [
            key
            for key in keys
            if key.step > saved
            and not is_there(checkpoints.pending_path(key.attempt, key.step) / shard_name(key.rank))
        ]

    def _warn(self, text: str) -> None:
        self._tell_supervisor(AgentWarning(text))


def _name(key: SnapshotKey) -> str:
    return f"rank {key.rank}'s snapshot of step {key.step}"
