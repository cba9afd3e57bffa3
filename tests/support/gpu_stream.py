"""Stands in for a GPU's stream, which reaches the events recorded on it long after the host."""

from types import SimpleNamespace

import torch
import torch.distributed as dist


class Stream:
    def __init__(self, monkeypatch, device=0):
        self.events, self.made, self.chosen_devices = [], 0, []
        self.device = torch.device("cuda", device)
        cuda = SimpleNamespace(
            Event=self._event,
            is_initialized=lambda: True,
            is_current_stream_capturing=lambda: False,
            current_device=lambda: device,
            set_device=self.chosen_devices.append,
        )
        # Only for the counters: Megatron goes on using the CPU.
        monkeypatch.setattr("outlast.train.watch.collectives.torch", SimpleNamespace(cuda=cuda))
        monkeypatch.setattr(dist, "get_backend", lambda *_: "nccl")

    def _event(self, enable_timing):
        self.made += 1
        return Event(self)

    def reach(self, *times):
        for at in times:
            self.events.pop(0).at = at


class Event:
    def __init__(self, stream):
        self.stream, self.device = stream, stream.device

    def record(self):
        self.at = None
        self.stream.events.append(self)

    def query(self):
        return self.at is not None

    def elapsed_time(self, later):
        return 1000 * (later.at - self.at)
