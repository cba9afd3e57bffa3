"""Decides which alert is due, as a pure function of what is seen now and what was said before."""

from dataclasses import dataclass, replace
from typing import Literal

from ...run.text import duration
from ..alert import Alert, AlertKind, Trouble
from ..status import RUNNING, State
from .pace import Pace


@dataclass(frozen=True)
class AlertLimits:
    """How bad things must be for an alert."""

    stalled_seconds: float
    """How long a running job may go without a step."""
    queued_seconds: float
    slow_ratio: float
    """How many times its best step time the run may take."""
    slow_seconds: float
    """How long a stretch of steps that time is the mean of."""


@dataclass(frozen=True)
class RunObservation:
    """What one poll has found."""

    now: float
    state: State | Literal["unreadable"]
    step: int | None = None
    reason: str = ""
    job: str | None = None
    since: float = 0.0
    """When the supervisor started or ended, or the job was submitted. It identifies an ending."""
    last_step_at: float = 0.0
    reports_steps: bool = True
    stopped_as_asked: bool = False
    ending_repeated: bool = False
    """A command that edited the stopped run wrote its ending again, so that is not a new one."""
    may_have_job: bool = False
    """The scheduler still has a job of this run, or cannot be asked."""
    pace: Pace | None = None
    slowdown_evidence: tuple[str, ...] = ()
    """What the supervisor has found of why steps are slow."""

    def alert(self, kind: AlertKind, text: str) -> Alert:
        return Alert(kind, text, self.step, self.now)


@dataclass(frozen=True)
class Alarm:
    """A trouble that has been alerted, and is not over yet."""

    trouble: Trouble
    event: float
    """When the trouble began, which tells one failure or stall from the next."""
    last_step_at: float


@dataclass(frozen=True)
class WatchState:
    """What a watcher carries from one poll to the next. It is stored, with these fields' names."""

    alarm: Alarm | None = None
    slow: bool = False
    """It is apart from `alarm`, so that a run that was slow before a restart is not news after."""
    best: Pace | None = None
    finished_at: float | None = None


_Decision = tuple[WatchState, Alert | None]


def next_alert(state: WatchState, seen: RunObservation, limits: AlertLimits) -> _Decision:
    """Gives the next state, and the alert to send if there is news.

    Each trouble is alerted once when it begins, and once when it is over.
    """
    if seen.state == "finished":
        return _on_finished(state, seen)
    if trouble := _trouble(seen, limits):
        return _on_trouble(state, seen, *trouble)
    if seen.state == "stopped":
        was_alarmed = state.alarm or state.slow
        alert = seen.alert("stopped", f"stopped as asked {_at(seen)}") if was_alarmed else None
        return replace(state, alarm=None, slow=False), alert
    if state.alarm:
        if recovery := _recovery(state.alarm, seen):
            return replace(state, alarm=None), seen.alert("recovered", f"recovered: {recovery}")
        return state, None
    if seen.state == "training" and seen.pace:
        return _on_pace(state, seen, seen.pace, limits.slow_ratio)
    return state, None


def _on_finished(state: WatchState, seen: RunObservation) -> _Decision:
    is_repeat = seen.ending_repeated and state.finished_at is not None
    is_news = state.alarm is not None or not (state.finished_at == seen.since or is_repeat)
    alert = seen.alert("finished", f"finished {_at(seen)}") if is_news else None
    return WatchState(finished_at=seen.since), alert


def _on_trouble(
    state: WatchState, seen: RunObservation, trouble: Trouble, began: float, text: str
) -> _Decision:
    is_repeat = seen.ending_repeated and trouble == "failed"
    if state.alarm and state.alarm.trouble == trouble and (state.alarm.event == began or is_repeat):
        return state, None
    return replace(state, alarm=Alarm(trouble, began, seen.last_step_at)), seen.alert(trouble, text)


def _on_pace(state: WatchState, seen: RunObservation, pace: Pace, slow_ratio: float) -> _Decision:
    best = pace.or_better(state.best)
    state = replace(state, best=best)
    ratio = pace.seconds / best.best_seconds
    speed = f"steps take {pace.seconds:.3g} s, against {best.best_seconds:.3g} s at best"
    if not state.slow and ratio >= slow_ratio:
        text = "; ".join([f"slow {_at(seen)}: {speed}", *seen.slowdown_evidence])
        return replace(state, slow=True), seen.alert("slow", text)
    # It must come halfway back, so that a run near the limit does not cross it at every poll.
    if state.slow and ratio < (1 + slow_ratio) / 2:
        return replace(state, slow=False), seen.alert("recovered", f"recovered its speed: {speed}")
    return state, None


def _trouble(seen: RunObservation, limits: AlertLimits) -> tuple[Trouble, float, str] | None:
    """Gives what is wrong with the run, when that began, and the alert's text."""
    at = _at(seen)
    if seen.state == "unreadable":
        return "unreadable", 0.0, f"cannot be read: {seen.reason}"
    if seen.state == "failed":
        return "failed", seen.since, f"failed {at}: {seen.reason}"
    stopped_unasked = seen.state == "stopped" and not seen.stopped_as_asked
    if stopped_unasked or (seen.state == "lost" and not seen.may_have_job):
        return "gone", seen.since, f"neither running nor queued, {at}: {seen.reason}"
    if seen.state == "queued" and seen.now - seen.since >= limits.queued_seconds:
        why = f" ({seen.reason})" if seen.reason else ""
        text = f"stalled {at}: queued for {duration(seen.now - seen.since)}{why}"
        return "stalled", seen.since, text
    idle_since = max(seen.last_step_at, seen.since)
    idle = seen.now - idle_since
    should_step = seen.state == "lost" or (seen.state in RUNNING and seen.reports_steps)
    if should_step and idle >= limits.stalled_seconds:
        job = f" in job {seen.job}" if seen.job else ""
        text = f"stalled {at}: no step for {duration(idle)}; it is {seen.state}{job}"
        return "stalled", idle_since, text
    return None


def _recovery(alarm: Alarm, seen: RunObservation) -> str | None:
    """Says how the trouble has ended, if it has. A new job proves nothing until it makes a step."""
    if alarm.trouble == "unreadable":
        return f"it can be read again, and is {seen.state} {_at(seen)}"
    stepped = seen.last_step_at > alarm.last_step_at
    if seen.state in RUNNING and (stepped or not seen.reports_steps):
        return f"it is {seen.state} {_at(seen)}"
    return None


def _at(seen: RunObservation) -> str:
    return "at an unknown step" if seen.step is None else f"at step {seen.step:,}"
