from support.one_rank import CPU, one_rank  # isort: skip

import threading
from pathlib import Path
from types import SimpleNamespace

from outlast.run.checkpoint.snapshot import Counters
from outlast.run.link import messages as msg
from outlast.run.link.client import ControlClient
from outlast.run.schedule import TrainingSchedule
from outlast.train.checkpoint.saving import Saver, Stager


class SlotsInFiles(ControlClient):
    """Holds each copy back until the rank says that it is saving."""

    def __init__(self, folder):
        super().__init__()
        self.assignment = SimpleNamespace(config=SimpleNamespace(snapshots=True, disk_steps=[]))
        self.folder, self.saving = folder, threading.Event()

    def send(self, message):
        if isinstance(message, msg.NeedSlots):
            paths = [self.folder / f"slot-{index}" for index in range(message.count)]
            for path in paths:
                path.write_bytes(bytes(message.bytes))
            self.receive(msg.Slots(list(map(str, paths)), None, []))
        elif isinstance(message, msg.Staging):
            assert self.saving.wait(60)

    def enter(self, phase):
        super().enter(phase)
        if phase == "saving":
            self.saving.set()

    def mapped(self):
        lines = Path("/proc/self/maps").read_text().splitlines()
        return {line[-6:] for line in lines if str(self.folder) in line}


def test_a_slot_is_opened_when_it_is_first_used_and_that_wait_is_no_hang(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    with one_rank() as rank:
        client = SlotsInFiles(tmp_path)
        stager = Stager(rank.state, client, CPU, lambda _: None)
        saver = Saver(TrainingSchedule(rank.settings, []), client, stager, 0)
        client.enter("training")
        saver.wait_for_copy()
        assert (stager.count, client.mapped()) == (3, set())
        stager.stage(1, Counters(1, 1, 1), to_buddy=True, to_disk=False)
        saver.wait_for_copy()
        assert (client.mapped(), client.phase) == ({"slot-1"}, "training")
