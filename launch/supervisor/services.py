"""What every part of the supervisor needs: the run's description, its journal, and ways to wait."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from ...run.directory import RunDirectory
from ...run.frozen import FrozenRun
from ...run.journal.events import Notice
from ...run.journal.state import RunState
from ...run.journal.writing import Journal
from ...run.schedule import TrainingSchedule
from ...run.schedule.in_force import SettingsInForce
from ...run.settings import Settings
from ...run.system.outages import once_storage_answers
from ...run.workload import Workload
from ..waiting import Condition, Tasks, in_thread


@dataclass(frozen=True)
class Services:
    """What lasts for a supervisor's whole life. Components pass nothing through it."""

    given: Settings
    """The settings that the supervisor was started with. Read `settings` instead."""
    given_workload: Workload
    """As the command line shows it. Read `workload` instead."""
    journal: Journal
    changes: Condition
    """Whoever changes something that another component may be waiting for notifies it."""
    tasks: Tasks
    frozen: FrozenRun | None = None
    """The code that the ranks begin with. Unless set, that of their agents."""

    @property
    def settings(self) -> Settings:
        """The settings in force. They can change, so read them at each use and keep no copy."""
        return self.current_settings()

    @property
    def workload(self) -> Workload:
        """What the ranks run. A script gains capabilities once it hands over its state."""
        return self.state.workload_of(self.given_workload.command)

    @cached_property
    def current_settings(self) -> SettingsInForce:
        """Gives `settings`, for a component that is not given the services."""
        return SettingsInForce(self.given, self.state)

    @cached_property
    def run(self) -> RunDirectory:
        return RunDirectory.of(self.given)

    @property
    def state(self) -> RunState:
        """Where the run stands by its journal."""
        return self.journal.state

    @property
    def schedule(self) -> TrainingSchedule:
        """The training schedule, with every edit that has been journalled."""
        return self._schedules.current(self.settings)

    @cached_property
    def _schedules(self) -> "_ScheduleCache":
        return _ScheduleCache(self.settings, self.state)

    def inform(self, text: str, node: str | None = None) -> None:
        self.journal.write(Notice("info", text, node))

    def warn(self, text: str, node: str | None = None) -> None:
        self.journal.write(Notice("warning", text, node))

    async def from_storage[T](self, read: Callable[[], T]) -> T:
        """Calls `read` in a thread, and again for as long as storage may be in an outage."""
        return await in_thread(once_storage_answers, read, self.settings.watchdog.storage_seconds)


class _ScheduleCache:
    """Keeps the schedule until the next edit, since building one validates every change anew."""

    def __init__(self, settings: Settings, state: RunState) -> None:
        self._state = state
        self._schedule = TrainingSchedule.of(settings, state)

    def current(self, settings: Settings) -> TrainingSchedule:
        if self._schedule.base is not settings or self._schedule.edits != self._state.edits:
            self._schedule = TrainingSchedule.of(settings, self._state)
        return self._schedule
