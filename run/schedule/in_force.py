"""The settings that hold now: those that a start was given, with what the journal says since."""

from collections.abc import Callable
from typing import Any

from ..journal.state import RunState
from ..settings import Settings
from ..settings.stored import with_dotted
from .values import OPERATIONAL, dotted, with_values

type CurrentSettings = Callable[[], Settings]
"""Gives the settings in force. What outlives a change calls it at each use, and keeps no copy."""


def with_restarts(given: Settings, state: RunState) -> Settings:
    """Gives a supervisor's own settings, as `outlast restart` has changed them since it began."""
    if state.restarted is None:
        return given
    tree = with_dotted(given.model_dump(mode="json"), state.restarted.values)
    return Settings.model_validate(tree)


def settings_in_force(given: Settings, state: RunState) -> Settings:
    """Gives the settings with the operational values that `outlast change` has set.

    A value holds only while the given settings have the one that it replaced. So a job with older
    frozen settings cannot undo it, and a user who edits that key in their file can.
    """
    given = with_restarts(given, state)
    if not state.adjustments:
        return given
    own = dotted(given)
    values = {
        key: adjustment.value
        for key, adjustment in state.adjustments.items()
        if key in OPERATIONAL and own[key] == adjustment.instead_of
    }
    return with_values(given, values, allowed=OPERATIONAL)


def operational_values(settings: Settings) -> dict[str, Any]:
    """Gives the settings that may change while ranks run, by dotted key."""
    values = dotted(settings)
    return {key: values[key] for key in OPERATIONAL}


class SettingsInForce:
    """A `CurrentSettings` that follows a journal's state. It gives one object until they change."""

    def __init__(self, given: Settings, state: RunState) -> None:
        self._given = given
        self._state = state
        self._cached = state.settings_revision, settings_in_force(given, state)

    def __call__(self) -> Settings:
        if (revision := self._state.settings_revision) != self._cached[0]:
            self._cached = revision, settings_in_force(self._given, self._state)
        return self._cached[1]
