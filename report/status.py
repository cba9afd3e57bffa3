"""Where a run stands now."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from ..run.directory import RunDirectory
from ..run.errors import UserError
from ..run.journal.pulse import live_owner, read_pulse
from ..run.journal.reading import epoch_folder, epochs, read_state
from ..run.journal.state import RunState
from ..run.system.files import is_another
from ..run.text import at_step, plural
from .holdings import present_roles
from .requests import request_lines, waiting_requests

RUNNING = ("starting", "training", "recovering")

HasJob = Callable[[RunDirectory, str | None], bool | None]
"""Whether the scheduler has a job of this run, given the newest id. None if it does not say."""

_SHOWN_NODES = 16


class _Submitted(msgspec.Struct):
    job: str
    time: float
    run: str | None = None
    """The folder that the job trains in. A copy of that folder has no job."""


def read_status(
    run: RunDirectory,
    has_job: HasJob | None = None,
    why_pending: Callable[[str], str | None] | None = None,
) -> dict[str, Any]:
    status = _from_files(run)
    if has_job is None or status["state"] not in ("queued", "lost"):
        return status
    in_queue = has_job(run, status["job"])
    if in_queue is False:
        again = _from_files(run)
        if again | {"requests": status["requests"]} != status:  # its job has just run
            return again
    status["in_queue"] = in_queue
    if status["state"] == "queued" and in_queue is False:
        status["state"] = "stopped"
        status["reason"] = _why_it_left(run, status["job"])
    elif status["state"] == "queued" and in_queue and why_pending and status["job"]:
        status["pending_reason"] = why_pending(status["job"])
    return status


def _why_it_left(run: RunDirectory, job: str) -> str:
    """For a job that has put nothing in the journal, as when its nodes have no Python or disk."""
    if (log := run.jobs / f"{job}.log").exists():
        return f"job {job} began, and ended before it could open the run. Its output is in {log}"
    return f"job {job} left the queue before it began"


def _from_files(run: RunDirectory) -> dict[str, Any]:
    # The pulse first: a supervisor that ends meanwhile has then written its last event.
    epoch = max(epochs(run.journal), default=0)
    pulse = read_pulse(run.journal, epoch)
    live = bool(epoch and live_owner(run.journal, epoch))
    state = read_state(run.journal)
    known_step = state.known_step
    superseded = pulse and state.started and pulse.supervisor != state.started.supervisor
    if live and superseded:  # the new supervisor's first event is on its way
        state = RunState(step=state.step, attempt=state.attempt)
    running = live and state.ended is None
    positions = pulse.ranks if pulse else {}
    placed = [(node, pid) for node, pids in state.pids.items() for pid in pids] if running else []
    ranks = []
    for rank, (node, pid) in enumerate(placed):
        step, phase = positions.get(rank, (None, "starting"))
        if known_step is None:
            step = None
        elif state.state == "training" and (step is None or step < known_step):
            step, phase = known_step, "training"  # the pulse is up to a second behind the journal
        elif step is None:
            step = known_step
        ranks.append({"rank": rank, "node": node, "pid": pid, "step": step, "phase": phase})
    waiting = None if running else _waiting_job(run, state)
    last = state.ended or state.started
    name, since, job = state.state, last.t if last else 0.0, state.started and state.started.job
    reason = state.ended.reason if state.ended else ""
    if waiting:
        name, since, job, reason = "queued", waiting.time, waiting.job, ""
    lost = not (running or waiting or state.ended)
    if running and last is None:
        since = epoch_folder(run.journal, epoch).stat().st_mtime
    return {
        "state": "lost" if lost else name,
        "reason": "its supervisor died" if lost else reason,
        "since": since,
        "job": job,
        "in_queue": None,
        "pending_reason": None,
        "step": known_step,
        "attempt": state.attempt,
        "supervisor_pid": pulse.supervisor.pid if pulse else None,
        "nodes": [
            {"name": node, "role": role, "agent_pid": _agent_pid(node, state)}
            for node, role in present_roles(state).items()
        ],
        "ranks": ranks,
        "requests": waiting_requests(run, state, running),
    }


def _waiting_job(run: RunDirectory, state: RunState) -> _Submitted | None:
    """The job that was submitted, unless it or a later one has started."""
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
    # The login node's clock may be ahead of the job's, so the id has the last word.
    begun = last is not None and (last.job == submitted.job or last.t >= submitted.time)
    return None if begun else submitted


def _agent_pid(node: str, state: RunState) -> int | None:
    return state.agents[node].pid if node in state.agents else None


def status_text(status: dict[str, Any]) -> str:
    explained = status["reason"] and not status["reason"].startswith("as asked")
    reason = f": {status['reason']}" if explained else ""
    if status["state"] == "lost" and status["in_queue"]:
        reason += ", and Slurm still has a job of this run"
    elif status["state"] == "lost":
        reason += ". The command that started it resumes it"
    lines = [f"{status['state']} {at_step(status['step'])}, attempt {status['attempt']}{reason}"]
    if status["job"] and not explained:
        lines[0] += f" (job {status['job']})"
    if status["pending_reason"]:
        lines.append(f"  the job waits: {status['pending_reason']}")
    places: dict[str, list[str]] = {}
    for rank in status["ranks"]:
        places.setdefault(rank["node"], []).append(f"rank {rank['rank']} {rank['phase']}")
    nodes = status["nodes"]
    if status["state"] not in RUNNING:  # it holds no nodes now
        nodes = [node for node in nodes if node["role"] == "excluded"]
    elif len(nodes) > _SHOWN_NODES:
        nodes = [node for node in nodes if node["role"] != "active"]
        lines.append(f"  {plural(len(status['nodes']) - len(nodes), 'active node')}")
    width = max((len(node["name"]) for node in nodes), default=0)
    for node in nodes:
        ranks = ", ".join(places.get(node["name"], []))
        lines.append(f"  {node['name']:<{width}}  {node['role']:<8}  {ranks}".rstrip())
    return "\n".join(lines + request_lines(status["requests"]))
