"""Reads where a run stands from its folder, and from what the scheduler says of its jobs."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path

import msgspec

from ...run import requests
from ...run.directory import RunDirectory
from ...run.errors import UserError
from ...run.journal.pulse import Pulse, live_owner, read_pulse
from ...run.journal.reading import epoch_folder, epochs, read_state
from ...run.journal.state import RunState
from ...run.system.files import is_another
from ..ledger.nodes import present_roles
from .figures import incident_row, training_figures
from .schema import NodeRow, PendingJob, RankRow, RunStatus

HasJob = Callable[[RunDirectory, str | None], bool | None]
"""Tells whether the scheduler has a job of this run, given the newest id. None if it won't say."""
WaitingJobs = Callable[[RunDirectory, Collection[str]], Mapping[str, str | None] | None]
"""Gives why each of the run's waiting jobs waits, given the ids known. None if it won't say."""


class _Submitted(msgspec.Struct):
    job: str
    time: float
    run: str | None = None
    """The folder that the job trains in. A copy of that folder has no job."""


def read_status(run: RunDirectory, has_job: HasJob | None = None) -> RunStatus:
    """Reads the run's status from its folder, in a time that does not grow with the run.

    Files cannot show that a job has left the queue. Given `has_job`, this asks the scheduler about
    a run that seems queued or lost.
    """
    status = _from_files(run)
    if has_job is None or status.state not in ("queued", "lost"):
        return status
    in_queue = has_job(run, status.job)
    if in_queue is False:
        again = _from_files(run)
        if replace(again, requests=status.requests) != status:  # its job ran in the meantime
            return again
    status.in_queue = in_queue
    if status.state == "queued" and in_queue is False:
        status.state = "stopped"
        status.reason = _why_it_left(run, status.job)
    return status


def ask_why_jobs_wait(
    run: RunDirectory, status: RunStatus, waiting_jobs: WaitingJobs
) -> Mapping[str, str | None] | None:
    """Asks the scheduler for the run's waiting jobs, unless it can have none."""
    if status.job is None or not status.may_go_on:
        return {}
    return waiting_jobs(run, [status.job, *(each.job for each in status.pending_jobs)])


def with_waiting_jobs(status: RunStatus, reasons: Mapping[str, str | None] | None) -> RunStatus:
    """Adds the scheduler's answer: its reasons, and the successor, which no event names."""
    if reasons is None:
        return replace(status, slurm_is_silent=True)
    jobs = [
        replace(each, reason=reasons.get(each.job, each.reason)) for each in status.pending_jobs
    ]
    known = {status.job, *(each.job for each in jobs)}
    jobs += [PendingJob(job, "successor", reasons[job]) for job in reasons if job not in known]
    own = reasons.get(status.job) if status.job and status.state == "queued" else None
    return replace(status, pending_jobs=jobs, pending_reason=own)


def _why_it_left(run: RunDirectory, job: str | None) -> str:
    """Explains a job that put nothing in the journal, as when its nodes have no Python or disk."""
    if (log := run.jobs / f"{job}.log").exists():
        return f"job {job} began, and ended before it could open the run. Its output is in {log}"
    return f"job {job} left the queue before it began"


def _from_files(run: RunDirectory) -> RunStatus:
    # The pulse is read first, so a supervisor that ends meanwhile has written its last event.
    epoch = max(epochs(run.journal), default=0)
    pulse = read_pulse(run.journal, epoch)
    live = bool(epoch and live_owner(run.journal, epoch))
    state = read_state(run.journal)
    known_step, figures = state.known_step, training_figures(state)
    last_incident = incident_row(run, state.last_incident)
    last_failure = incident_row(run, state.last_failure)
    superseded = pulse and state.started and pulse.supervisor != state.started.supervisor
    if live and superseded:  # the new supervisor's first event is on its way
        state = RunState(step=state.step, attempt=state.attempt)
    running = live and state.ended is None
    submitted = None if running else _waiting_job(run, state)
    last = state.ended or state.started
    status = RunStatus(
        state=state.state,
        reason="",
        since=last.t if last else 0.0,
        job=state.started.job if state.started else None,
        in_queue=None,
        pending_reason=None,
        step=known_step,
        attempt=state.attempt,
        supervisor_pid=pulse.supervisor.pid if pulse else None,
        nodes=[
            NodeRow(
                node,
                role,
                state.agents[node].pid if node in state.agents else None,
                released=node in state.released,
            )
            for node, role in present_roles(state).items()
        ],
        ranks=_ranks(state, pulse, known_step) if running else [],
        requests=_waiting_requests(run, state, running),
        stopped_as_asked=False,
        training=figures,
        wanted_nodes=_wanted_nodes(state),
        pending_jobs=_journalled_jobs(state) if running else [],
        spare_jobs_refused=state.spare_jobs_refused if running else None,
        last_incident=last_incident,
        last_failure=last_failure,
    )
    if submitted:
        return replace(status, state="queued", since=submitted.time, job=submitted.job)
    if state.ended:
        return replace(status, reason=state.ended.reason, stopped_as_asked=bool(state.ended.asked))
    if not running:
        return replace(status, state="lost", reason="its supervisor died")
    if state.started is None:
        return replace(status, since=epoch_folder(run.journal, epoch).stat().st_mtime)
    return status


def _wanted_nodes(state: RunState) -> int | None:
    nodes = state.started.settings.get("cluster", {}).get("nodes") if state.started else None
    return nodes if isinstance(nodes, int) else None


def _journalled_jobs(state: RunState) -> list[PendingJob]:
    """Lists the jobs that the supervisor has submitted, and whose nodes it does not have yet."""
    jobs = [PendingJob(state.move.job, "full_size", None)] if state.move else []
    return jobs + [
        PendingJob(job, "spare", node and f"it has started, and {node} is being checked")
        for job, node in state.spare_jobs.items()
        if node is None or node not in state.agents or node in state.released
    ]


def _ranks(state: RunState, pulse: Pulse | None, known_step: int | None) -> list[RankRow]:
    positions = pulse.ranks if pulse else {}
    placed = [(node, pid) for node, pids in state.pids.items() for pid in pids]
    ranks = []
    for rank, (node, pid) in enumerate(placed):
        step, phase = positions.get(rank, (None, "starting"))
        if known_step is None:
            step = None
        elif state.state == "training" and (step is None or step < known_step):
            step, phase = known_step, "training"  # the pulse is up to a second behind the journal
        elif step is None:
            step = known_step
        ranks.append(RankRow(rank, node, pid, step, phase))
    return ranks


def _waiting_job(run: RunDirectory, state: RunState) -> _Submitted | None:
    """Gives the job that was submitted, unless it or a later one has started."""
    path = run.submitted_job
    try:
        submitted = msgspec.json.decode(path.read_bytes(), type=_Submitted)
    except FileNotFoundError:
        return None
    except (OSError, msgspec.MsgspecError, ValueError) as error:
        raise UserError(f"cannot read {path}: {error}") from None
    if submitted.run and is_another(Path(submitted.run) / path.name, path):
        return None
    last = state.started
    # The login node's clock may be ahead of the job's, so a matching id settles it.
    begun = last is not None and (last.job == submitted.job or last.t >= submitted.time)
    return None if begun else submitted


def _waiting_requests(
    run: RunDirectory, state: RunState, running: bool
) -> list[requests.PendingRequest] | None:
    """Lists the unanswered requests, oldest first and a stop last."""
    try:
        stopper = requests.who_asked_to_stop(run)
        waiting = [each for each in requests.waiting(run) if each.name not in state.answers]
    except PermissionError:
        return None
    if stopper and running:  # its file stays after the stop, until the next start removes it
        waiting.append(
            requests.PendingRequest(run.stop_request.name, stopper, requests.StopJob(None))
        )
    return waiting
