"""Puts the journal's events into words, for the terminal and for alerts and reports."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from .journal import events as ev
from .journal.recent import RecentSteps
from .journal.writing import guarded
from .system.logs import log
from .text import at_step, duration, percent, plural, si, size

_COLUMNS = {
    "step": 13,
    "loss": 8,
    "grad norm": 9,
    "tokens/s": 9,
    "MFU": 6,
    "ETTR": 6,
    "goodput": 7,
    "left": 9,
}
_LINE_SECONDS = 2.0
ACTIONS: dict[ev.Action, str] = {
    "restart": "restarting in place",
    "swap": "swapping in a spare",
    "shrink": "going on with fewer nodes",
    "grow": "going on with more nodes",
    "requeue": "going on in a new job",
    "replay": "replaying the step",
    "skip_batch": "skipping the batch",
    "stop": "stopping",
}


def describe_incident(incident: ev.Incident) -> str:
    """Says what happened, where and when, such as `hang of rank 3 on node1 at step 40`."""
    rank = "" if incident.rank is None else f" of rank {incident.rank}"
    node = f" on {incident.suspect}" if incident.suspect else ""
    if incident.action == "grow":
        return f"a node is back {at_step(incident.step)}"
    # The only other incident that has no cause is a swap that a person asked for.
    cause = "a request" if incident.cause == "none" else incident.cause
    killed = " (the script was killed while it saved)" if incident.killed_saving else ""
    return f"{cause}{rank}{node} {at_step(incident.step)}{killed}"


def incident_and_action(incident: ev.Incident) -> str:
    return f"{describe_incident(incident)}: {ACTIONS[incident.action]}"


def describe_slowdown(slowdown: ev.Slowdown) -> str:
    """Says how slow the steps are, and what is known of why."""
    what = "the slowdown is over" if slowdown.cause == "over" else "slowdown"
    speed = f"steps take {slowdown.seconds:.3g} s, against {slowdown.best_seconds:.3g} s at best"
    return "; ".join([f"{what} {at_step(slowdown.step)}: {speed}", *slowdown.evidence])


def _row(cells: list[str]) -> str:
    return " ".join(cell.rjust(width) for cell, width in zip(cells, _COLUMNS.values(), strict=True))


def _cell(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


class Shares(NamedTuple):
    """The run's ETTR and goodput so far, where a ledger is kept."""

    ettr: float | None = None
    goodput: float | None = None


class ProgressPrinter:
    """Prints a run's events as they happen, with the steps as rows of a table.

    It shows a step every two seconds at most, and repeats the heading after an incident.
    """

    def __init__(self, shares: Callable[[], Shares] = Shares) -> None:
        self._shares = shares
        self._recent = RecentSteps()
        self._shown_at = -math.inf
        self._heading_due = True
        # Output can block, after Ctrl-S or on stalled storage, and whoever reports must not.
        self._terminal = ThreadPoolExecutor(1, "progress")
        self.show = guarded(self._show)
        """Prints what there is to say of an event, and never raises."""

    def _show(self, event: ev.AnyEvent) -> None:
        for line in self._lines(event):
            self._terminal.submit(log.info, line)

    def close(self) -> None:
        """Waits until all that was shown has been printed."""
        self._terminal.shutdown()

    def _lines(self, event: ev.AnyEvent) -> list[str]:
        match event:
            case ev.Step():
                return self._step(event)
            case ev.Launched():
                self._recent.launch(event)
                nodes = (
                    ", ".join(event.pids) if len(event.pids) <= 8 else f"{len(event.pids)} nodes"
                )
                ranks = plural(event.ranks, "rank")
                return [f"attempt {event.attempt}: {ranks} ({event.layout}) on {nodes}"]
            case ev.Starting() if "restoring" in event.seconds:
                phases = (f"{name} {seconds:.1f}" for name, seconds in event.seconds.items())
                return [f"set up in {duration(sum(event.seconds.values()))}: {', '.join(phases)}"]
            case ev.Restored():
                return self._restored(event)
            case ev.Suspended():
                return [f"resumed after {duration(event.seconds)} of suspension"]
            case ev.Saved():
                return [f"saved step {event.step} ({size(event.bytes)})"]
            case ev.Evaluated():
                losses = ", ".join(f"{name} {loss:.4f}" for name, loss in event.losses.items())
                return [f"validation loss at step {event.step}: {losses}"]
            case ev.Traced() if event.error:
                return [f"warning: rank {event.rank} could not write its trace: {event.error}"]
            case ev.Incident():
                self._heading_due = True
                evidence = [f"    {line}" for line in event.evidence]
                return [incident_and_action(event), *evidence]
            case ev.Slowdown():
                return [describe_slowdown(event)]
            case ev.NodeExcluded():
                return [f"excluded {event.node}: {event.reason}"]
            case ev.NodeReadmitted():
                return [f"readmitted {event.node}: {event.reason}"]
            case ev.Answered():
                return [f"{'for' if event.granted else 'refused'} {event.by}: {event.text}"]
            case ev.FaultFired():
                return [f"rehearsing a fault: {event.fault['kind']}"]
            case ev.Notice():
                warning = "warning: " if event.level == "warning" else ""
                node = f"{event.node}: " if event.node else ""
                return [f"{warning}{node}{event.text}"]
        return []

    def _restored(self, setup: ev.Restored) -> list[str]:
        lines = []
        if self._recent.setup is None:
            lines = [
                f"{setup.device}, with {setup.kernels}",
                f"MFU is against {si(setup.peak_flops, ' ')}FLOP/s per rank: {setup.peak_source}",
            ]
        self._recent.restore(setup)
        if setup.step:
            lines.append(f"resumed after step {setup.step}, from {setup.source}")
        return lines

    def _step(self, step: ev.Step) -> list[str]:
        self._recent.add([step])
        last = self._recent.last_step
        recently_shown = step.t - self._shown_at < _LINE_SECONDS and not self._heading_due
        if (recently_shown and step.step != last) or not (latest := self._recent.latest()):
            return []
        heading = [_row(list(_COLUMNS))] if self._heading_due else []
        self._shown_at = step.t
        self._heading_due = False
        rate, left = latest.speed.tokens_per_second, self._recent.seconds_left(step.step)
        cells = [
            f"{step.step}/{last}" if last else str(step.step),
            _cell(step.loss, ".4f"),
            _cell(step.grad_norm, ".3f"),
            si(rate) if rate else "-",
            percent(latest.speed.mfu),
            *map(percent, self._shares()),
            "-" if left is None else duration(left),
        ]
        return [*heading, _row(cells)]
