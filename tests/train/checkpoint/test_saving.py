from support.one_rank import CPU, one_rank  # isort: skip

import random
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from outlast.run.checkpoint.snapshot import Counters
from outlast.run.link import messages as msg
from outlast.run.link.client import ControlClient
from outlast.run.saving.host_memory import OWN_SLOTS
from outlast.run.saving.intervals import Intervals
from outlast.run.settings import load_settings
from outlast.train.checkpoint.saving import Saver
from outlast.train.checkpoint.staging import Stager


class SlotsInFiles(ControlClient):
    """Holds each copy back until the rank says that it is saving."""

    def __init__(self, folder):
        super().__init__()
        self.assignment = SimpleNamespace(
            rank=0, config=SimpleNamespace(ranks=1, snapshots=True, disk_steps=[])
        )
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
        saver = Saver(rank.settings, None, client, stager, 0)
        client.enter("training")
        saver.wait_for_copy()
        assert (stager.count, client.mapped()) == (3, set())
        stager.stage(1, Counters(1, 1, 1), to_buddy=True, to_disk=False)
        saver.wait_for_copy()
        assert (client.mapped(), client.phase) == ({"slot-1"}, "training")


class SlowAgent(ControlClient):
    """Stands in for the stager too. It ends its copies when it likes, or when it is waited for."""

    count, restored_slot, is_opening = OWN_SLOTS, None, False

    def __init__(self):
        super().__init__()
        self.assignment = SimpleNamespace(config=SimpleNamespace(snapshots=True, disk_steps=[]))
        self.intervals = Intervals(memory=1, disk=3)
        self.safe = self.sending = self.writing = None
        self.used, self.on_disk = set(), []

    def send(self, message):
        raise AssertionError("only a real stager sends anything")

    def stage(self, slot, counters, to_buddy, to_disk):
        assert slot not in (self.safe, self.sending, self.writing)
        self.used.add(slot)
        if to_buddy:
            assert self.sending is None
            self.sending = slot
        if to_disk:
            assert self.writing is None
            self.writing = slot
            self.on_disk.append(counters.step)

    def finish_sending(self):
        if self.sending is not None:
            self.safe, self.sending = self.sending, None
            self.receive(msg.Copied())

    def finish_writing(self):
        if self.writing is not None:
            self.receive(msg.Written(self.writing))
            self.writing = None

    def wait_for_disk(self, timeout=None):
        if timeout is None:
            self.finish_writing()


@pytest.mark.parametrize("seed", range(5))
def test_three_slots_suffice_however_slow_the_buddy_and_the_disk_are(seed, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    settings = load_settings("toy", ["checkpoint.keep_every_steps=50"])
    agent, generator = SlowAgent(), random.Random(seed)
    saver = Saver(settings, settings.train.steps, agent, agent, 0)
    for step in range(1, 201):
        for finish in (agent.finish_sending, agent.finish_writing):
            if generator.random() < 0.2:
                finish()
        saver.save(Counters(1, step, step), saver.decide(step, saver.local_flags(step)))
    assert agent.used == {0, 1, 2}
    assert {50, 100, 150, 200} <= set(agent.on_disk), "milestones wait for the disk"
