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
from outlast.run.journal.events import Notice
from outlast.run.link import messages as msg
from outlast.run.link.client import AgentClient, ControlClient, DevicePeak
from outlast.run.saving.intervals import Intervals
from outlast.run.settings import load_settings
from outlast.train.checkpoint.staging import Stager
from outlast.train.script import keeper
from outlast.train.script.peers import GroupPeers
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
        self.notices = []

    def send(self, message):
        if isinstance(message, msg.NeedSlots):
            paths = [self.folder / f"slot-{index}" for index in range(message.count)]
            for path in paths:
                path.touch()
            self.receive(msg.Slots(list(map(str, paths)), self.resumed and self.resumed.slot, []))
        elif isinstance(message, msg.Staged):
            self.staged.append(message)
            self.receive(msg.Copied())
        elif isinstance(message, msg.JournalEvent) and isinstance(message.event, Notice):
            self.notices.append(message.event.text)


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
    monkeypatch.setattr(keeper, "StorePeers", GroupPeers)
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


def resume(start, **state):
    AgentClient.current.keeper.finish()
    return start(**state).restore()


def moments_of(optimizer):
    return [each for state in optimizer.state.values() for each in state.values()]


@pytest.mark.parametrize("reset", [torch.zero_, lambda each: each.data.zero_()])
def test_moments_may_be_reset_while_they_are_copied(start, reset):
    model, optimizer = training()
    (tracker := start(model=model, optimizer=optimizer)).restore()
    train(model, optimizer)
    tracker.step(1)
    at_step_1 = state_of(model, optimizer)
    for each in moments_of(optimizer):
        reset(each)
    assert not AgentClient.current.staged and not any(map(torch.any, moments_of(optimizer)))

    model, optimizer = training()
    assert resume(start, model=model, optimizer=optimizer) == 1
    torch.testing.assert_close(state_of(model, optimizer), at_step_1, rtol=0, atol=0)


def test_moments_that_the_script_leaves_alone_never_move(start):
    model, optimizer = training()
    (tracker := start(model=model, optimizer=optimizer)).restore()
    places = []
    for step in (1, 2, 3):
        train(model, optimizer)
        places.append([each.data_ptr() for each in moments_of(optimizer)])
        tracker.step(step)
    assert places[0] == places[1] == places[2]


@pytest.mark.parametrize(
    ("afterwards", "saved"),
    [
        (lambda model, _: model.eval()(torch.ones(1, 16, 4, 4)), 3),
        (lambda model, _: model.load_state_dict(copy.deepcopy(model.state_dict())), 3),
        (lambda model, _: model.half(), 2),
        (lambda model, _: model[0].weight.data.mul_(0.999), 2),
        (lambda model, _: model.load_state_dict(training()[0].state_dict()), 2),
        (lambda model, _: model.load_state_dict(training()[0].state_dict(), assign=True), 2),
        (train, 2),
    ],
)
def test_weights_that_changed_after_the_last_step_are_not_saved_as_it(start, afterwards, saved):
    model, optimizer = training()
    (tracker := start(model=model, optimizer=optimizer)).restore()
    rank, states = AgentClient.current, {}
    rank.intervals = Intervals(memory=2, disk=0)
    for step in (1, 2, 3):
        train(model, optimizer)
        tracker.step(step)
        states[step] = state_of(model, optimizer)
    afterwards(model, optimizer)

    model, optimizer = training()
    assert resume(start, model=model, optimizer=optimizer) == saved
    torch.testing.assert_close(state_of(model, optimizer), states[saved], rtol=0, atol=0)
    assert rank.keeper.skips_last_save == (saved == 2)
    assert ["from step 2" in each for each in rank.notices] == [True] * (saved == 2)


def saved_layers(start, optimizer_of, dtype=torch.float32):
    """Saves a step of two layers of one shape, and gives them and their optimizer."""
    model, optimizer = layers(optimizer_of, dtype)
    (tracker := start(model=model, optimizer=optimizer)).restore()
    model(torch.ones(4, dtype=dtype)).sum().backward()
    optimizer.step()
    tracker.step(1)
    return model, optimizer


def layers(optimizer_of, dtype=torch.float32):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to(dtype)
    return model, optimizer_of(list(model.parameters()))


def test_moments_find_their_parameters_in_whatever_order_those_come(start):
    expected = state_of(*saved_layers(start, torch.optim.Adam))
    model, optimizer = layers(lambda each: torch.optim.Adam(each[2:] + each[:2]))
    resume(start, model=model, optimizer=optimizer)
    torch.testing.assert_close(state_of(model, optimizer), expected, rtol=0, atol=0)


class WithMaster(torch.optim.SGD):
    def step(self):
        for each in self.param_groups[0]["params"]:
            self.state[each] |= {"master": each.detach().float() / 3, "count": torch.tensor(1001)}


def test_an_optimizers_state_is_not_rounded_to_the_type_of_its_weights(start):
    expected = state_of(*saved_layers(start, WithMaster, torch.bfloat16))
    model, optimizer = layers(WithMaster, torch.bfloat16)
    resume(start, model=model, optimizer=optimizer)
    torch.testing.assert_close(state_of(model, optimizer), expected, rtol=0, atol=0)


def test_moments_follow_a_model_that_resumes_in_another_precision(start):
    saved_layers(start, torch.optim.Adam)
    model, optimizer = layers(torch.optim.Adam, torch.bfloat16)
    resume(start, model=model, optimizer=optimizer)
    assert optimizer.state[model[0].weight]["exp_avg"].dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("change", "trained", "said"),
    [
        (lambda model: model.append(nn.LayerNorm(4)), slice(4), "2.bias was absent, and is of sh"),
        (lambda model: model.__setitem__(1, nn.Linear(4, 5)), slice(4), r"\[4\], and is of shape"),
        (lambda _: None, slice(2), "other parameters in its groups, such as 1.bias"),
    ],
)
def test_a_changed_model_or_optimizer_is_explained(start, change, trained, said):
    saved_layers(start, torch.optim.Adam)
    change(model := layers(list)[0])
    with pytest.raises(UserError, match=said):
        resume(start, model=model, optimizer=torch.optim.Adam(list(model.parameters())[trained]))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_zero_redundancy_optimizer_is_saved_as_it_is_and_not_as_last_consolidated(start, group):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def zero(parameters):
        return ZeroRedundancyOptimizer(parameters, torch.optim.Adam, lr=1.0)

    model, optimizer = layers(zero)
    (tracker := start(model=model, optimizer=optimizer)).restore()
    optimizer.consolidate_state_dict()
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    optimizer.param_groups[0]["lr"] = 0.5
    tracker.step(1)
    expected = state_of(model, optimizer.optim)

    model, optimizer = layers(zero)
    resume(start, model=model, optimizer=optimizer)
    torch.testing.assert_close(state_of(model, optimizer.optim), expected, rtol=0, atol=0)
    assert optimizer.param_groups[0]["lr"] == 0.5


def test_the_state_of_torchs_schedulers_and_scaler_comes_back(start):
    def build():
        model, _ = layers(list)
        model[1].weight, model[0].bias.requires_grad = model[0].weight, False
        optimizer = torch.optim.AdamW(model.parameters())
        rates = torch.optim.lr_scheduler
        parts = [rates.LambdaLR(optimizer, lambda n: n / 2), rates.MultiStepLR(optimizer, [2])]
        schedule = rates.SequentialLR(optimizer, parts, [2])
        scaler = torch.GradScaler("cpu", growth_interval=2)
        return {"model": model, "optimizer": optimizer, "schedule": schedule, "scaler": scaler}

    def steps(count, model, optimizer, schedule, scaler):
        for _ in range(count):
            optimizer.zero_grad()
            scaler.scale(model(torch.randn(4)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
        return model.state_dict(), schedule.get_last_lr(), scaler.state_dict()

    (tracker := start(**(state := build()))).restore()
    steps(1, **state)
    tracker.step(1)
    expected = steps(5, **state)
    resume(start, **(state := build()))
    torch.testing.assert_close(steps(5, **state), expected, rtol=0, atol=0)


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
