"""One rank of a trial. Call `import_training` before importing this."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch.distributed as dist

from ...run.journal import events as ev
from ...run.link import messages as msg
from ...run.link.client import ControlClient
from ...run.settings import Settings
from ...run.system import linux
from ...run.tuning.record import TimedStep
from ...run.tuning.trial_files import Order, Progress, TrialFiles
from ..callbacks.base import Callback
from ..rank import train
from ..step import StepInfo


class TrialClient(ControlClient):
    """Stands for the agent: rank 0 writes down its progress, and no save is ever due."""

    def __init__(self, files: TrialFiles, order: Order, settings: Settings, rank: int) -> None:
        super().__init__()
        self._files = files
        self._progress = Progress()
        self._writer = ThreadPoolExecutor(1, "progress")
        config = msg.AttemptConfig.without_saves(settings.ranks, order.device)
        self.receive(msg.Assignment(rank, os.uname().nodename, config))

    def enter(self, phase: msg.Phase) -> None:
        super().enter(phase)
        if self._progress.indexing != (phase == "indexing"):
            self._progress.indexing = phase == "indexing"
            self._publish()

    def send(self, message: msg.FromRank) -> None:
        progress = self._progress
        match message:
            case msg.NeedSlots():  # a slot takes no memory until it is used
                self.receive(msg.Slots([f"/proc/self/fd/{linux.memfd_create('slot')}"], None, []))
            case msg.JournalEvent(event=ev.Restored() as restored):
                progress.peak_flops = restored.peak_flops
            case msg.JournalEvent(event=ev.Step() as step):
                progress.steps.append(TimedStep(step.seconds, step.loss, step.grad_norm))
                progress.memory_bytes = step.memory_bytes
                # The storage's delay would otherwise count in the next step's time.
                self._writer.submit(self._publish)
            case msg.JournalEvent(event=ev.Notice() as notice):
                print(notice.text, flush=True)

    def finish(self) -> None:
        self._writer.shutdown()
        self._progress.done = True
        self._publish()

    def _publish(self) -> None:
        if self.assignment.rank == 0:
            self._files.write_progress(self._progress)


class _TrialOver(Exception):
    """Leaves the loop, which would save its last step."""


class _EndBeforeLastStep(Callback):
    def after_step(self, step: StepInfo) -> None:
        if step.number == step.settings.train.steps - 1:
            raise _TrialOver


def run_trial(files: TrialFiles, order: Order, settings: Settings, rank: int, file: int) -> None:
    """Makes the trial's steps. Ranks on a single node meet through `file`, and not a port."""
    store: dist.Store
    if order.store:
        timeout = timedelta(seconds=settings.watchdog.startup_seconds)
        store = dist.TCPStore(*order.store, is_master=rank == 0, timeout=timeout)
    else:
        store = dist.FileStore(f"/proc/self/fd/{file}")
    client = TrialClient(files, order, settings, rank)
    with contextlib.suppress(_TrialOver):
        train(settings, client, store, None, [lambda _: _EndBeforeLastStep()])
    dist.barrier()
    client.finish()
    dist.barrier()  # a node that exited before that was written would seem to have failed
