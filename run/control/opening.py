"""Takes charge of a run's directory, new or resumed, and refuses a start that would do harm."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from .. import requests
from ..callbacks import check_callbacks, users_modules
from ..data.record import DataRecord
from ..directory import RunDirectory
from ..errors import CannotList, UserError
from ..frozen import FrozenRun
from ..journal import events as ev
from ..journal.pulse import read_pulse
from ..journal.reading import epochs, read_starts, read_state, segment_sizes
from ..journal.state import RunState
from ..journal.writing import Journal, Observer, refuse_if_live, reserve_room
from ..saving.initial import fetch_source
from ..saving.missing import checkpoints_are_lost, explain_lost_checkpoints
from ..schedule import TrainingSchedule, check_schedule
from ..schedule.data import RunData, check_run_data
from ..schedule.in_force import settings_in_force
from ..settings import Settings, store_settings
from ..settings.stored import FROZEN, relocated
from ..system.files import is_another, is_same, is_there
from ..system.outages import await_room, once_storage_answers
from ..system.processes import ProcessId
from ..system.software import source_hashes, supervisor_software
from ..workload import Workload
from .adjusting import describe
from .migration import hide_stored_commands
from .rewinding import finish_rewind


class ScheduledJob(Protocol):
    """What opening a run needs to know of the scheduler's job that it runs in."""

    id: str
    eligible_at: float | None

    def outlives(self, job: str) -> bool:
        """Whether that job is over, or has handed its run on to this one."""


@dataclass(frozen=True)
class _CheckedRun:
    """What a start has found in the run's directory, before it changes anything."""

    newest_epoch: int
    cuts: dict[int, int]
    past: RunState
    data: RunData | None
    """None for a workload that brings its own."""
    fingerprint: str
    changes: list[str]
    """The harmless differences from the last start's settings."""


def open_run(
    settings: Settings,
    observer: Observer,
    script: Sequence[str] = (),
    job: ScheduledJob | None = None,
    frozen: FrozenRun | None = None,
) -> tuple[Journal, RunState] | None:
    """Checks a run, claims its journal's next epoch and writes the `Started` event.

    Gives the journal and the state that the last supervisor left, or None if the run is finished.
    A refusal raises UserError, and changes nothing on disk. `frozen` is where a job's code is
    frozen, or will be.
    """
    run = RunDirectory.of(settings)
    # A job waits out an outage of the storage, since its exit would end the chain of jobs.
    timeout = settings.watchdog.storage_seconds if job else 0
    try:
        found = once_storage_answers(lambda: _check_run(run, settings, script, job), timeout)
        hide_stored_commands(run, found.newest_epoch)
        if is_finished(found.past, settings, script):
            return None
        users = once_storage_answers(lambda: _check_users_code(settings, script, frozen), timeout)
        storage_seconds = settings_in_force(settings, found.past).watchdog.storage_seconds
        record = None
        if found.data:
            fetch_source(settings)
            record = once_storage_answers(found.data.record.with_checksums, timeout)
        if found.newest_epoch:  # an exit now would end the chain of jobs
            await_room(run.root, storage_seconds)
        journal = Journal(run.journal, found.newest_epoch + 1, found.past.copy(), observer)
        journal.closing_seconds = storage_seconds
        try:
            _prepare_directory(run, settings, found.past, record)
        except Exception:
            journal.close()  # or its pulse would pass for a live supervisor's
            raise
    except CannotList:
        raise
    except OSError as error:
        raise UserError(f"run.dir={run.root}: {error.strerror} ({error.filename})") from None
    past, dumped = found.past, settings.model_dump(mode="json")
    started = _first_event(run, past, found.cuts, job, dumped, found.fingerprint, script)
    started.software = supervisor_software([], in_image=bool(job and settings.slurm.image)) | users
    journal.write(started, at=journal.process_began)
    for change in found.changes:
        journal.write(ev.Notice("info", change))
    if adjusted := _still_adjusted(journal.state):
        journal.write(ev.Notice("info", f"in force from `outlast change`: {describe(adjusted)}"))
    for warning in found.data.warnings if found.data else ():
        journal.write(ev.Notice("warning", warning))
    if started.copied:  # no supervisor has died here, and the agents on record are the original's
        past.ended = past.ended or ev.Ended("stopped", "copied")
    return journal, past


def _check_users_code(
    settings: Settings, script: Sequence[str], frozen: FrozenRun | None
) -> dict[str, str]:
    """Gives the hashes of the user's script and modules. It checks those yet to be frozen."""
    if frozen and is_there(frozen.folder / FROZEN):
        hashes = frozen.read_origin().software
    else:
        check_callbacks(settings, script, in_job=frozen is not None)
        hashes = source_hashes(script) | users_modules(settings, script).software()
    return {name: digest for name, digest in hashes.items() if name != "code"}


def _still_adjusted(state: RunState) -> dict[str, Any]:
    """Gives the operational values that hold in place of the start's own."""
    return {key: a.value for key, a in state.adjustments.items() if a.value != a.instead_of}


def _check_run(
    run: RunDirectory, settings: Settings, script: Sequence[str], job: ScheduledJob | None
) -> _CheckedRun:
    """Raises UserError unless the run may start with these settings. It only reads."""
    newest = _refuse_rival(run, job)
    refuse_if_foreign(run)
    cuts, past = segment_sizes(run.journal), read_state(run.journal)
    refuse_to_lose_work(run, past, settings, script)
    data = check_run_data(settings, past) if Workload.of(script).uses_recipe else None
    fingerprint = data.fingerprint if data else ""
    changes = check_schedule(past, settings, fingerprint, script)
    return _CheckedRun(newest, cuts, past, data, fingerprint, changes)


def _prepare_directory(
    run: RunDirectory, settings: Settings, past: RunState, record: DataRecord | None
) -> None:
    """Writes the files that a start leaves beside the journal. The epoch must be claimed first."""
    finish_rewind(run.checkpoints, past)
    requests.open_for_requests(run)
    run.stop_request.unlink(missing_ok=True)
    store_settings(run.root, settings)
    if record:
        record.with_checksums(settings).write(run)
    reserve_room(run.journal)


def _first_event(
    run: RunDirectory,
    past: RunState,
    cuts: dict[int, int],
    job: ScheduledJob | None,
    settings: dict[str, Any],
    fingerprint: str,
    script: Sequence[str],
) -> ev.Started:
    if past.started:  # an earlier cut stands: what was written beyond it stays void
        cuts = cuts | past.started.cuts
    started = ev.Started(ev.VERSION, cuts, ProcessId.current(), settings, fingerprint, list(script))
    started.copied = _original_of(run, past.started) is not None
    if job:
        started.job = job.id
        started.queued_since = job.eligible_at
    return started


def refuse_if_foreign(run: RunDirectory) -> None:
    """Refuses a folder that has settings or checkpoints but is not a run's."""
    if not epochs(run.journal) and (is_there(run.settings) or run.checkpoints.steps()):
        raise UserError(
            f"{run.root} has settings or checkpoints but no journal. Choose another run.dir."
        )


def refuse_to_lose_work(
    run: RunDirectory, past: RunState, settings: Settings, script: Sequence[str]
) -> None:
    """Refuses a run that would start over unasked, or would prune another run's checkpoints."""
    if checkpoints_are_lost(run, past) and not is_finished(past, settings, script):
        raise UserError(explain_lost_checkpoints(run, past.saved_step))
    refuse_shared_checkpoints(run)


def refuse_shared_checkpoints(run: RunDirectory) -> None:
    """Refuses a copy of a run that shares its original's checkpoints through a link.

    It looks at every past start, since a job that is refused journals one in the copy's own name.
    """
    for started in read_starts(run.journal):
        original = _original_of(run, started)
        if original and is_same(original.checkpoints.folder, run.checkpoints.folder):
            raise UserError(
                f"{run.root} is a copy of {original.root}, and a link gives both the same "
                "checkpoints. Copy the files too, as `cp -aL` does, or use `outlast fork`."
            )


def _original_of(run: RunDirectory, started: ev.Started | None) -> RunDirectory | None:
    """Gives the folder that the run was in at that start, if that still holds another run."""
    if started is None or not (before := started.settings.get("run", {}).get("dir")):
        return None
    original = RunDirectory(Path(before))
    return original if is_another(original.journal, run.journal) else None


def is_finished(past: RunState, settings: Settings, script: Sequence[str]) -> bool:
    """Whether the run has made its last step, with no change or rewind waiting to extend it."""
    if not Workload.of(script).uses_recipe or past.state != "finished":
        return False
    if past.step != TrainingSchedule.of(settings, past).last_step:
        return False
    return not any(asked.is_edit for asked in requests.waiting(RunDirectory.of(settings)))


def stop_waiting(run: RunDirectory, settings: Settings) -> None:
    """Journals the stop of a queued run, which has no supervisor to do so."""
    journal, _ = open_offline(run, settings, trains=True)
    journal.write(ev.Ended.as_asked(", while it was queued"))
    journal.close()


def open_offline(
    run: RunDirectory, settings: Settings, *, trains: bool, job: ScheduledJob | None = None
) -> tuple[Journal, RunState]:
    """Claims the next epoch for a command or a failed job. It checks and prepares nothing."""
    newest, cuts = _refuse_rival(run, job), segment_sizes(run.journal)
    past = read_state(run.journal)
    dumped = settings.model_dump(mode="json")
    last = past.started or ev.Started(ev.VERSION, {}, ProcessId.current(), dumped, "", [])
    journal = Journal(run.journal, newest + 1, past.copy(), lambda event: None)
    moved = relocated(last.settings, run.root)
    started = _first_event(run, past, cuts, job, moved, last.data, last.script)
    started.trains = trains
    journal.write(started)
    hide_stored_commands(run, newest)
    return journal, past


def _refuse_rival(run: RunDirectory, job: ScheduledJob | None) -> int:
    """Raises UserError if the run has a live supervisor, and else gives the newest epoch.

    A pulse seems live for a while after its host has died, so the scheduler's word overrides it.
    """
    try:
        return refuse_if_live(run.journal)
    except CannotList:
        raise
    except UserError:
        newest = max(epochs(run.journal))
        last, pulse = read_state(run.journal).started, read_pulse(run.journal, newest)
        is_last_ones_pulse = last and pulse and last.supervisor == pulse.supervisor
        last_job = last.job if last and is_last_ones_pulse else None
        if job and last_job and job.outlives(last_job):
            return newest
        raise
