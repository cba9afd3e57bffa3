"""One rank of a script, in this process, with slots in files and a copy that can be held back."""

import copy
import sys
import threading
from collections import OrderedDict
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from outlast.run.api import Tracker
from outlast.run.errors import UserError
from outlast.run.link import messages as msg
from outlast.run.link.client import AgentClient, ControlClient, DevicePeak
from outlast.run.saving.intervals import Intervals
from outlast.run.settings import load_settings
from outlast.train.checkpoint.staging import Stager
from outlast.train.script import keeper
from outlast.train.watch.collectives import CollectiveTracker


class Rank(ControlClient):
    def __init__(self, folder, settings, resumed):
        super().__init__()
        config = {"attempt": 1, "ranks": 1, "snapshots": True, "disk_steps": []}
        config["memory_step"] = resumed and resumed.step
        self.assignment = SimpleNamespace(rank=0, config=SimpleNamespace(**config))
        self.intervals = Intervals(memory=1, disk=0)
        self.folder, self.resumed, self.staged, self.keeper = folder, resumed, [], None
        peak = DevicePeak("CPU", 1, "")
        self.monitor = SimpleNamespace(device_peak=lambda: peak, next_step=lambda: None)
        self.keep_state = partial(
            keeper.ScriptKeeper, self, settings, CollectiveTracker(), sys.exit
        )
        self.outlive_sigterm = self.heartbeat = lambda: None

    def send(self, message):
        if isinstance(message, msg.NeedSlots):
            paths = [self.folder / f"slot-{index}" for index in range(message.count)]
            for path in paths:
                path.touch()
            self.receive(msg.Slots(list(map(str, paths)), self.resumed and self.resumed.slot, []))
        elif isinstance(message, msg.Staged):
            self.staged.append(message)
            self.receive(msg.Copied())


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Gives a function that begins an attempt. Half of each copy waits until it is waited for."""
    waited_for = threading.Event()

    class LateStager(Stager):
        def stage(self, *arguments):
            waited_for.clear()
            super().stage(*arguments)

        def wait(self):
            waited_for.set()
            super().wait()

    def begin(*overrides, **state):
        earlier = AgentClient.current
        resumed = earlier.staged[-1] if earlier and earlier.staged else None
        settings = load_settings("toy", [f"run.dir={tmp_path}", *overrides])
        AgentClient.current = Rank(tmp_path, settings, resumed)
        return Tracker(state=state)

    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setattr(AgentClient, "current", None)
    monkeypatch.setattr(keeper, "Stager", partial(LateStager, halfway=lambda _: waited_for.wait()))
    monkeypatch.setattr(
        sys.modules["torch.optim.optimizer"], "_global_optimizer_pre_hooks", OrderedDict()
    )
    yield begin
    waited_for.set()


class Holder:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def training():
    model = nn.Sequential(nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.Dropout(0.5))
    model.to(memory_format=torch.channels_last)
    return model, torch.optim.AdamW(model.parameters(), fused=True)


def train(model, optimizer):
    model(torch.randn(2, 16, 4, 4)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def state_of(model, optimizer):
    moments = [optimizer.state[each] for each in model.parameters()]
    return copy.deepcopy([model.state_dict(), moments])


def test_a_snapshot_has_its_step_whatever_the_next_one_does_while_it_is_copied(start):
    model, optimizer = training()
    tracker = start(model=model, optimizer=optimizer, average=(average := Holder(torch.ones(2000))))
    assert (tracker.restore(), dict(optimizer.state)) == (0, {})
    train(model, optimizer)
    tracker.step(1)
    assert not AgentClient.current.staged, "the copy goes on beside the next step"
    at_step_1, generator = state_of(model, optimizer), torch.get_rng_state()
    for tensor in (*model.parameters(), average.value):
        tensor.data.mul_(2)
    train(model, optimizer)

    model, optimizer = training()
    tracker = start(model=model, optimizer=optimizer, average=(average := Holder(None)))
    assert tracker.restore() == 1
    torch.testing.assert_close(
        state_of(model, optimizer), at_step_1, rtol=0, atol=0, check_stride=True
    )
    assert average.value.eq(1).all() and torch.get_rng_state().equal(generator)


def test_moments_may_be_reset_in_a_pause_and_elsewhere_never_tear_a_snapshot(start):
    model, optimizer = training()
    (tracker := start(model=model, optimizer=optimizer)).restore()
    train(model, optimizer)
    tracker.step(1)
    with tracker.pause():
        optimizer.state[model[1].bias]["exp_avg"].zero_()
    train(model, optimizer)
    tracker.step(2)
    optimizer.state[model[1].bias]["exp_avg"].zero_()
    with pytest.raises(UserError, match=r"changed optimizer/state/1\.bias/exp_avg outside"):
        train(model, optimizer)
    assert [each.step for each in AgentClient.current.staged] == [1]


def test_a_value_that_cannot_be_stored_is_named_at_the_start_or_after_the_first_step(start):
    with pytest.raises(UserError, match=r"loader/value/0 is a builtins\.object"):
        start(loader=Holder([object()])).restore()
    (tracker := start(loader=(loader := Holder(None)))).restore()
    AgentClient.current.intervals, loader.value = Intervals(memory=0, disk=0), print
    with pytest.raises(UserError, match="loader/value is a builtins"):
        tracker.step(1)


def test_an_object_with_no_saved_state_does_not_quietly_start_afresh(start):
    (tracker := start(model=Holder(1))).restore()
    tracker.step(1)
    AgentClient.current.keeper.finish()
    with pytest.raises(UserError, match="has 'net', and step 1 was saved with only 'model'"):
        start(net=Holder(1)).restore()


def test_a_state_dict_that_draws_a_seed_leaves_the_resumed_run_with_the_same_numbers(start):
    class Loader(Holder):
        def state_dict(self):
            return {"value": torch.rand(1)}

    (tracker := start(loader=Loader(None))).restore()
    tracker.step(1)
    expected = torch.rand(1)
    AgentClient.current.keeper.finish()
    start(loader=Loader(None)).restore()
    assert torch.rand(1) == expected


def test_misuse_is_explained(start):
    tracker = start(model=Holder(1))
    with pytest.raises(UserError, match=r"call tracker\.restore\(\) before"):
        tracker.step(1)
    tracker.restore()
    for call, said in [
        (tracker.restore, "only once"),
        (lambda: tracker.step(0), "Steps count from 1"),
        (lambda: tracker.step(1, torch.ones(2)), "the loss should be one number"),
        (lambda: tracker.step(1, metrics={"top": None}), "the metric 'top' should be one number"),
        (start("cluster.nodes=2", "cluster.min_nodes=1", a=Holder(1)).restore, "resizable=True"),
    ]:
        with pytest.raises(UserError, match=said):
            call()
