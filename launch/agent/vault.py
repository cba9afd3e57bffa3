"""The node's snapshot memory. It has no file name, so it goes when the agent does."""

import gc
import mmap
import os
from collections import defaultdict
from collections.abc import Callable, Container

from ...run.system import linux
from ..protocol import SnapshotKey
from ..waiting import in_thread


class Slot:
    def __init__(self, size: int) -> None:
        self.key: SnapshotKey | None = None
        """Set only while the slot holds a whole, sealed snapshot."""
        self.writes = 0
        self.size = size
        self._descriptor = linux.memfd_create("outlast-snapshot")
        # Taken now, since a shortage found on first touch would be a SIGBUS.
        os.posix_fallocate(self._descriptor, 0, size)
        self.memory = memoryview(mmap.mmap(self._descriptor, size))

    @property
    def path(self) -> str:
        return f"/proc/{os.getpid()}/fd/{self._descriptor}"

    def __del__(self) -> None:
        os.close(self._descriptor)


class SnapshotBuffers:
    """Slots by the rank whose snapshots they hold, whether it runs here or on a buddy."""

    def __init__(self) -> None:
        self._slots: dict[int, list[Slot]] = defaultdict(list)

    def held(self) -> list[SnapshotKey]:
        return [slot.key for slots in self._slots.values() for slot in slots if slot.key]

    def find(self, key: SnapshotKey) -> Slot | None:
        return next((slot for slot in self._slots[key.rank] if slot.key == key), None)

    async def provide(self, rank: int, count: int, size: int) -> list[Slot]:
        """At least `count` slots, those that the rank already has first."""
        slots = self._of_size(rank, size)
        while len(slots) < count:
            slots.append(await in_thread(Slot, size))
        return list(slots)

    async def vacate(self, rank: int, most: int, size: int) -> Slot:
        """An empty slot: a new one while there are fewer than `most`, and then the oldest."""
        slots = self._of_size(rank, size)
        idle = [slot for slot in slots if not slot.writes]
        if not idle or (len(slots) < most and all(slot.key for slot in idle)):
            slots.append(slot := await in_thread(Slot, size))
            return slot
        slot = min(idle, key=lambda slot: slot.key.set_id if slot.key else ())
        slot.key = None
        return slot

    def keep_only(self, resumed: tuple[int, int, int] | None, own_ranks: Container[int]) -> None:
        """Forgets the steps that a new attempt leaves behind. Own slots stay, for reuse."""
        for key in self.held():
            if key.set_id != resumed and (slot := self.find(key)):
                slot.key = None
        for rank, slots in self._slots.items():
            if rank not in own_ranks:
                _free_all_but(slots, lambda slot: slot.key)

    def _of_size(self, rank: int, size: int) -> list[Slot]:
        slots = self._slots[rank]
        _free_all_but(slots, lambda slot: slot.size == size)
        return slots


def _free_all_but(slots: list[Slot], is_kept: Callable[[Slot], object]) -> None:
    if not all(map(is_kept, slots)):
        slots[:] = filter(is_kept, slots)
        # A transfer that was cut short leaves a cycle of references that holds its slot.
        gc.collect()
