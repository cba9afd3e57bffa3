"""Rehearsed faults in a rank. They are real: recovery is told only so that each happens once."""

import collections
import contextlib
import ctypes
import itertools
import os
import signal
import socket
import struct
import threading
import time
from collections.abc import Sequence

import psutil
import torch
import torch.distributed as dist

from ..run.journal.events import FaultFired
from ..run.link.base import ControlClient
from ..run.link.messages import JournalEvent
from ..run.settings import Settings
from ..run.settings.schema import Fault
from . import private
from .batches import MicroBatch

_SO_ATTACH_FILTER = 26


class Rehearsal:
    def __init__(self, settings: Settings, link: ControlClient, device: torch.device) -> None:
        self._link, self._device = link, device
        self._pending = {
            index: settings.faults[index]
            for index in link.assignment.config.faults
            if settings.faults[index].rank == link.assignment.rank
        }
        self._step_delay = self._copy_delay = 0.0

    def during_step(self, step: int, batch: Sequence[MicroBatch]) -> None:
        self._fire("step", step, batch)
        if self._step_delay:
            time.sleep(self._step_delay)

    def during_snapshot(self, step: int) -> None:
        self._fire("snapshot", step)
        if self._copy_delay:
            time.sleep(self._copy_delay)

    def during_restore(self, step: int) -> None:
        self._fire("restore", step)

    def _fire(self, moment: str, step: int, batch: Sequence[MicroBatch] = ()) -> None:
        for index, fault in list(self._pending.items()):
            on_time = step == fault.step if moment == "step" else step >= fault.step
            if fault.during == moment and on_time:
                del self._pending[index]
                self._link.send(JournalEvent(FaultFired(index, fault.model_dump())))
                self._cause(fault, batch)
                return

    def _cause(self, fault: Fault, batch: Sequence[MicroBatch]) -> None:
        match fault.kind:
            case "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            case "freeze":
                os.kill(os.getpid(), signal.SIGSTOP)
            case "error":
                raise RuntimeError("a rehearsed bug")
            case "nan":
                for micro in batch:
                    micro.weights.fill_(torch.nan)
            case "spin":
                collections.deque(itertools.repeat(None), maxlen=0)  # never yields the GIL
            case "wrong_collective":
                dist.broadcast(
                    torch.zeros(1, device=self._device),
                    (dist.get_rank() + 1) % dist.get_world_size(),
                )
            case "cut_off":
                _drop_incoming_packets()
            case "stuck_stream" if self._device.type == "cuda":
                private.stall_stream()
            case "hang" | "stuck_stream":
                threading.Event().wait()
            case "slow":
                self._step_delay = fault.seconds
            case "slow_copy":
                self._copy_delay = fault.seconds


def _drop_incoming_packets() -> None:
    """On this process's own TCP connections, with a socket filter that needs no privileges."""
    drop_all = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0))
    program = struct.pack("HP", 1, ctypes.addressof(drop_all))
    for connection in psutil.Process().net_connections("tcp"):
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(connection.fd)) as own:
            own.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)
