"""Lays out a run's status as one screen of text."""

import time

from ...run import requests
from ...run.progress import incident_and_action
from ...run.text import at_step, duration, percent, plural, printable, si
from ..ledger.interventions import describe_values
from .schema import RUNNING, RunStatus, TrainingFigures, age, request_fields

_SHOWN_NODES = 16
_SHOWN_IDLE_NODES = 8
_SHOWN_JOBS = 5
_SHOWN_REQUESTS = 10
_SHOWN_CHARACTERS = 200
_INDENT = 12
_PURPOSES = {"successor": "successor", "spare": "spare job", "full_size": "full-size job"}


def status_text(status: RunStatus) -> str:
    """Gives a headline, the figures that are known, the nodes, and the requests that wait."""
    now = time.time()
    lines = [headline(status)]
    if status.pending_reason:
        lines.append(f"  the job waits: {status.pending_reason}")
    rows = {
        "last step": _last_step(status.training, now),
        "left": _time_left(status),
        "checkpoint": _checkpoint(status.training, now),
        "incident": _incidents(status, now),
        "pending": _pending_jobs(status),
        "nodes": _node_counts(status),
    }
    for name, texts in rows.items():
        lines += [f"{'' if n else name:<{_INDENT}}{text}" for n, text in enumerate(texts)]
    return "\n".join(lines + _node_lines(status) + _request_lines(status.requests))


def headline(status: RunStatus) -> str:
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


def _ago(moment: float | None, now: float) -> str:
    seconds = age(moment, now)
    return "" if seconds is None else f"{duration(seconds)} ago"


def _last_step(figures: TrainingFigures, now: float) -> list[str]:
    if figures.stepped_at is None:
        return []
    parts = [_ago(figures.stepped_at, now)]
    if figures.loss is not None:
        parts.append(f"loss {figures.loss:.4f}")
    if figures.tokens_per_second:
        parts.append(f"{si(figures.tokens_per_second)} tokens/s")
    if figures.mfu:
        parts.append(f"MFU {percent(figures.mfu)}")
    return [", ".join(parts)]


def _time_left(status: RunStatus) -> list[str]:
    seconds, last_step = status.training.seconds_left, status.training.last_step
    return [f"{duration(seconds)} of training, to step {last_step}"] if seconds else []


def _checkpoint(figures: TrainingFigures, now: float) -> list[str]:
    if figures.checkpoint_step is None:
        return []
    written = _ago(figures.checkpoint_at, now)
    return [f"step {figures.checkpoint_step}, {written}".removesuffix(", ")]


def _incidents(status: RunStatus, now: float) -> list[str]:
    """Gives the last incident, and before it the last failure, which a planned one would hide."""
    rows = [status.last_failure] if status.last_failure != status.last_incident else []
    lines = []
    for row in filter(None, [*rows, status.last_incident]):
        lines.append(f"{_ago(row.incident.noticed, now)}, {incident_and_action(row.incident)}")
        if row.log and not row.incident.planned:
            lines.append(f"  {row.log}")
    return lines


def _pending_jobs(status: RunStatus) -> list[str]:
    # Spare jobs come last, since there may be too many to show.
    jobs = sorted(status.pending_jobs, key=lambda each: each.purpose == "spare")
    lines = [
        f"{_PURPOSES[each.purpose]} {each.job}" + (f": {each.reason}" if each.reason else "")
        for each in jobs[:_SHOWN_JOBS]
    ]
    if len(jobs) > _SHOWN_JOBS:
        lines.append(f"… {len(jobs) - _SHOWN_JOBS:,} more, which --json lists")
    if status.spare_jobs_refused:
        why = printable(status.spare_jobs_refused[:_SHOWN_CHARACTERS])
        lines.append(f"no spare job can be had: {why}")
    if status.slurm_is_silent:
        lines.append("Slurm did not say which jobs wait, or why")
    return lines


def _node_counts(status: RunStatus) -> list[str]:
    if not status.nodes or status.state not in RUNNING:
        return []
    roles = [node.role for node in status.nodes]
    wanted = f" of {status.wanted_nodes:,}" if status.wanted_nodes else ""
    line = f"{roles.count('active'):,}{wanted} active, {plural(status.spares, 'spare')}"
    return [f"{line}, {roles.count('excluded'):,} excluded" if "excluded" in roles else line]


def _node_lines(status: RunStatus) -> list[str]:
    ranks_on: dict[str, list[str]] = {}
    for rank in status.ranks:
        ranks_on.setdefault(rank.node, []).append(f"rank {rank.rank} {rank.phase}")
    nodes = status.nodes
    if status.state not in RUNNING:  # it holds no nodes now
        nodes = [node for node in nodes if node.role == "excluded"]
    hidden = 0
    if len(nodes) > _SHOWN_NODES:
        idle = [node for node in nodes if node.role != "active"]
        nodes, hidden = idle[:_SHOWN_IDLE_NODES], len(idle) - _SHOWN_IDLE_NODES
    lines = []
    width = max((len(node.name) for node in nodes), default=0)
    for node in nodes:
        detail = "given back" if node.released else ", ".join(ranks_on.get(node.name, []))
        lines.append(f"  {node.name:<{width}}  {node.role:<8}  {detail}".rstrip())
    if hidden > 0:
        lines.append(f"  … {hidden:,} more that are not active, which --json lists")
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
        case requests.Restart(submission=number):
            return f"restart with jobs/{number:04d}"
        case requests.Stage(submission=number):
            return f"stage jobs/{number:04d} for the next job"
        case requests.Rewind(step=step, skip=skip):
            skipping = f", skipping the batches of {skip[0]:,} to {skip[1]:,}" if skip else ""
            return f"rewind to step {step:,}{skipping}"
        case requests.Adjust(values=values):
            return f"change at once: {describe_values(values)}"
        case requests.Change(step=step, values=values, cool_down=cool_down):
            parts = [describe_values(values)] if values else []
            if cool_down:
                parts.append(f"cool down over {plural(cool_down, 'step')}")
            start = "the next step" if step is None else f"step {step:,}"
            return f"change from {start}: {', '.join(parts)}"
    return str(request_fields(pending)["kind"])
