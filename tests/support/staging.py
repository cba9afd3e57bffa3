"""A real Stager, with a file for its slot."""

import os
from types import SimpleNamespace
from unittest import mock

import torch

from outlast.run.checkpoint.snapshot import Counters
from outlast.run.link import messages as msg
from outlast.run.link.client import ControlClient
from outlast.train.checkpoint.staging import Stager


class OneSlot(ControlClient):
    def __init__(self, path, state, rank=0, ranks=1, device="cpu"):
        with mock.patch.dict(os.environ, LOCAL_RANK="0"):
            super().__init__()
        config = SimpleNamespace(ranks=ranks, snapshots=False, memory_step=None, disk_steps=[])
        self.assignment = SimpleNamespace(rank=rank, config=config)
        self.path, self.notices = path, []
        self.stager = Stager(state, self, torch.device(device))

    def send(self, message):
        if isinstance(message, msg.NeedSlots):
            self.path.write_bytes(bytes(message.bytes))
            self.receive(msg.Slots([str(self.path)], None, []))
        elif isinstance(message, msg.Staged):
            self.length = message.bytes
        elif isinstance(message, msg.JournalEvent):
            self.notices.append(message.event.text)

    def stage(self, meanwhile=lambda: None):
        """Gives the bytes of a snapshot of step 1."""
        self.stager.stage(0, Counters(1, 1, 1), False, True)
        meanwhile()
        self.stager.wait()
        return bytearray(self.path.read_bytes()[: self.length])
