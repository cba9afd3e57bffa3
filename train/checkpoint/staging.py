"""Copies the state into the agent's memory, beside the next step's forward and backward passes."""

import mmap
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...run.checkpoint.snapshot import Counters, Snapshot
from ...run.link.base import ControlClient
from ...run.link.messages import Staged, Staging
from ...run.saving.host_memory import OWN_SLOTS
from .. import private
from .state import ShardedState


def _map(path: str) -> mmap.mmap:
    # Populated now, so that no copy pays for page faults.
    with Path(path).open("r+b") as file:
        return mmap.mmap(file.fileno(), 0, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)


class Stager:
    def __init__(
        self,
        state: ShardedState,
        link: ControlClient,
        device: torch.device,
        halfway: Callable[[int], None],
    ) -> None:
        self._state, self._link, self._device, self._halfway = state, link, device, halfway
        self._backend: Any = torch.get_device_module(device)
        self._tensors = state.tensors()
        count = OWN_SLOTS if link.assignment.config.snapshots else 1
        slots = link.request_slots(count, state.header.size)
        self.count = len(slots.paths)
        self.restored_slot = slots.restored
        self.restored = (
            None if slots.restored is None else Snapshot(_map(slots.paths[slots.restored]))
        )
        self.is_opening = False
        """Whether the copy under way is the first into its slot, which can take seconds longer."""
        self._paths = slots.paths
        self._slots: dict[int, tuple[Snapshot, list[Tensor]]] = {}
        self._thread = ThreadPoolExecutor(1, "snapshot")
        self._pending: Future[None] = self._thread.submit(self._start)

    def _start(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        self._stream = self._backend.Stream()

    def _open(self, slot: int) -> None:
        """When a slot is first used. Pinning them all at once would hold up every restart."""
        memory = _map(self._paths[slot])
        if self._device.type == "cuda":  # pinned, or the copy would be slow and block the stream
            address = torch.frombuffer(memory, dtype=torch.uint8).data_ptr()
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(address, len(memory), 0))
        snapshot = Snapshot(memory, self._state.header)
        self._slots[slot] = snapshot, self._state.views(snapshot)

    def stage(self, slot: int, counters: Counters, to_buddy: bool, to_disk: bool) -> None:
        """Returns at once. The state must not change until `wait` has returned."""
        began = time.perf_counter()
        updated = self._backend.Event()
        updated.record()
        rng = self._state.rng()
        staged = Staged(slot, counters.step, to_buddy, to_disk, time.perf_counter() - began)
        self.is_opening = slot not in self._slots
        self._pending = self._thread.submit(self._copy, updated, counters, rng, staged)

    def wait(self) -> None:
        self._pending.result()

    def _copy(
        self, updated: Any, counters: Counters, rng: dict[str, Tensor], staged: Staged
    ) -> None:
        self._link.send(Staging(staged.slot))
        if self.is_opening:
            self._open(staged.slot)
            self.is_opening = False
        snapshot, views = self._slots[staged.slot]
        snapshot.label(counters)
        for name, stored in snapshot.rng.items():
            stored[:] = rng[name].numpy()
        updated.synchronize()
        began, half = time.perf_counter(), len(views) // 2
        with self._backend.stream(self._stream):
            private.copy_all(views[:half], self._tensors[:half])
            self._halfway(counters.step)
            private.copy_all(views[half:], self._tensors[half:])
        if self._device.type == "cuda":
            self._stream.synchronize()
        staged.seconds += time.perf_counter() - began
        self._link.send(staged)
