"""Stands in for the agent and the supervisor: a thread writes saves, and rank 0 the journal."""

import mmap
import os
import threading
import time
from datetime import timedelta

import msgspec
from torch.distributed import Store

from ...run import linux
from ...run.checkpoint.snapshot import Damaged, seal
from ...run.course import Course
from ...run.directory import RunDirectory
from ...run.errors import UserError, complain
from ...run.intervals import Pacer
from ...run.journal import events as ev
from ...run.journal.writing import Journal
from ...run.layout import Layout
from ...run.link import messages as msg
from ...run.link.base import Link
from ...run.opening import open_run
from ...run.progress import ProgressPrinter
from ...run.settings import Settings
from ...run.steering import requests
from ...run.steering.helm import Helm

_POLL_SECONDS = 0.02


class SoloLink(Link):
    def __init__(self, settings: Settings, store: Store, rank: int) -> None:
        super().__init__()
        self._settings, self._store, self._rank = settings, store, rank
        self._run = RunDirectory.of(settings)
        self._pacer = Pacer(settings, snapshots=False, with_buddies=False)
        self._journal: Journal | None = None
        self._last_step = 0
        self._save_error: str | None = None
        self._recording = threading.Lock()

    def open(self, device: msg.Device, notice: str | None) -> bool:
        """Rank 0 opens the run, and tells the others. False if it is already finished."""
        if self._rank == 0:
            try:
                answer: msg.Orders | str | None = self._open_run(device, notice)
            except UserError as error:
                answer = str(error)
            self._store.set("orders", msgspec.json.encode(answer).decode())
        self._store.wait(["orders"], timedelta(seconds=self._settings.watchdog.startup_seconds))
        answer = msgspec.json.decode(self._store.get("orders"), type=msg.Orders | str | None)
        if isinstance(answer, str):
            raise UserError(answer)
        if answer is not None:
            self.receive(msg.Assignment(self._rank, os.uname().nodename, answer))
        return answer is not None

    def _open_run(self, device: msg.Device, notice: str | None) -> msg.Orders | None:
        settings = self._settings
        opened = open_run(settings, ProgressPrinter().show)
        if opened is None:
            print(f"{self._run.root} is already finished")
            return None
        self._journal, past = opened
        self._run.shelf.discard_all_pending()
        Helm(self._run, settings, self._journal).steer()
        state = self._journal.state
        self._last_step = Course.of(settings, state).last_step
        if settings.checkpoint.milestone_command:
            self._write(ev.Notice("warning", "only `outlast run` starts the milestones' jobs"))
        if notice:
            self._write(ev.Notice("info", notice))
        layout = str(Layout.of(settings, settings.ranks))
        # Only rank 0's pid is known here.
        pids = {os.uname().nodename: [os.getpid()]}
        self._write(ev.Launched(past.attempt + 1, settings.ranks, pids, layout, self._last_step))
        return msg.Orders(
            settings="",
            attempt=past.attempt + 1,
            ranks=settings.ranks,
            device=device,
            store=("", 0),
            intervals=self._pacer.intervals(0, 0),
            snapshots=False,
            memory_step=None,
            disk_steps=self._run.shelf.steps()[::-1],
            faults=[],
            turns=state.turns,
            evaluated_step=state.evaluated_step,
            known=None,
        )

    def send(self, message: msg.FromRank) -> None:
        match message:
            case msg.NeedSlots():
                descriptor = linux.memfd_create("snapshot")
                os.posix_fallocate(descriptor, 0, message.bytes)
                self._slot = mmap.mmap(descriptor, 0)
                self.receive(msg.Slots([f"/proc/self/fd/{descriptor}"], None, []))
            case msg.Staged():
                self._pacer.snapshot_seconds.append(message.seconds)
                threading.Thread(target=self._save, args=(message.step,), daemon=True).start()
            case msg.Rejected() if self._journal:
                self._write(
                    ev.Notice("warning", self._run.shelf.reject(message.step, message.reason))
                )
            case msg.Record() if self._journal:
                self._write(message.event)
                if isinstance(message.event, ev.Step):
                    self._pacer.step_seconds.append(message.event.seconds)
                    self.intervals = self._pacer.intervals(0, 0)
                    self.stop_requested |= bool(requests.who_asked_to_stop(self._run))
                    self._refuse_requests()

    def _refuse_requests(self) -> None:
        for asked in requests.waiting(self._run):
            why = "under plain torchrun, a run can only be stopped; then change or rewind it"
            self._write(ev.Answered(asked.name, asked.by, False, why))
            assert self._journal
            Helm(self._run, self._settings, self._journal).file_away(asked)

    def _write(self, event: ev.AnyEvent) -> None:
        if self._journal:
            with self._recording:
                self._journal.write(event)

    def _save(self, step: int) -> None:
        began, attempt = time.perf_counter(), self.assignment.orders.attempt
        try:
            seal(self._slot)
            self._run.shelf.write_shard(attempt, step, self._rank, self._slot)
        except (OSError, Damaged) as error:
            complain(f"rank {self._rank} could not save step {step}: {error}")
        self._store.add(f"written/{step}", 1)
        if self._journal:
            # Polled, because a blocking wait would hold the store against the main thread.
            while self._store.add(f"written/{step}", 0) < self._settings.ranks:
                time.sleep(_POLL_SECONDS)
            self._commit(self._journal, attempt, step, began)
        self.receive(msg.Written(0))

    def _commit(self, journal: Journal, attempt: int, step: int, began: float) -> None:
        shelf = self._run.shelf
        try:
            journal.sync()
            size = shelf.commit(attempt, step)
            self._pacer.write_seconds.append(time.perf_counter() - began)
            self._write(ev.Saved(step, size, self._pacer.write_seconds[-1]))
            self._save_error = None
            shelf.prune(self._settings.checkpoint, step)
        except (OSError, Damaged) as error:
            shelf.discard(attempt, step)
            self._save_error = f"step {step} was not saved: {error}"
            self._write(ev.Notice("warning", self._save_error))

    def finish(self) -> None:
        self.wait_until(lambda: not self.writing)
        if self._save_error:
            raise OSError(self._save_error)
        finished = self.step >= self._last_step
        self._end(ev.Ended("finished", "") if finished else ev.Ended("stopped", "as asked"))

    def fail(self, error: Exception) -> None:
        self._end(ev.Ended("failed", str(error)))

    def _end(self, ended: ev.Ended) -> None:
        self._write(ended)
        if self._journal:
            self._journal.close()
