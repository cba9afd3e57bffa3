"""The settings that hold now: those that a start was given, with what the journal says since."""

from collections.abc import Callable

from ..journal.state import RunState
from ..settings import Settings

type CurrentSettings = Callable[[], Settings]
"""Gives the settings in force. What outlives a change calls it at each use, and keeps no copy."""


def settings_in_force(given: Settings, state: RunState) -> Settings:
    """Gives the settings with the operational values that `outlast change` has set.

    A value holds only while the given settings have the one that it replaced. So a job with older
    frozen settings cannot undo it, and a user who edits that key in their file can.
    """
    if not state.adjustments:
        return given
    tree = given.model_dump(mode="json")
    for key, adjustment in state.adjustments.items():
        section, name = key.split(".")
        if tree[section][name] == adjustment.instead_of:
            tree[section][name] = adjustment.value
    return Settings.model_validate(tree)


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
