"""Keeps a change from clashing with the settings that are staged for the run's next job."""

from ..directory import RunDirectory
from ..errors import UserError
from ..frozen import FrozenRun
from ..journal.events import Adjusted, Changed
from ..journal.state import RunState
from ..schedule.resuming import changed_settings, refusals
from ..schedule.values import dotted
from ..settings import Settings
from ..settings.explain import show
from ..system.files import is_there


def refuse_if_staged_otherwise(
    run: RunDirectory, state: RunState, change: Changed | Adjusted
) -> None:
    """Raises UserError if a live run's next job would undo this change, or be refused for it.

    That job was checked before the change was made, and nobody may be awake when it starts.
    """
    if state.ended or not state.active or (state.staged or 0) <= (state.submission or 0):
        return
    staged = FrozenRun.numbered(run, state.staged or 0)
    if not is_there(staged.folder):
        return
    settings = staged.read_known_settings()
    if isinstance(change, Adjusted):
        clashes = _overridden(change, settings)
    else:
        changed = state.copy()
        changed.apply(change)
        known = _obstacles(state, settings)
        clashes = [line for line in _obstacles(changed, settings) if line not in known]
    if clashes:
        raise UserError(
            f"this clashes with {staged.folder}, which is staged for the next job: "
            f"{'; '.join(clashes)}. First stage settings that agree with it, by `outlast submit`."
        )


def _overridden(change: Adjusted, staged: Settings) -> list[str]:
    """Names each key for which the staged settings have a third value, which would then hold."""
    values = dotted(staged)
    return [
        f"that has {key}={show(values[key])}"
        for key, value in change.values.items()
        if values[key] not in (value, change.instead_of[key])
    ]


def _obstacles(state: RunState, staged: Settings) -> list[str]:
    """Gives the reasons why a job with these settings could not resume the run."""
    assert state.started
    return refusals(state, staged, state.started.data, changed_settings(state.started, staged))
