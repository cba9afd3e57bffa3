"""Fault injection: makes the `faults` of the settings happen in a rank, to test recovery."""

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

from ...run.journal.events import FaultFired
from ...run.link.client import ControlClient
from ...run.link.messages import JournalEvent
from ...run.settings import Settings
from ...run.settings.schema import Fault
from .. import private
from ..data.batches import MicroBatch
from ..step import StepInfo
from ..trainer import Trainer
from .base import Callback
from .corrupt import corrupt_device
from .delays import Delays

_SO_ATTACH_FILTER = 26


class FaultInjector(Callback):
    """Causes this rank's faults, each in a step, a snapshot, a restore or a check.

    The faults are real. The journal is told of each only so that the next attempt does not repeat
    it.
    """

    def __init__(
        self, settings: Settings, client: ControlClient, trainer: Trainer, delays: Delays
    ) -> None:
        self._delays = delays
        self._client = client
        self._device = trainer.device
        self._trainer = trainer
        self._pending = {
            index: settings.faults[index]
            for index in client.assignment.config.faults
            if settings.faults[index].rank == client.assignment.rank
        }
        self._step_delay = 0.0
        self._copy_delay = 0.0
        self._place = client.assignment.node, client.local_rank
        listed = dict(enumerate(settings.faults))
        for index, node, local_rank in client.assignment.config.corrupt_devices:
            fault = listed.get(index)
            if (node, local_rank) == self._place and fault and fault.kind == "corrupt":
                self._cause(fault, ())

    def before_forward(self, step: StepInfo, batch: Sequence[MicroBatch]) -> None:
        self._fire("step", step.number, batch)
        if self._step_delay:
            self._delays.slow_next_pass(self._step_delay)

    def during_snapshot(self, step: int) -> None:
        """Runs in the snapshot's thread, when half of the state has been copied."""
        self._fire("snapshot", step)
        if self._copy_delay:
            time.sleep(self._copy_delay)

    def during_restore(self, step: int) -> None:
        self._fire("restore", step)

    def during_check(self, step: int) -> None:
        self._fire("check", step)

    def _fire(self, moment: str, step: int, batch: Sequence[MicroBatch] = ()) -> None:
        """Causes the first fault that is due. Not every step has a snapshot or a restore."""
        for index, fault in list(self._pending.items()):
            on_time = step == fault.step if moment == "step" else step >= fault.step
            if fault.during == moment and on_time:
                del self._pending[index]
                place = self._place if fault.kind == "corrupt" else None
                self._client.send(JournalEvent(FaultFired(index, fault.model_dump(), place)))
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
            case "corrupt":
                corrupt_device(fault, self._trainer, self._place)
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
            case "slow_data":
                self._delays.slow_data(fault.seconds)
            case "slow_link":
                self._delays.slow_link(fault.seconds)
            case "slow_copy":
                self._copy_delay = fault.seconds


def _drop_incoming_packets() -> None:
    """Cuts off this process's own TCP connections, with a filter that needs no privileges."""
    drop_all = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0))
    program = struct.pack("HP", 1, ctypes.addressof(drop_all))
    for connection in psutil.Process().net_connections("tcp"):
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(connection.fd)) as own:
            own.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)
