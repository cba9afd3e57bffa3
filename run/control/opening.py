"""Taking charge of a run's directory, new or resumed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from .. import requests
from ..directory import RunDirectory
from ..errors import CannotList, UserError
from ..journal import events as ev
from ..journal.pulse import read_pulse
from ..journal.reading import epochs, read_starts, read_state, segment_sizes
from ..journal.state import RunState
from ..journal.writing import Journal, Observer, refuse_if_live, reserve_room
from ..pretrained.fetching import fetch_weights
from ..saving.missing import checkpoints_are_lost, explain_lost_checkpoints
from ..schedule import TrainingSchedule, check_schedule
from ..schedule.data import RunData, check_run_data
from ..settings import Settings, store_settings
from ..settings.stored import relocated
from ..system.files import is_another, is_same, is_there
from ..system.outages import await_room, once_storage_answers
from ..system.processes import ProcessId
from ..system.software import supervisor_software
from .migration import hide_stored_commands
from .rewinding import finish_rewind


class Allocation(Protocol):
    id: str
    eligible_at: float | None

    def outlives(self, job: str) -> bool:
        """Whether that job is over, or has handed its run on to this one."""


def open_run(
    settings: Settings,
    observer: Observer,
    script: Sequence[str] = (),
    job: Allocation | None = None,
) -> tuple[Journal, RunState] | None:
    """Checks, claims the next epoch and writes its first event. None if the run is finished.

    Also gives the state that the last supervisor left. A refusal changes nothing on disk.
    """
    run = RunDirectory.of(settings)

    def survey() -> tuple[RunData | None, int, dict[int, int], RunState, list[str]]:
        newest = _refuse_rival(run, job)
        refuse_if_foreign(run)
        cuts, past = segment_sizes(run.journal), read_state(run.journal)
        refuse_to_lose_work(run, past, settings, script)
        data = None if script else check_run_data(settings, past)
        changes = check_schedule(past, settings, data.fingerprint if data else "", script)
        return data, newest, cuts, past, changes

    try:
        # A job waits, since its exit would end the chain of jobs.
        patience = settings.watchdog.storage_seconds if job else 0
        data, newest, cuts, past, changes = once_storage_answers(survey, patience)
        hide_stored_commands(run, newest)
        if is_finished(past, settings, script):
            return None
        if not script:
            fetch_weights(settings)
        record = data and once_storage_answers(data.record.with_checksums, patience)
        if newest:  # an exit now would end the chain of jobs
            await_room(run.root, settings.watchdog.storage_seconds)
        journal = Journal(run.journal, newest + 1, past.copy(), observer)
        journal.closing_seconds = settings.watchdog.storage_seconds
        try:
            finish_rewind(run.checkpoints, past)
            requests.open_for_requests(run)
            run.stop_request.unlink(missing_ok=True)
            store_settings(run.root, settings)
            if record:
                record.with_checksums(settings).write(run)
            reserve_room(run.journal)
        except Exception:
            journal.close()  # or its pulse would pass for a live supervisor's
            raise
    except CannotList:
        raise
    except OSError as error:
        raise UserError(f"run.dir={run.root}: {error.strerror} ({error.filename})") from None
    # An earlier cut stands: what a superseded supervisor wrote beyond it stays void.
    cuts |= past.started.cuts if past.started else {}
    dumped = settings.model_dump(mode="json")
    fingerprint = data.fingerprint if data else ""
    started = ev.Started(ev.VERSION, cuts, ProcessId.current(), dumped, fingerprint, list(script))
    started.software = supervisor_software(script, in_image=bool(job and settings.slurm.image))
    started.copied = _original_of(run, past.started) is not None
    if job:
        started.job, started.queued_since = job.id, job.eligible_at
    journal.write(started, at=journal.process_began)
    for change in changes:
        journal.write(ev.Notice("info", change))
    for warning in data.warnings if data else ():
        journal.write(ev.Notice("warning", warning))
    if started.copied:  # no supervisor has died here, and the agents on record are the original's
        past.ended = past.ended or ev.Ended("stopped", "copied")
    return journal, past


def refuse_if_foreign(run: RunDirectory) -> None:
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
    """Looks at every start, since a job that is refused journals one in the copy's own name."""
    for started in read_starts(run.journal):
        original = _original_of(run, started)
        if original and is_same(original.checkpoints.folder, run.checkpoints.folder):
            raise UserError(
                f"{run.root} is a copy of {original.root}, and a link gives both the same "
                "checkpoints. Copy the files too, as `cp -aL` does, or use `outlast fork`."
            )


def _original_of(run: RunDirectory, started: ev.Started | None) -> RunDirectory | None:
    """The folder that the run was in at that start, if that is another and still holds a run."""
    if started is None or not (before := started.settings.get("run", {}).get("dir")):
        return None
    original = RunDirectory(Path(before))
    return original if is_another(original.journal, run.journal) else None


def is_finished(past: RunState, settings: Settings, script: Sequence[str]) -> bool:
    if (
        script
        or past.state != "finished"
        or past.step != TrainingSchedule.of(settings, past).last_step
    ):
        return False
    return not any(asked.is_edit for asked in requests.waiting(RunDirectory.of(settings)))


def stop_waiting(run: RunDirectory, settings: Settings) -> None:
    """Journals the stop of a queued run, which has no supervisor to do so."""
    journal, _ = open_offline(run, settings, trains=True)
    journal.write(ev.Ended.as_asked(", while it was queued"))
    journal.close()


def open_offline(
    run: RunDirectory, settings: Settings, *, trains: bool, job: Allocation | None = None
) -> tuple[Journal, RunState]:
    """Claims the next epoch for a command or a failed job, with all as it was left."""
    newest, cuts = _refuse_rival(run, job), segment_sizes(run.journal)
    past = read_state(run.journal)
    dumped = settings.model_dump(mode="json")
    last = past.started or ev.Started(ev.VERSION, {}, ProcessId.current(), dumped, "", [])
    journal = Journal(run.journal, newest + 1, past.copy(), lambda event: None)
    me, cuts = ProcessId.current(), cuts | last.cuts
    started = ev.Started(
        ev.VERSION, cuts, me, relocated(last.settings, run.root), last.data, last.script
    )
    started.trains, started.copied = trains, _original_of(run, past.started) is not None
    if job:
        started.job, started.queued_since = job.id, job.eligible_at
    journal.write(started)
    hide_stored_commands(run, newest)
    return journal, past


def _refuse_rival(run: RunDirectory, job: Allocation | None) -> int:
    """A supervisor's pulse seems live for a while after its host has died. Its job tells sooner."""
    try:
        return refuse_if_live(run.journal)
    except CannotList:
        raise
    except UserError:
        newest = max(epochs(run.journal))
        last, pulse = read_state(run.journal).started, read_pulse(run.journal, newest)
        known = last and pulse and last.supervisor == pulse.supervisor
        if known and job and last and last.job and job.outlives(last.job):
            return newest
        raise
