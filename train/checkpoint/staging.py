"""Copies a rank's state into the agent's shared memory, in the background."""

import json
import mmap
import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ...run.checkpoint.snapshot import Counters, Header, Snapshot
from ...run.link.client import ControlClient
from ...run.link.messages import Staged, Staging
from ...run.saving.host_memory import OWN_SLOTS, allot, room_for
from ..failures import KnownFailure
from .capture import Capture, RankState, copy_all, part_views, piece_of, stored_tensor, type_of

_LEAST_VALUES_BYTES = 1024


class _Contents(NamedTuple):
    """A capture, made ready to be copied."""

    capture: Capture
    header: Header
    values: bytes
    sources: list[Tensor]
    """The parts' tensors, and then the whole ones."""

    def pairs(self, views: list[Tensor], *, at_once: bool) -> tuple[list[Tensor], list[Tensor]]:
        """Gives the places and the sources of what is copied at once, or else of the rest."""
        names = [""] * (len(views) - len(self.capture.tensors)) + list(self.capture.tensors)
        chosen = [i for i, name in enumerate(names) if (name in self.capture.at_once) == at_once]
        return [views[i] for i in chosen], [self.sources[i] for i in chosen]


class Stager:
    """Copies the state into a slot, in a thread and on a CUDA stream of its own.

    The state may change its size between snapshots. A slot that is too small is enlarged.
    """

    def __init__(
        self,
        state: RankState,
        client: ControlClient,
        device: torch.device,
        halfway: Callable[[int], None] = lambda _: None,
    ) -> None:
        """`halfway` is called with the step in the middle of each copy, to inject faults."""
        self._state = state
        self._client = client
        self._device = device
        self._halfway = halfway
        self._backend: Any = torch.get_device_module(device)
        self._outline: object = None
        """All that `header` depends on."""
        self.header = self._capture().header
        """That of the latest snapshot."""
        count = OWN_SLOTS if client.assignment.config.snapshots else 1
        slots = client.request_slots(count, self.header.size)
        if slots.problem:
            raise KnownFailure("host_oom", slots.problem)
        self.count = len(slots.paths)
        self.restored_slot = slots.restored
        self.restored = (
            None if slots.restored is None else Snapshot(_map(slots.paths[slots.restored]))
        )
        """The snapshot to resume from, if the agent holds one."""
        self.is_opening = False
        """Whether the copy under way must first map its slot, which can take seconds longer."""
        self._slots = [_Slot(path, pinned=device.type == "cuda") for path in slots.paths]
        self._thread = ThreadPoolExecutor(1, "snapshot")
        self._pending: Future[None] = self._thread.submit(self._start)

    def _start(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        self._stream = self._backend.Stream()

    def stage(self, slot: int, counters: Counters, to_buddy: bool, to_disk: bool) -> None:
        """Starts a copy, and returns at once. The state must not change until `wait` returns."""
        began = time.perf_counter()
        contents = self._capture()
        updated, first_copied = self._backend.Event(), self._backend.Event()
        updated.record()
        size, seconds = contents.header.size, time.perf_counter() - began
        staged = Staged(slot, counters.step, to_buddy, to_disk, seconds, size)
        self.is_opening = not self._slots[slot].is_open_for(size)
        if contents.capture.at_once:
            self._open(staged)
            _, views = self._slots[slot].laid_out_for(contents)
            began = time.perf_counter()
            with torch.no_grad():
                copy_all(*contents.pairs(views, at_once=True))
            staged.seconds += time.perf_counter() - began
        first_copied.record()
        events = updated, first_copied
        self._pending = self._thread.submit(self._copy, events, counters, contents, staged)

    def wait(self) -> None:
        """Waits for the copy that is under way, and raises whatever it raised."""
        self._pending.result()

    @torch.no_grad()
    def _capture(self) -> _Contents:
        """Captures the state. The header is laid out anew only if a shape or a name has changed."""
        capture = self._state.capture()
        values = b""
        if capture.values is not None:
            values = json.dumps(capture.values, separators=(",", ":"), allow_nan=False).encode()
        # The room is a power of two, so that a number's further digit does not move everything.
        room = max(_LEAST_VALUES_BYTES, 1 << len(values).bit_length()) if values else 0
        sharded = {n: each for n, each in capture.tensors.items() if isinstance(each, DTensor)}
        local = {**capture.tensors, **{name: each.to_local() for name, each in sharded.items()}}
        rng_bytes = {name: state.numel() for name, state in capture.rng.items()}
        outline = (
            [(name, each.dtype, each.shape) for name, each in local.items()],
            [(name, each.shape, each.placements) for name, each in sharded.items()],
            [(part, len(shards)) for part, shards in capture.parts.items()],
            (list(capture.blocks), dict(capture.pieces), rng_bytes, room),
        )
        if outline != self._outline:
            self._outline = outline
            self.header = Header.build(
                self._client.assignment.rank,
                self._client.assignment.config.ranks,
                capture.blocks,
                rng_bytes,
                parts=list(capture.parts),
                tensors={name: type_of(each) for name, each in local.items()},
                pieces={n: piece_of(each) for n, each in sharded.items()} | dict(capture.pieces),
                values_bytes=room,
            )
        flat = [shard for shards in capture.parts.values() for shard in shards]
        return _Contents(capture, self.header, values, [*flat, *local.values()])

    def _open(self, staged: Staged) -> None:
        """Makes the slot ready to be overwritten."""
        self._client.send(Staging(staged.slot))
        if self.is_opening:
            self._slots[staged.slot].open(staged.bytes)
            self.is_opening = False

    @torch.no_grad()
    def _copy(self, events: Any, counters: Counters, contents: _Contents, staged: Staged) -> None:
        """Copies the rest once the device has reached the events, and tells the agent."""
        updated, first_copied = events
        if not contents.capture.at_once:
            self._open(staged)
        snapshot, views = self._slots[staged.slot].laid_out_for(contents)
        views, sources = contents.pairs(views, at_once=False)
        snapshot.label(counters)
        snapshot.write_values(contents.values)
        for name, stored in snapshot.rng.items():
            stored[:] = contents.capture.rng[name].numpy()
        updated.synchronize()
        began = time.perf_counter()
        first_copied.synchronize()
        half = len(views) // 2
        with self._backend.stream(self._stream):
            copy_all(views[:half], sources[:half])
            self._halfway(counters.step)
            copy_all(views[half:], sources[half:])
        if self._device.type == "cuda":
            self._stream.synchronize()
        contents.capture.release()
        staged.seconds += time.perf_counter() - began
        self._client.send(staged)


class _Slot:
    """A slot. It is mapped and pinned on first use, since doing all at once would delay a start."""

    def __init__(self, path: str, pinned: bool) -> None:
        self._path = path
        self._pinned = pinned  # or else a GPU's copy would be slow, and would block the stream
        self._memory: mmap.mmap | None = None
        self._laid_out: tuple[Snapshot, list[Tensor]] | None = None

    def is_open_for(self, size: int) -> bool:
        return self._memory is not None and size <= len(self._memory)

    def open(self, size: int) -> None:
        """Maps the slot, after enlarging it if it has less than `size` bytes."""
        if self._memory is not None and self._pinned:
            torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(_address(self._memory)))
        self._memory = self._laid_out = None
        with Path(self._path).open("r+b") as file:
            if os.fstat(file.fileno()).st_size < size:
                try:
                    allot(file.fileno(), room_for(size))
                except OSError as error:
                    raise KnownFailure(
                        "host_oom", f"the state has grown: {error.strerror}"
                    ) from None
        memory = self._memory = _map(self._path)
        if self._pinned:
            cudart = torch.cuda.cudart()
            torch.cuda.check_error(cudart.cudaHostRegister(_address(memory), len(memory), 0))

    def laid_out_for(self, contents: _Contents) -> tuple[Snapshot, list[Tensor]]:
        """Gives the slot as a snapshot with this header, and the place of each of the sources."""
        if self._laid_out is None or self._laid_out[0].header is not contents.header:
            assert self._memory is not None
            snapshot = Snapshot(self._memory, contents.header)
            views = part_views(snapshot, contents.capture.parts)
            views += [stored_tensor(snapshot, name) for name in contents.capture.tensors]
            self._laid_out = snapshot, views
        return self._laid_out


def _address(memory: mmap.mmap) -> int:
    return torch.frombuffer(memory, dtype=torch.uint8).data_ptr()


def _map(path: str) -> mmap.mmap:
    # It is populated now, so that no copy pays for page faults.
    with Path(path).open("r+b") as file:
        return mmap.mmap(file.fileno(), 0, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
