"""Moves snapshots between agents. Whoever receives one verifies it before it counts."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

import msgspec

from ...run.checkpoint.snapshot import is_intact
from ...run.saving.host_memory import BUDDY_SLOTS, OWN_SLOTS
from ..channel import Address, Channel
from ..protocol import SnapshotKey
from ..waiting import Tasks, in_thread
from .vault import Slot, SnapshotBuffers

# A transfer gets this long, and longer by its size at a rate that any cluster's network beats.
_BASE_SECONDS = 20.0
_SLOWEST_BYTES_PER_SECOND = 5e6
_INLINE_BYTES = 8_000_000


class Offer(msgspec.Struct, tag=True):
    key: SnapshotKey
    bytes: int


class Ask(msgspec.Struct, tag=True):
    key: SnapshotKey


_requests: msgspec.json.Decoder[Offer | Ask] = msgspec.json.Decoder(Offer | Ask)
_offers: msgspec.json.Decoder[Offer | None] = msgspec.json.Decoder(Offer | None)
_yes_or_no = msgspec.json.Decoder(bool)


async def over_memory[T](work: Callable[[memoryview], T], slot: Slot) -> T:
    """Hashing a small snapshot takes less than starting a thread for it."""
    return work(slot.memory) if slot.size < _INLINE_BYTES else await in_thread(work, slot.memory)


def _deadline(size: int) -> asyncio.Timeout:
    return asyncio.timeout(_BASE_SECONDS + size / _SLOWEST_BYTES_PER_SECOND)


class SnapshotTransport:
    def __init__(
        self, buffers: SnapshotBuffers, secret: bytes, on_error: Callable[[BaseException], None]
    ):
        self._vault, self._secret = buffers, secret
        self._arrivals = Tasks(on_error)
        self.accepting = False
        """False between attempts, so that what the supervisor was told is held stays held."""

    async def listen(self, host: str) -> Address:
        self._server, address = await Channel.listen(host, self._secret, self._serve)
        return address

    async def stop_accepting(self) -> None:
        self.accepting = False
        await self._arrivals.cancel()

    async def push(self, buddy: Address, key: SnapshotKey, slot: Slot) -> bool:
        """Whether it arrived intact. Raises OSError if the buddy cannot be reached."""
        async with _deadline(slot.size), self._connection(buddy) as channel:
            channel.send(Offer(key, slot.size))
            if not await channel.receive(_yes_or_no):
                return True  # already held
            await channel.send_bulk(slot.memory)
            return await channel.receive(_yes_or_no)

    async def pull(self, holder: Address, key: SnapshotKey) -> bool:
        async with self._connection(holder) as channel:
            channel.send(Ask(key))
            async with _deadline(0):
                offer = await channel.receive(_offers)
            return offer is not None and await self._take(channel, offer, OWN_SLOTS)

    @contextlib.asynccontextmanager
    async def _connection(self, address: Address) -> AsyncIterator[Channel]:
        with contextlib.closing(await Channel.connect(address, self._secret)) as channel:
            yield channel

    async def _serve(self, channel: Channel) -> None:
        request = await channel.receive(_requests)
        slot = self._vault.find(request.key)
        if isinstance(request, Ask):
            channel.send(slot and Offer(request.key, slot.size))
            if slot:
                async with _deadline(slot.size):
                    await channel.send_bulk(slot.memory)
        elif self.accepting:
            channel.send(slot is None)
            if slot is None:
                await self._arrivals.start(self._accept(channel, request))

    async def _accept(self, channel: Channel, offer: Offer) -> None:
        # The sender offers a step only once every buddy holds the one before: the oldest may go.
        with contextlib.suppress(OSError):
            channel.send(await self._take(channel, offer, BUDDY_SLOTS))

    async def _take(self, channel: Channel, offer: Offer, most_slots: int) -> bool:
        slot = await self._vault.vacate(offer.key.rank, most_slots, offer.bytes)
        async with _deadline(offer.bytes):
            await channel.receive_bulk(slot.memory)
        if await over_memory(is_intact, slot):
            slot.key = offer.key
        return slot.key is not None
