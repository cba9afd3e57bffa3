"""Runs train/rank.py as one rank with no peers and no agent, and records what it asks of the GPU.

It makes a step, the norms, an evaluation and a second step. It takes no snapshot.
"""

import logging
import os
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any
from unittest import mock

import torch
from emulated_gpu import alone, calls

from outlast.run.directory import RunDirectory
from outlast.run.journal import events as ev
from outlast.run.journal.state import RunState
from outlast.run.link import messages as msg
from outlast.run.link.client import ControlClient
from outlast.run.schedule import TrainingSchedule
from outlast.run.schedule.data import find_data
from outlast.run.settings import Settings
from outlast.run.settings.kernels import may_use_engine
from outlast.train.entry.imports import import_training, run_imports
from outlast.train.watch.collectives import CollectiveTracker

from .checks import Seen

_STEPS = 2


class _Finished(Exception):
    """Ends the loop before the save that follows a run's last step."""


class _Recorder:
    """Files the calls under the part of the run in which they came."""

    def __init__(self) -> None:
        self._parts: dict[str, list[list[calls.Call]]] = defaultdict(list)
        self._recording = ExitStack()

    def begin(self, part: str) -> None:
        self.stop()
        self._parts[part].append(self._recording.enter_context(calls.recording()))

    def stop(self) -> None:
        self._recording.close()

    def of(self, kind: str, *parts: str) -> list[calls.Call]:
        spans = (span for part in parts for span in self._parts[part])
        return [call for span in spans for call in span if call.kind == kind]


class _Client(ControlClient):
    def __init__(self, settings: Settings, rank: int, recorder: _Recorder) -> None:
        os.environ["LOCAL_RANK"] = str(rank % settings.cluster.ranks_per_node)
        super().__init__()
        self._recorder = recorder
        self.told: dict[type, Any] = {}
        self.traced: list[str] = []
        config = msg.AttemptConfig.without_saves(settings.ranks, "cuda")
        self.receive(msg.Assignment(rank, "emulated", config))
        self.receive(msg.Requested("norms", 0))

    def send(self, message: msg.FromRank) -> None:
        """Nobody is listening."""

    def enter(self, phase: msg.Phase) -> None:
        super().enter(phase)
        if phase == "restoring":
            self._recorder.begin("rest")
            torch._dynamo.on_compile_start(lambda *_: self.traced.append("torch.compile"))
        elif phase in ("data", "evaluating"):  # an evaluation's reading belongs with a step's
            self._recorder.begin("gradients" if phase == "data" else "rest")

    def record(self, event: Any, seconds_ago: float = 0.0) -> None:
        self.told[type(event)] = event
        if isinstance(event, ev.Step) and event.step == _STEPS:
            raise _Finished


def step_rank(settings: Settings, stage: int) -> Seen:
    """Leaves its process groups, its memory and what it compiled behind in this process."""
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Transformer Engine prints as it starts
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
        logging.getLogger("megatron").setLevel(logging.ERROR)
    run_imports(lambda: import_training("cuda", may_use_engine(settings)))
    from outlast.train.data.stream import Stream
    from outlast.train.model.kernels import choose_kernels
    from outlast.train.rank import train

    run = RunDirectory.of(settings)
    find_data(settings, RunState()).with_checksums(settings).write(run)  # as a supervisor would
    Stream(TrainingSchedule(settings, []), announce=lambda _: None)  # as rank 0 would
    rank, recorder = stage * settings.ranks // settings.parallel.pipeline, _Recorder()
    client, traffic = _Client(settings, rank, recorder), CollectiveTracker()
    traffic.install()
    recorder.begin("start")
    with _without_values(), _marking_updates(recorder), suppress(_Finished):
        train(settings, client, alone.store(), traffic)
    recorder.stop()
    if ev.Evaluated not in client.told:
        raise RuntimeError("no evaluation ran")

    later = "gradients", "rest"
    launches = recorder.of("launch", *later)
    return Seen(
        rank=rank,
        kernels=choose_kernels(settings, "cuda"),
        communicators=[call.size for call in recorder.of("communicator", "start", *later)],
        late_communicators=len(recorder.of("communicator", *later)),
        waits=[call.name for call in recorder.of("wait", "gradients")],
        compiles=client.traced + [call.name for call in recorder.of("load", *later)],
        launches=len(launches),
        launches_with_gil=[call.name for call in launches if call.gil],
        # Not the step's own figure, which the emulated all-reduce may multiply by the ranks.
        peak_bytes=torch.cuda.max_memory_allocated(),
    )


@contextmanager
def _without_values() -> Iterator[None]:
    """Large tensors hold none here, so nothing is gained by filling, saving or judging them."""
    from outlast.train import rank
    from outlast.train.callbacks.numerics import FiniteCheck
    from outlast.train.checkpoint.state import ShardedState

    no_slots = mock.Mock(rank.Stager, restored=None, restored_slot=None, is_opening=False)
    with (
        mock.patch.object(rank, "Stager", return_value=no_slots),
        mock.patch.object(ShardedState, "load_part"),
        mock.patch.object(FiniteCheck, "before_report"),
    ):
        yield


def _marking_updates(recorder: _Recorder) -> AbstractContextManager[object]:
    from outlast.train.trainer import Trainer

    update = Trainer.update

    def marked(trainer: Trainer, lr: float) -> float:
        recorder.begin("rest")
        return update(trainer, lr)

    return mock.patch.object(Trainer, "update", marked)
