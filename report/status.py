"""Where a run stands now: what `outlast status` prints, and what `outlast watch` decides by."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import msgspec

from ..run import requests
from ..run.directory import RunDirectory
from ..run.errors import UserError
from ..run.journal.events import Ending
from ..run.journal.pulse import Pulse, live_owner, read_pulse
from ..run.journal.reading import epoch_folder, epochs, read_state
from ..run.journal.state import RunState
from ..run.system.files import is_another
from ..run.text import at_step, plural, printable
from .ledger.interventions import describe_values
from .ledger.nodes import Role, present_roles

State = Literal["starting", "training", "recovering", "lost", Ending]
"""A run is lost if its supervisor died without recording an end."""
RUNNING: tuple[State, ...] = ("starting", "training", "recovering")

HasJob = Callable[[RunDirectory, str | None], bool | None]
"""Tells whether the scheduler has a job of this run, given the newest id. None if it won't say."""

_SHOWN_NODES = 16
_SHOWN_REQUESTS = 10
_SHOWN_CHARACTERS = 200


@dataclass(frozen=True)
class NodeRow:
    """One node of the run's last job."""

    name: str
    role: Role
    agent_pid: int | None


@dataclass(frozen=True)
class RankRow:
    """One running rank, and how far it has got."""

    rank: int
    node: str
    pid: int
    step: int | None
    phase: str


@dataclass
class RunStatus:
    """A run at one moment. docs/metrics.md describes the fields."""

    state: State
    reason: str
    since: float
    job: str | None
    in_queue: bool | None
    pending_reason: str | None
    step: int | None
    attempt: int
    supervisor_pid: int | None
    nodes: list[NodeRow]
    ranks: list[RankRow]
    requests: list[requests.PendingRequest] | None
    """Those that have no answer yet. None if the reader may not open their folder."""
    stopped_as_asked: bool

    def as_json(self) -> dict[str, Any]:
        """Gives what `outlast status --json` prints."""
        fields = asdict(replace(self, requests=None))
        del fields["stopped_as_asked"]
        if self.requests is not None:
            fields["requests"] = [_request_fields(each) for each in self.requests]
        return fields


class _Submitted(msgspec.Struct):
    job: str
    time: float
    run: str | None = None
    """The folder that the job trains in. A copy of that folder has no job."""


def read_status(
    run: RunDirectory,
    has_job: HasJob | None = None,
    why_pending: Callable[[str], str | None] | None = None,
) -> RunStatus:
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
    elif status.state == "queued" and in_queue and why_pending and status.job:
        status.pending_reason = why_pending(status.job)
    return status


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
    known_step = state.known_step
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
            NodeRow(node, role, state.agents[node].pid if node in state.agents else None)
            for node, role in present_roles(state).items()
        ],
        ranks=_ranks(state, pulse, known_step) if running else [],
        requests=_waiting_requests(run, state, running),
        stopped_as_asked=False,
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


def _request_fields(pending: requests.PendingRequest) -> dict[str, Any]:
    if isinstance(pending.request, str):
        details = {"kind": "invalid", "problem": pending.request}
    else:
        details = msgspec.to_builtins(pending.request)
        del details["version"]
    return {"name": pending.name, "by": pending.by, **details}


def status_text(status: RunStatus) -> str:
    """Gives a headline, then the nodes with their ranks, then the requests that wait."""
    lines = [_headline(status)]
    if status.pending_reason:
        lines.append(f"  the job waits: {status.pending_reason}")
    return "\n".join(lines + _node_lines(status) + _request_lines(status.requests))


def _headline(status: RunStatus) -> str:
    line = f"{status.state} {at_step(status.step)}, attempt {status.attempt}"
    if status.reason and not status.stopped_as_asked:
        line += f": {status.reason}"
    elif status.job:
        line += f" (job {status.job})"
    if status.state == "lost" and status.in_queue:
        line += ", and Slurm still has a job of this run"
    elif status.state == "lost":
        line += ". The command that started it resumes it"
    return line


def _node_lines(status: RunStatus) -> list[str]:
    ranks_on: dict[str, list[str]] = {}
    for rank in status.ranks:
        ranks_on.setdefault(rank.node, []).append(f"rank {rank.rank} {rank.phase}")
    lines = []
    nodes = status.nodes
    if status.state not in RUNNING:  # it holds no nodes now
        nodes = [node for node in nodes if node.role == "excluded"]
    elif len(nodes) > _SHOWN_NODES:
        nodes = [node for node in nodes if node.role != "active"]
        lines.append(f"  {plural(len(status.nodes) - len(nodes), 'active node')}")
    width = max((len(node.name) for node in nodes), default=0)
    for node in nodes:
        ranks = ", ".join(ranks_on.get(node.name, []))
        lines.append(f"  {node.name:<{width}}  {node.role:<8}  {ranks}".rstrip())
    return lines


def _request_lines(waiting: list[requests.PendingRequest] | None) -> list[str]:
    if waiting is None:
        return ["you may not read its requests folder"]
    if not waiting:
        return []
    lines = [f"{plural(len(waiting), 'request')} waiting"]
    for pending in waiting[:_SHOWN_REQUESTS]:
        text = printable(_describe_request(pending)[:_SHOWN_CHARACTERS])
        lines.append(f"  {text} ({pending.by}, requests/{pending.name})")
    if len(waiting) > _SHOWN_REQUESTS:
        lines.append(f"  … {len(waiting) - _SHOWN_REQUESTS:,} more, which --json lists")
    return lines


def _describe_request(pending: requests.PendingRequest) -> str:
    match pending.request:
        case str(problem):
            return f"no request: {problem}"
        case requests.Swap(node=node):
            return f"swap {node}"
        case requests.Rewind(step=step, skip=skip):
            skipping = f", skipping the batches of {skip[0]:,} to {skip[1]:,}" if skip else ""
            return f"rewind to step {step:,}{skipping}"
        case requests.Change(step=step, values=values, cool_down=cool_down):
            parts = [describe_values(values)] if values else []
            if cool_down:
                parts.append(f"cool down over {plural(cool_down, 'step')}")
            start = "the next step" if step is None else f"step {step:,}"
            return f"change from {start}: {', '.join(parts)}"
    return str(_request_fields(pending)["kind"])
