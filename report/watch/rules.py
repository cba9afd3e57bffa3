"""Which alerts are due: a pure function of what is seen now and what was said before."""

from dataclasses import dataclass, replace
from typing import Literal

from ...run.text import duration
from ..status import RUNNING
from .pace import Pace

Trouble = Literal["stalled", "slow", "failed", "gone", "unreadable"]
Kind = Trouble | Literal["recovered", "stopped", "finished", "test"]


@dataclass(frozen=True)
class AlertLimits:
    stalled_seconds: float
    queued_seconds: float
    slow_ratio: float
    slow_seconds: float


@dataclass(frozen=True)
class Observation:
    now: float
    state: str
    """As `outlast status` has it, or `unreadable`."""
    step: int | None = None
    reason: str = ""
    job: str | None = None
    since: float = 0.0
    """When the supervisor started or ended, or the job was submitted. It names an ending."""
    last_step_at: float = 0.0
    reports_steps: bool = True
    ending_repeated: bool = False
    """Its ending was last written by a command on the run at rest, and so is no new event."""
    may_have_job: bool = False
    """Its supervisor is gone, but the scheduler has its job still, or cannot be asked."""
    pace: Pace | None = None


@dataclass(frozen=True)
class Alert:
    kind: Kind
    text: str
    step: int | None
    time: float


@dataclass(frozen=True)
class Alarm:
    trouble: Trouble
    event: float
    """Tells one failure or stall from the next."""
    last_step_at: float


@dataclass(frozen=True)
class WatchState:
    """What a watcher carries from one look to the next."""

    alarm: Alarm | None = None
    slow: bool = False
    """It outlasts other alarms, so that a restart does not make an old slowness news."""
    best: Pace | None = None
    finished_at: float | None = None


def next_alert(
    known: WatchState, seen: Observation, limits: AlertLimits
) -> tuple[WatchState, Alert | None]:
    at = _at(seen)

    def alert(kind: Kind, text: str) -> Alert:
        return Alert(kind, text, seen.step, seen.now)

    if seen.state == "finished":
        told = known.finished_at == seen.since or (
            seen.ending_repeated and known.finished_at is not None
        )
        news = known.alarm is not None or not told
        finished = alert("finished", f"finished {at}") if news else None
        return WatchState(finished_at=seen.since), finished
    if trouble := _trouble(seen, limits):
        kind, event, text = trouble
        old = known.alarm
        if (
            old
            and old.trouble == kind
            and (old.event == event or (seen.ending_repeated and kind == "failed"))
        ):
            return known, None
        return replace(known, alarm=Alarm(kind, event, seen.last_step_at)), alert(kind, text)
    if seen.state == "stopped":
        stopped = alert("stopped", f"stopped as asked {at}")
        return replace(
            known, alarm=None, slow=False
        ), stopped if known.alarm or known.slow else None
    if known.alarm:
        if not (relief := _relief(known.alarm, seen)):
            return known, None
        return replace(known, alarm=None), alert("recovered", f"recovered: {relief}")
    if seen.state != "training" or (pace := seen.pace) is None:
        return known, None
    best = pace.or_better(known.best)
    ratio, known = pace.seconds / best.best_seconds, replace(known, best=best)
    speed = f"steps take {pace.seconds:.3g} s, against {best.best_seconds:.3g} s at best"
    if not known.slow and ratio >= limits.slow_ratio:
        return replace(known, slow=True), alert("slow", f"slow {at}: {speed}")
    # Only halfway back, so that a run near the limit does not cross it at every look.
    if known.slow and ratio < (1 + limits.slow_ratio) / 2:
        return replace(known, slow=False), alert("recovered", f"recovered its speed: {speed}")
    return known, None


def _at(seen: Observation) -> str:
    return "at an unknown step" if seen.step is None else f"at step {seen.step:,}"


def _trouble(seen: Observation, limits: AlertLimits) -> tuple[Trouble, float, str] | None:
    at = _at(seen)
    if seen.state == "unreadable":
        return "unreadable", 0.0, f"cannot be read: {seen.reason}"
    if seen.state == "failed":
        return "failed", seen.since, f"failed {at}: {seen.reason}"
    unasked = seen.state == "stopped" and not seen.reason.startswith("as asked")
    if unasked or (seen.state == "lost" and not seen.may_have_job):
        return "gone", seen.since, f"neither running nor queued, {at}: {seen.reason}"
    if seen.state == "queued" and seen.now - seen.since >= limits.queued_seconds:
        waited = f"queued for {duration(seen.now - seen.since)}"
        return (
            "stalled",
            seen.since,
            f"stalled {at}: {waited}" + f" ({seen.reason})" * bool(seen.reason),
        )
    idle = seen.now - (idle_since := max(seen.last_step_at, seen.since))
    should_step = seen.state == "lost" or (seen.state in RUNNING and seen.reports_steps)
    if should_step and idle >= limits.stalled_seconds:
        job = f" in job {seen.job}" if seen.job else ""
        text = f"stalled {at}: no step for {duration(idle)}; it is {seen.state}{job}"
        return "stalled", idle_since, text
    return None


def _relief(alarm: Alarm, seen: Observation) -> str | None:
    """A new job or attempt proves nothing until it has made a step."""
    if alarm.trouble == "unreadable":
        return f"it can be read again, and is {seen.state} {_at(seen)}"
    stepped = seen.last_step_at > alarm.last_step_at
    if seen.state in RUNNING and (stepped or not seen.reports_steps):
        return f"it is {seen.state} {_at(seen)}"
    return None
