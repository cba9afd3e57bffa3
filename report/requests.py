"""What people have asked of a run and it has yet to do, as `status` shows it."""

from typing import Any

import msgspec

from ..run import requests
from ..run.directory import RunDirectory
from ..run.journal.state import RunState
from ..run.text import plural, printable
from .steering import describe_values

_SHOWN_REQUESTS = 10
_SHOWN_CHARACTERS = 200


def waiting_requests(
    run: RunDirectory, state: RunState, running: bool
) -> list[dict[str, Any]] | None:
    """Oldest first, and a stop last. None if the folder is closed to whoever looks."""
    try:
        stopper = requests.who_asked_to_stop(run)
        waiting = requests.waiting(run)
    except PermissionError:
        return None
    found = [_fields(asked) for asked in waiting if asked.name not in state.answers]
    if stopper and running:  # its file stays after the stop, until the next start removes it
        found.append(
            _fields(requests.PendingRequest(run.stop_request.name, stopper, requests.StopJob(None)))
        )
    return found


def _fields(asked: requests.PendingRequest) -> dict[str, Any]:
    if isinstance(asked.request, str):
        details = {"kind": "invalid", "problem": asked.request}
    else:
        details = msgspec.to_builtins(asked.request)
        del details["version"]
    return {"name": asked.name, "by": asked.by, **details}


def request_lines(waiting: list[dict[str, Any]] | None) -> list[str]:
    if waiting is None:
        return ["you may not read its requests folder"]
    if not waiting:
        return []
    lines = [f"  {_describe(request)}" for request in waiting[:_SHOWN_REQUESTS]]
    if len(waiting) > _SHOWN_REQUESTS:
        lines.append(f"  … {len(waiting) - _SHOWN_REQUESTS:,} more, which --json lists")
    return [f"{plural(len(waiting), 'request')} waiting", *lines]


def _describe(request: dict[str, Any]) -> str:
    text = printable(_wish(request)[:_SHOWN_CHARACTERS])
    return f"{text} ({request['by']}, requests/{request['name']})"


def _wish(request: dict[str, Any]) -> str:
    match request:
        case {"kind": "swap", "node": node}:
            return f"swap {node}"
        case {"kind": "rewind", "step": step, "skip": skip}:
            skipping = f", skipping the batches of {skip[0]:,} to {skip[1]:,}" if skip else ""
            return f"rewind to step {step:,}{skipping}"
        case {"kind": "change", "step": step, "values": values, "cool_down": cool_down}:
            parts = [describe_values(values)] if values else []
            parts += [f"cool down over {plural(cool_down, 'step')}"] if cool_down else []
            start = "the next step" if step is None else f"step {step:,}"
            return f"change from {start}: {', '.join(parts)}"
        case {"kind": "invalid", "problem": problem}:
            return f"no request: {problem}"
    return str(request["kind"])
