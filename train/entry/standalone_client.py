"""What a rank under plain torchrun has in place of an agent and a supervisor."""

import contextlib
import itertools
import mmap
import os
import threading
import time
from collections.abc import Callable
from datetime import timedelta

import msgspec
from torch.distributed import Store

from ...run import requests
from ...run.breakdown.collector import BreakdownCollector
from ...run.checkpoint.snapshot import Damaged, seal
from ...run.control.applying import EditApplier
from ...run.control.loss_monitor import LossMonitor
from ...run.control.opening import open_run
from ...run.control.rewinding import finish_rollback, plan_rollback
from ...run.directory import RunDirectory
from ...run.errors import UserError
from ...run.journal import events as ev
from ...run.journal.state import RunState
from ...run.journal.writing import Journal
from ...run.link import messages as msg
from ...run.link.client import ControlClient
from ...run.link.suspension import Suspensions
from ...run.model.layout import Layout
from ...run.progress import ProgressPrinter
from ...run.saving.intervals import IntervalTuner
from ...run.saving.missing import checkpoints_are_lost, explain_lost_checkpoints
from ...run.saving.orphans import await_orphans
from ...run.saving.store import CheckpointStore
from ...run.schedule import TrainingSchedule
from ...run.schedule.in_force import operational_values, settings_in_force
from ...run.settings import Settings
from ...run.system import linux
from ...run.system.logs import log
from ...run.system.outages import once_storage_answers
from ...run.text import duration
from ..failures import KnownFailure
from .standalone_breakdown import StoreRelay

_POLL_SECONDS = 0.02
_RETRY_SECONDS = 5.0


class StandaloneClient(ControlClient):
    """Handles a rank's messages in the rank itself.

    A thread in each rank writes its shard of a checkpoint. Rank 0 commits the checkpoint and writes
    the journal. The ranks coordinate through torchrun's store.
    """

    def __init__(self, settings: Settings, store: Store, rank: int) -> None:
        super().__init__()
        self._settings = settings
        self._store = store
        self._rank = rank
        self._run = RunDirectory.of(settings)
        self._tuner = IntervalTuner(lambda: self._current, snapshots=False, with_buddies=False)
        self._journal: Journal | None = None
        """Only rank 0 has it."""
        self._last_step = 0
        self._save_error: str | None = None
        self._saves = itertools.count()
        self._losses = LossMonitor(lambda: self._current.numerics)
        self._suspensions = Suspensions()
        self._divergence: str | None = None
        self._journal_lock = threading.Lock()
        self._checkpoints_lock = threading.Lock()

    @property
    def _current(self) -> Settings:
        """The settings with the run's operational changes, once the rank has its assignment."""
        return self.in_force(self._settings)

    def open(self, device: msg.Device, notice: str | None) -> bool:
        """Opens the run on rank 0, and assigns every rank. Gives False if it has finished."""
        if self._rank == 0:
            try:
                answer: msg.AttemptConfig | str | None = self._open_run(device, notice)
            except UserError as error:
                answer = str(error)
            self._store.set("config", msgspec.json.encode(answer).decode())
        self._store.wait(["config"], timedelta(seconds=self._settings.watchdog.startup_seconds))
        answer = msgspec.json.decode(self._store.get("config"), type=msg.AttemptConfig | str | None)
        if isinstance(answer, str):
            raise UserError(answer)
        if answer is not None:
            self.receive(msg.Assignment(self._rank, os.uname().nodename, answer))
            layout = Layout.of(self._settings, answer.ranks)
            collector = BreakdownCollector(answer.attempt, lambda: layout, self._write)
            self._relay = StoreRelay(self._store, self._rank, collector if self._journal else None)
            self.report_suspensions()
        return answer is not None

    def _open_run(self, device: msg.Device, notice: str | None) -> msg.AttemptConfig | None:
        """Journals the start of an attempt and gives its config, or None for a finished run."""
        settings = self._settings
        opened = open_run(settings, ProgressPrinter().show)
        if opened is None:
            log.info(f"{self._run.root} is already finished")
            return None
        self._journal, past = opened
        try:
            self._recover(self._journal, past)
        except (OSError, UserError) as error:
            self.fail(error)
            raise UserError(str(error)) from None
        state = self._journal.state
        operational = operational_values(settings_in_force(settings, state))
        self.receive(msg.SetOperational(operational))
        schedule = TrainingSchedule.of(settings, state)
        self._last_step = schedule.last_step
        self._blend_starts = {span.first_step for span in schedule.blends[1:]}
        if settings.checkpoint.milestone_command:
            self._write(ev.Notice("warning", "only `outlast run` starts the milestones' jobs"))
        if notice:
            self._write(ev.Notice("info", notice))
        layout = str(Layout.of(settings, settings.ranks))
        # Only rank 0's pid is known here.
        pids = {os.uname().nodename: [os.getpid()]}
        launched = ev.Launched(past.attempt + 1, settings.ranks, pids, layout, self._last_step)
        launched.step_tokens = schedule.step_tokens
        self._write(launched)
        return msg.AttemptConfig(
            settings="",
            attempt=past.attempt + 1,
            ranks=settings.ranks,
            device=device,
            store=("", 0),
            intervals=self._tuner.intervals(0, 0),
            snapshots=False,
            memory_step=None,
            disk_steps=self._run.checkpoints.steps()[::-1],
            faults=[],
            edits=state.edits,
            evaluated_step=state.evaluated_step,
            known=None,
            answers=state.check_answers,
            operational=operational,
        )

    def _recover(self, journal: Journal, past: RunState) -> None:
        """Commits what the last start left, and applies the changes and rewinds that wait."""
        settings = self._settings
        if not past.ended:
            await_orphans(self._run.checkpoints, past.agents.values())
        store = self._checkpoints = CheckpointStore(settings, journal, starts_jobs=False)
        timeout = settings_in_force(settings, journal.state).watchdog.storage_seconds
        for event in once_storage_answers(lambda: store.recover(past), timeout):
            self._write(event)
        store.clear_pending()
        if journal.state.coverage.spoiled_after is not None:
            self._write(plan_rollback(self._run, journal.state))
            self._write(ev.Notice("warning", finish_rollback(self._run, journal)))
        EditApplier(self._run, settings, journal).apply_pending()
        if checkpoints_are_lost(self._run, journal.state):
            raise UserError(explain_lost_checkpoints(self._run, journal.state.saved_step))

    def send(self, message: msg.FromRank) -> None:
        match message:
            case msg.NeedSlots():
                self._slot_file = linux.memfd_create("snapshot")
                os.posix_fallocate(self._slot_file, 0, message.bytes)
                self._slot = mmap.mmap(self._slot_file, message.bytes)
                self.receive(msg.Slots([f"/proc/self/fd/{self._slot_file}"], None, []))
            case msg.Staged():
                if len(self._slot) != message.bytes:
                    self._slot = mmap.mmap(self._slot_file, message.bytes)
                self._tuner.snapshot_seconds.append(message.seconds)
                threading.Thread(target=self._save, args=(message.step,), daemon=True).start()
            case msg.StepParts():
                self._relay.send(message)
            case msg.Rejected() if self._journal:
                self._write(
                    ev.Notice("warning", self._run.checkpoints.reject(message.step, message.reason))
                )
            case msg.JournalEvent() if self._journal:
                if isinstance(message.event, ev.Suspended | ev.Traced):
                    self._relay.ignore_through(self.step + 1)
                if event := self._suspensions.for_journal(message.event, self._journal.now()):
                    self._write(event)
                if isinstance(event, ev.Step):
                    self._after_step(event)
                elif isinstance(event, ev.Checked) and self._journal.state.coverage.mismatch:
                    self._after_mismatch(self._journal, event)

    def _after_step(self, step: ev.Step) -> None:
        """Does on rank 0 what a supervisor does when it hears of a step."""
        self._tuner.step_seconds.append(step.seconds)
        self.receive(msg.SetIntervals(self._tuner.intervals(0, 0)))
        self._watch_loss(step)
        with contextlib.suppress(OSError):  # the next step looks again
            if requests.who_asked_to_stop(self._run):
                self.request_stop()
            self._refuse_requests()

    def _after_mismatch(self, journal: Journal, check: ev.Checked) -> None:
        """Makes it durable before torchrun ends this rank, for the next start to go back."""
        journal.sync()
        if check.outcome in ("passed", "doubtful"):  # the other ranks would train on
            text = "an earlier check was tied. Start the run again, to redo the steps in doubt"
            raise KnownFailure("gpu_hardware", text, final=True)

    def _watch_loss(self, step: ev.Step) -> None:
        if step.loss is None:
            return
        spike = self._losses.observe(step.step, step.loss, self._blend_starts)
        if spike and spike.diverged:
            self._divergence = self._divergence or spike.text
            self.request_stop()
        elif spike:
            self._write(ev.Notice("warning", f"at step {step.step}, {spike.text}"))
        if spike and spike.began:
            with self._checkpoints_lock:
                self._tidy(lambda: self._write(*self._checkpoints.pin_before(step.step)))

    def _refuse_requests(self) -> None:
        for asked in requests.waiting(self._run):
            why = "under plain torchrun, a run can only be stopped; then change or rewind it"
            self._write(ev.Answered(asked.name, asked.by, False, why))
            assert self._journal
            EditApplier(self._run, self._settings, self._journal).remove_request(asked)

    def _write(self, *events: ev.AnyEvent) -> None:
        if self._journal:
            with self._journal_lock:
                for event in events:
                    self._journal.write(event)

    def _save(self, step: int) -> None:
        """Writes this rank's shard. Rank 0 then waits for the others, and commits."""
        began = time.perf_counter()
        attempt = self.assignment.config.attempt
        written = f"written/{next(self._saves)}"
        problem = None
        try:
            seal(self._slot)
            self._run.checkpoints.write_shard(attempt, step, self._rank, self._slot)
        except (OSError, Damaged) as error:
            problem = str(error)
            log.warning(f"rank {self._rank} could not save step {step}: {error}")
        self._store.add(written, 1)
        if self._journal:
            # It polls, because a blocking wait would hold the store against the main thread.
            while self._store.add(written, 0) < self._settings.ranks:
                time.sleep(_POLL_SECONDS)
            with self._checkpoints_lock:
                self._commit(attempt, step, time.perf_counter() - began, problem)
        self.receive(msg.Written(0))

    def _commit(self, attempt: int, step: int, seconds: float, problem: str | None) -> None:
        try:
            events = self._checkpoints.commit(attempt, step, seconds)
        except (OSError, Damaged) as error:
            text = f"step {step} was not saved: {problem or error}"
            if text != self._save_error:
                self._write(ev.Notice("warning", text))
            self._save_error = text
            return
        if not events:
            self._save_error = f"step {step} was not saved: another supervisor has taken over"
            return
        self._save_error = None
        self._write(*events)
        self._tuner.write_seconds.extend(e.seconds for e in events if isinstance(e, ev.Saved))
        self._tidy(lambda: self._checkpoints.prune(step))

    def _tidy(self, work: Callable[[], object]) -> None:
        try:
            work()
        except OSError as error:
            self._write(ev.Notice("warning", f"the checkpoints folder cannot be tidied: {error}"))

    def _retry_last_save(self) -> None:
        """Has every rank write the last step again, until it is saved or rank 0 gives up."""
        timeout = self._current.watchdog.storage_seconds
        deadline = time.monotonic() + timeout
        for retry in itertools.count():
            self.wait_for_disk()
            if self._journal:
                again = self._save_error is not None and time.monotonic() < deadline
                again = again and not self._journal.is_superseded()
                if again and retry == 0:
                    text = f"waiting up to {duration(timeout)} for storage to take the last step"
                    self._write(ev.Notice("warning", text))
                self._store.set(f"again/{retry}", "yes" if again else "no")
            # This wait has no real limit, since rank 0 may be waiting for stalled storage.
            self._store.wait([f"again/{retry}"], timedelta(days=1))
            if self._store.get(f"again/{retry}") == b"no":
                return
            time.sleep(_RETRY_SECONDS)
            self._save(self.step)

    def finish(self) -> None:
        """Waits for the last save and journals the end. Raises if the run has not ended well."""
        self._retry_last_save()
        self._relay.finish()
        if self._save_error:
            raise OSError(self._save_error)
        if self._divergence:
            raise KnownFailure("numerics", self._divergence, final=True)
        if self._journal:  # the last check may have passed since the last commit
            self._tidy(lambda: self._checkpoints.prune(self.step))
        finished = self.step >= self._last_step
        self._end(ev.Ended("finished", "") if finished else ev.Ended.as_asked())

    def fail(self, error: Exception) -> None:
        """Journals that the run has failed."""
        self._end(ev.Ended("failed", str(error)))

    def _end(self, ended: ev.Ended) -> None:
        self._write(ended)
        if self._journal:
            self._journal.close()
