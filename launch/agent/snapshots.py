"""Holds a node's snapshots in memory, replicates them to its buddy, and writes some to disk.

The replication invariant is that, once a snapshot has been replicated, some step is always whole
both on every rank's own node and on every buddy, so losing any one node loses none of it. The
ranks keep it by agreeing, in each step's all-reduce, to replicate a new snapshot only when every
rank has heard (`Copied`) that its buddy holds the previous one. If a buddy is slow, they all skip
snapshots and train on. So only two steps ever matter: the safe one, which is whole everywhere, and
the new one, which may be anywhere on its way. That is why a buddy needs two slots for each rank:
the offer of a new step proves that the step before it is safe, so the slot that holds anything
older may be overwritten. A rank needs the same two on its own node, and a third because a write to
disk reads straight from its slot and may outlast many snapshots. A rank has only one such write at
a time, so three suffice. A slot counts as holding a step only once it is sealed with checksums, or
has arrived and been verified, so a copy that was cut short is never taken for a snapshot.
"""

import asyncio
import contextlib
import gc
import mmap
import os
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Container

import msgspec

from ...run.checkpoint.folder import CheckpointFolder
from ...run.checkpoint.snapshot import Damaged, is_intact, seal
from ...run.checkpoint.stored import shard_name
from ...run.link import messages as link
from ...run.saving.host_memory import BUDDY_SLOTS, OWN_SLOTS, allot, room_for
from ...run.system import linux
from ...run.system.backoff import Backoff
from ...run.system.files import is_there
from ...run.system.logs import log
from ...run.text import plural
from .. import protocol as wire
from ..channel import Address, Channel
from ..protocol import SnapshotKey, SnapshotSetId
from ..waiting import Tasks, in_thread

# A transfer gets this long, and longer by its size at a rate that any cluster's network beats.
_TRANSFER_SECONDS = 20.0
_SLOWEST_BYTES_PER_SECOND = 5e6
# Hashing a snapshot smaller than this takes less time than starting a thread for it.
_INLINE_BYTES = 8_000_000
_PUSH_BACKOFF = Backoff(first=0.02, longest=2.0)
_PUSH_FAILURES_BEFORE_WARNING = 9
_STORAGE_RETRY_SECONDS = 5.0


class Slot:
    """Shared memory for one snapshot of one rank. It has no file name, and goes with the agent.

    The snapshot may fill only its start. A rank whose state has outgrown the slot enlarges it.
    """

    def __init__(self, size: int) -> None:
        self.key: SnapshotKey | None = None
        """Set only while the slot holds a whole, sealed snapshot."""
        self.writes = 0
        """How many writes to disk are reading it."""
        self._descriptor = linux.memfd_create("outlast-snapshot")
        allot(self._descriptor, size)
        self.memory = self._whole = memoryview(mmap.mmap(self._descriptor, size))
        """The bytes of the snapshot."""

    @property
    def size(self) -> int:
        return len(self.memory)

    def suits(self, size: int) -> bool:
        """Whether a snapshot of this size fits, and would leave no more than half unused."""
        return size <= os.fstat(self._descriptor).st_size <= 2 * size

    def set_size(self, size: int) -> None:
        """Takes the first `size` bytes for the snapshot."""
        if size > len(self._whole):
            self._whole = memoryview(mmap.mmap(self._descriptor, 0))
        self.memory = self._whole[:size]

    @property
    def path(self) -> str:
        """Where a rank can open it."""
        return f"/proc/{os.getpid()}/fd/{self._descriptor}"

    async def apply[T](self, work: Callable[[memoryview], T]) -> T:
        """Calls `work` on the slot's memory, in a thread unless the slot is small."""
        if self.size < _INLINE_BYTES:
            return work(self.memory)
        return await in_thread(work, self.memory)

    def __del__(self) -> None:
        os.close(self._descriptor)


class SnapshotBuffers:
    """A node's slots, by the rank whose snapshots they hold, whether it runs here or elsewhere."""

    def __init__(self) -> None:
        self._slots: dict[int, list[Slot]] = defaultdict(list)

    def held(self) -> list[SnapshotKey]:
        return [slot.key for slots in self._slots.values() for slot in slots if slot.key]

    def find(self, key: SnapshotKey) -> Slot | None:
        return next((slot for slot in self._slots[key.rank] if slot.key == key), None)

    async def provide(self, rank: int, count: int, size: int) -> list[Slot]:
        """Gives at least `count` slots for a rank, beginning with those that it already has."""
        slots = self._slots[rank]
        # A state can be smaller until it is restored, as an optimizer's is before its first step.
        size = max([size, *(slot.size for slot in slots if slot.key)])
        _free_all_but(slots, lambda slot: slot.key or slot.suits(size))
        while len(slots) < count:
            slots.append(await in_thread(Slot, size))
        return list(slots)

    async def vacate(self, rank: int, most: int, size: int) -> Slot:
        """Gives an empty slot to receive into. Once there are `most`, it empties the oldest.

        A slot that is being written to disk is never taken.
        """
        slots = self._slots[rank]
        is_growing = any(slot.key and slot.size < size for slot in slots)
        _empty_oldest(slots, most)
        _free_all_but(slots, lambda slot: slot.key or slot.writes or slot.suits(size))
        slot = next((slot for slot in slots if not (slot.key or slot.writes)), None)
        if slot is None:
            slot = await in_thread(Slot, room_for(size) if is_growing else size)
            slots.append(slot)
        slot.set_size(size)
        return slot

    def keep_only(self, resumed: SnapshotSetId | None, own_ranks: Container[int]) -> None:
        """Forgets every snapshot but the resumed set's, and frees other ranks' empty slots."""
        for key in self.held():
            if key.set_id != resumed and (slot := self.find(key)):
                slot.key = None
        for rank, slots in self._slots.items():
            if rank not in own_ranks:
                _free_all_but(slots, lambda slot: slot.key)


def _empty_oldest(slots: list[Slot], most: int) -> None:
    """Makes room for one more snapshot among `most` slots, unless there is some."""
    idle = [slot for slot in slots if not slot.writes]
    if idle and len(slots) >= most:
        min(idle, key=lambda slot: slot.key.set_id if slot.key else ()).key = None


def _free_all_but(slots: list[Slot], is_kept: Callable[[Slot], object]) -> None:
    if not all(map(is_kept, slots)):
        slots[:] = filter(is_kept, slots)
        # A transfer that was cut short leaves a cycle of references that holds its slot.
        gc.collect()


class _Offer(msgspec.Struct, tag=True):
    """Announces a snapshot's bytes: from a node to its buddy, or in answer to `_Pull`."""

    key: SnapshotKey
    bytes: int


class _Pull(msgspec.Struct, tag=True):
    """Asks another node for a snapshot. It answers with `_Offer`, or with None if it has none."""

    key: SnapshotKey


_requests: msgspec.json.Decoder[_Offer | _Pull] = msgspec.json.Decoder(_Offer | _Pull)
_offers: msgspec.json.Decoder[_Offer | None] = msgspec.json.Decoder(_Offer | None)
_yes_or_no = msgspec.json.Decoder(bool)


class SnapshotTransport:
    """Moves snapshots between agents, one per connection. The receiver verifies each."""

    def __init__(
        self, buffers: SnapshotBuffers, secret: bytes, on_error: Callable[[BaseException], None]
    ) -> None:
        self._buffers = buffers
        self._secret = secret
        self._arrivals = Tasks(on_error)
        self._accepting = False

    async def listen(self, host: str) -> Address:
        """Begins to serve other agents, and gives the address at which they reach this one."""
        self._server, address = await Channel.listen(host, self._secret, self._serve)
        return address

    def start_accepting(self) -> None:
        self._accepting = True

    async def stop_accepting(self) -> None:
        """Refuses pushes between attempts, so that a snapshot reported as held stays held."""
        self._accepting = False
        await self._arrivals.cancel()

    async def push(self, buddy: Address, key: SnapshotKey, slot: Slot) -> bool:
        """Sends a snapshot, and gives whether the buddy now holds it intact. May raise OSError."""
        async with _transfer_timeout(slot.size), self._connect(buddy) as channel:
            channel.send(_Offer(key, slot.size))
            is_needed = await channel.receive(_yes_or_no)
            if not is_needed:
                return True
            await channel.send_bulk(slot.memory)
            return await channel.receive(_yes_or_no)

    async def pull(self, holder: Address, key: SnapshotKey) -> bool:
        """Fetches a snapshot, and gives whether this node now holds it. May raise OSError."""
        async with self._connect(holder) as channel:
            channel.send(_Pull(key))
            async with _transfer_timeout(0):
                offer = await channel.receive(_offers)
            return offer is not None and await self._receive(channel, offer, OWN_SLOTS)

    @contextlib.asynccontextmanager
    async def _connect(self, address: Address) -> AsyncIterator[Channel]:
        with contextlib.closing(await Channel.connect(address, self._secret)) as channel:
            yield channel

    async def _serve(self, channel: Channel) -> None:
        request = await channel.receive(_requests)
        slot = self._buffers.find(request.key)
        if isinstance(request, _Pull):
            channel.send(_Offer(request.key, slot.size) if slot else None)
            if slot:
                async with _transfer_timeout(slot.size):
                    await channel.send_bulk(slot.memory)
        elif self._accepting:
            is_needed = slot is None
            channel.send(is_needed)
            if is_needed:
                await self._arrivals.start(self._accept_push(channel, request))

    async def _accept_push(self, channel: Channel, offer: _Offer) -> None:
        with contextlib.suppress(OSError):
            channel.send(await self._receive(channel, offer, BUDDY_SLOTS))

    async def _receive(self, channel: Channel, offer: _Offer, most_slots: int) -> bool:
        slot = await self._buffers.vacate(offer.key.rank, most_slots, offer.bytes)
        async with _transfer_timeout(offer.bytes):
            await channel.receive_bulk(slot.memory)
        if await slot.apply(is_intact):
            slot.key = offer.key
        return slot.key is not None


def _transfer_timeout(size: int) -> asyncio.Timeout:
    return asyncio.timeout(_TRANSFER_SECONDS + size / _SLOWEST_BYTES_PER_SECOND)


class SnapshotReplicator:
    """Seals what the node's ranks stage, sends it to the buddy, and writes it to disk if asked.

    An attempt runs from `begin` to `settle`. In it, each rank gets its slots from `lend`, and each
    snapshot is a `staging` and a `staged`. Between attempts the supervisor may `fetch` snapshots
    from other nodes, and `flush` them to disk. All this goes on even if the ranks have died.
    """

    def __init__(
        self,
        checkpoints: CheckpointFolder,
        secret: bytes,
        tell_supervisor: Callable[[wire.ControlMessage], None],
        tell_rank: Callable[[int, link.ToRank], None],
        on_error: Callable[[BaseException], None],
    ) -> None:
        self.buffers = SnapshotBuffers()
        self.transport = SnapshotTransport(self.buffers, secret, on_error)
        self.buddy: Address | None = None
        self.buddy_delay = 0.0
        """An injected fault: the seconds to wait before each push."""
        self.disk_delay = 0.0
        """An injected fault: the seconds to wait before each write."""
        self._checkpoints = checkpoints
        self._tell_supervisor = tell_supervisor
        self._tell_rank = tell_rank
        self._resumed: SnapshotSetId | None = None
        self._lent: dict[int, list[Slot]] = {}
        self._seals = Tasks(on_error)
        self._pushes = Tasks(on_error)
        self._writes = Tasks(on_error)

    def begin(self, resumed: SnapshotSetId | None, own_ranks: Container[int]) -> None:
        """Begins an attempt, and drops all snapshots but the set that it resumes from."""
        self._resumed = resumed
        self._lent = {}
        self.buffers.keep_only(resumed, own_ranks)
        self.transport.start_accepting()

    async def settle(self) -> list[SnapshotKey]:
        """Ends the transfers once the ranks are gone, and gives what is held. Writes go on."""
        self._lent = {}
        await self._seals.finish()
        await self._pushes.cancel()
        await self.transport.stop_accepting()
        return self.buffers.held()

    async def lend(self, rank: int, need: link.NeedSlots) -> None:
        """Sends a rank its slots, and says which of them holds the snapshot to resume from."""
        try:
            slots = await self.buffers.provide(rank, need.count, need.bytes)
        except OSError as error:
            self._tell_rank(rank, link.Slots([], None, [], error.strerror))
            return
        self._lent[rank] = slots
        key = SnapshotKey(*self._resumed, rank) if self._resumed else None
        restored = self.buffers.find(key) if key else None
        restored_index = slots.index(restored) if restored else None
        writing = [index for index, slot in enumerate(slots) if slot.writes]
        self._tell_rank(rank, link.Slots([slot.path for slot in slots], restored_index, writing))
        if key and restored:  # The buddy may be new, or may be the node that died.
            self._pushes.start(self._push(key, restored))

    def staging(self, rank: int, index: int) -> None:
        """Forgets what a slot held, since its rank is overwriting it."""
        self._lent[rank][index].key = None

    def staged(self, key: SnapshotKey, staged: link.Staged) -> None:
        """Seals a snapshot in the background, and then sends it where the rank has asked."""
        slot = self._lent[key.rank][staged.slot]
        slot.set_size(staged.bytes)
        self._seals.start(self._seal(key, slot, staged))

    async def fetch(self, request: wire.FetchSnapshots) -> bool:
        """Gets a verified copy of each snapshot, and gives whether it got them all."""
        fetches = (self._fetch_one(key, holders) for key, holders in request.holders)
        return all(await asyncio.gather(*fetches))

    async def flush(self, keys: list[SnapshotKey]) -> None:
        """Writes these snapshots to disk, and returns when no write is left."""
        for key in keys:
            if slot := self.buffers.find(key):
                self._start_write(key, slot)
            else:
                gone = f"{_describe(key)} is gone"
                self._tell_supervisor(wire.ShardWritten(key, 0.0, gone, copy_is_lost=True))
        await self._writes.finish()

    async def flush_unasked(self, own_ranks: Container[int], seconds: float = 0.0) -> None:
        """Writes the two newest steps that are held, when there is no supervisor to name one.

        By the invariant, one of the two is whole across the nodes. The node's own ranks go first,
        and then the copies that it holds as a buddy, unless their owners have written them.
        Storage that refuses them is retried for `seconds`, since they go when the agent does.
        """
        await self._writes.finish()
        deadline = time.monotonic() + seconds
        while True:
            await self.flush([key for key in await self._unsaved() if key.rank in own_ranks])
            await self.flush(await self._unsaved())
            unsaved = await self._unsaved()
            if not unsaved:
                newest = max((key.step for key in self.buffers.held()), default=0)
                log.info("flushed this node's snapshots to disk, up to step %d", newest)
                return
            if time.monotonic() >= deadline:
                log.warning("%s could not be flushed to disk", plural(len(unsaved), "snapshot"))
                return
            await asyncio.sleep(_STORAGE_RETRY_SECONDS)

    async def _seal(self, key: SnapshotKey, slot: Slot, staged: link.Staged) -> None:
        await slot.apply(seal)
        slot.key = key
        if staged.to_buddy:
            self._pushes.start(self._push(key, slot))
        if staged.to_disk:
            self._start_write(key, slot)

    async def _push(self, key: SnapshotKey, slot: Slot) -> None:
        """Sends a snapshot to the buddy, retrying for as long as it takes, and tells the rank.

        Until then all ranks skip their snapshots, so the last complete one stays whole.
        """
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
                problem = _explain(error)
            await asyncio.sleep(_PUSH_BACKOFF.pause(failures))
            failures += 1
            if failures == _PUSH_FAILURES_BEFORE_WARNING:
                self._warn(f"snapshots are paused, as {_describe(key)} cannot be sent: {problem}")
        self._tell_rank(key.rank, link.Copied())

    async def _fetch_one(self, key: SnapshotKey, holders: list[Address]) -> bool:
        if (slot := self.buffers.find(key)) and await self._verify(key, slot):
            return True
        for holder in holders:
            try:
                if await self.transport.pull(holder, key):
                    return True
                self._warn(f"the buddy's copy of {_describe(key)} is damaged or gone")
            except OSError as error:
                self._warn(f"{_describe(key)} cannot be fetched: {_explain(error)}")
        return False

    async def _verify(self, key: SnapshotKey, slot: Slot) -> bool:
        """Checks a held snapshot against its checksums, and drops it if it is damaged."""
        if await slot.apply(is_intact):
            return True
        slot.key = None
        self._warn(f"{_describe(key)} is damaged in memory, and was dropped")
        return False

    def _start_write(self, key: SnapshotKey, slot: Slot) -> None:
        slot.writes += 1
        self._writes.start(self._write(key, slot))

    async def _write(self, key: SnapshotKey, slot: Slot) -> None:
        """Writes a snapshot as a checkpoint's shard, and tells the supervisor and the rank."""
        began = time.monotonic()
        problem = None
        damaged = False
        await asyncio.sleep(self.disk_delay)
        try:
            await in_thread(
                self._checkpoints.write_shard, key.attempt, key.step, key.rank, slot.memory
            )
        except OSError as error:
            problem = str(error)
        except Damaged as error:
            problem = str(error)
            damaged = True
            slot.key = None
        slot.writes -= 1
        self._tell_supervisor(wire.ShardWritten(key, time.monotonic() - began, problem, damaged))
        lent = self._lent.get(key.rank, [])
        if slot in lent:  # The rank that staged it may be gone.
            self._tell_rank(key.rank, link.Written(lent.index(slot)))

    async def _unsaved(self) -> list[SnapshotKey]:
        """Lists the held snapshots of the two newest steps that are not on disk yet."""
        held = self.buffers.held()
        newest = sorted({key.set_id for key in held})[-2:]
        keys = [key for key in held if key.set_id in newest]
        try:
            return await in_thread(self._not_on_disk, keys)
        except OSError:  # It is better to write a step twice than not at all.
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
        self._tell_supervisor(wire.AgentWarning(text))


def _describe(key: SnapshotKey) -> str:
    return f"rank {key.rank}'s snapshot of step {key.step}"


def _explain(error: OSError) -> str:
    """Gives a transfer's error in words. That of a timeout has none of its own."""
    return str(error) or "it takes too long"
