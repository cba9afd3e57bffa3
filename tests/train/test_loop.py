"""The order of a step, with a real trainer and callbacks, and a saver that only takes notes."""

from support.one_rank import one_rank  # isort: skip

import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from outlast.run.directory import RunDirectory
from outlast.run.journal.parts import PARTS
from outlast.run.link.client import ControlClient
from outlast.run.link.messages import SetOperational, TraceStep
from outlast.run.model.layout import Layout
from outlast.run.schedule import TrainingSchedule
from outlast.train.callbacks import numerics
from outlast.train.callbacks.base import Callback, CallbackList
from outlast.train.callbacks.numerics import FiniteCheck, KnownAnswerCheck
from outlast.train.callbacks.profiling import Profiler
from outlast.train.checkpoint.saving import SaveDecision
from outlast.train.failures import KnownFailure
from outlast.train.loop import TrainingLoop
from outlast.train.metrics import Metrics
from outlast.train.step import StepFlags, StepTimer
from outlast.train.watch import breakdown as timing
from outlast.train.watch.breakdown import BreakdownTimer
from outlast.train.watch.collectives import CollectiveTracker

STEP = [
    *("around_step", "data", "first_step", "before_forward", "wait_for_copy"),
    *("before_update", "update", "after_update", "before_report", "JournalEvent", "save"),
    "end of around_step",
]


class Notes(ControlClient, Callback):
    """The client, the saver and a callback in one, so that all their calls are in one list."""

    def __init__(self):
        super().__init__()
        self.assignment = SimpleNamespace(rank=0, config=SimpleNamespace(attempt=1))
        self.calls = []
        for name in (
            *("before_training", "before_forward", "after_update", "before_report", "after_step"),
            *("before_update", "wait_for_copy", "save", "finish"),
        ):
            setattr(self, name, lambda *_, name=name: self.calls.append(name))

    def send(self, message):
        self.calls.append(type(message).__name__)

    def enter(self, phase):
        self.calls.append(phase)

    @contextmanager
    def around_step(self, step):
        self.calls.append("around_step")
        yield
        self.calls.append("end of around_step")

    def local_flags(self, step):
        return StepFlags(stop=self.stop_requested)

    def decide(self, step, flags):
        return SaveDecision(to_buddy=False, to_disk=False, buddies_hold_last=True)

    def take_blocked_seconds(self):
        return 0.0


@pytest.fixture
def notes(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    return Notes()


def run(rank, notes, *callbacks, send_parts=lambda parts: None):
    update = rank.trainer.update
    rank.trainer.update = lambda lr: notes.calls.append("update") or update(lr)
    schedule, callbacks = TrainingSchedule(rank.settings, []), CallbackList([notes, *callbacks])
    config, layout = rank.trainer.chunks[0].config, Layout.of(rank.settings, 1)
    breakdown = BreakdownTimer(CollectiveTracker(), config, layout, 1, send_parts)
    parts = rank.batches, rank.trainer, notes, callbacks, StepTimer(), breakdown
    TrainingLoop(schedule, notes, *parts, Metrics(dist.HashStore(), 1, rank.trainer.device)).run(0)


def test_the_hooks_come_in_the_order_that_the_base_class_states(notes):
    with one_rank("train.steps=1") as rank:
        run(rank, notes)
    assert notes.calls == ["before_training", *STEP, "after_step", "finish", "done", "Done"]


def test_a_stop_saves_the_step_and_does_nothing_more(notes):
    notes.request_stop()
    with one_rank("train.steps=5") as rank:
        run(rank, notes)
    assert notes.calls == ["before_training", *STEP, "finish", "done", "Done"]


def test_a_step_with_a_nan_is_neither_reported_nor_saved(notes):
    with one_rank("train.steps=1") as rank, pytest.raises(KnownFailure) as failure:
        rank.trainer.chunks[0].decoder.final_layernorm.weight.data[0] = torch.nan
        run(rank, notes, FiniteCheck(rank.trainer.nans))
    assert (failure.value.message.cause, failure.value.message.collateral) == ("numerics", False)
    assert notes.calls[-1] == "before_report"


def test_the_profiler_has_a_phase_of_its_own(notes, tmp_path):
    with one_rank("train.steps=1", "profile.steps=[1]", f"run.dir={tmp_path}") as rank:
        run(rank, notes, Profiler(rank.settings, notes))
    assert notes.calls.count("profiling") == 2 and "saving" not in notes.calls
    assert (RunDirectory(tmp_path).profiles / "step-1-rank-0.json.gz").exists()


def test_a_trace_that_cannot_be_written_is_reported_and_training_goes_on(notes, tmp_path):
    RunDirectory(tmp_path).profiles.touch()
    notes.receive(TraceStep([0]))
    notes.send = (sent := []).append
    with one_rank("train.steps=3", f"run.dir={tmp_path}") as rank:
        run(rank, notes, Profiler(rank.settings, notes))
    (traced,) = [each.event for each in sent if hasattr(getattr(each, "event", None), "error")]
    assert (traced.step, bool(traced.error), notes.step) == (2, True, 3)


def test_a_wrong_matmul_fails_its_check_before_the_step_is_reported(notes, monkeypatch):
    answers = iter([True, False])

    def matmul_is_exact(device):
        notes.receive(SetOperational({"numerics.matmul_every_steps": 5}))
        return next(answers)

    monkeypatch.setattr(numerics, "matmul_is_exact", matmul_is_exact)
    notes.assignment.node, notes.record = "n7", (events := []).append
    with one_rank("numerics.matmul_every_steps=2") as rank, pytest.raises(KnownFailure):
        run(rank, notes, KnownAnswerCheck(rank.settings, notes, rank.trainer.device))
    checks = [(e.step, e.outcome, e.nodes) for e in events if hasattr(e, "outcome")]
    assert (checks, notes.step) == ([(2, "passed", []), (4, "failed", ["n7"])], 4)


def test_time_outside_every_part_is_left_unaccounted(notes):
    class Dawdler(Callback):
        @contextmanager
        def around_step(self, step):
            time.sleep(0.3)
            yield

    with one_rank("train.steps=2") as rank:
        run(rank, notes, Dawdler(), send_parts=(sent := []).append)
    (told,) = sent
    assert told.seconds - sum(told.parts) >= 0.3 and told.parts[PARTS.index("forward")] > 0


def test_measuring_a_steps_parts_changes_no_bit(notes, monkeypatch):
    def trained(is_measured):
        monkeypatch.setattr(timing, "is_measured", lambda *_: is_measured)
        with one_rank("train.steps=3") as rank:
            run(rank, notes, send_parts=(sent := []).append)
            assert len(sent) == 2 * is_measured
            return [each.detach().clone() for each in rank.trainer.chunks[0].parameters()]

    assert all(map(torch.equal, trained(True), trained(False)))
