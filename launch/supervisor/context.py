import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from ...run.directory import RunDirectory
from ...run.journal.events import Notice
from ...run.journal.writing import Journal
from ...run.link.messages import Device
from ...run.saving.store import CheckpointStore
from ...run.schedule import TrainingSchedule
from ...run.settings import Settings
from ...run.system.outages import once_storage_answers
from ..protocol import Prepared
from ..scheduler import Scheduler
from ..topology.formats import Topology
from ..waiting import Condition, Tasks, in_thread
from .connections import AgentConnections

# A script that reports no steps has made progress if it has lasted this long.
_STEPLESS_PROGRESS_SECONDS = 600


@dataclass
class Context:
    """What all parts of the supervisor share."""

    settings: Settings
    script: Sequence[str]
    scheduler: Scheduler
    run: RunDirectory
    journal: Journal
    connections: AgentConnections
    changes: Condition
    tasks: Tasks
    facts: dict[str, Prepared] = field(default_factory=dict)
    data_files: list[str] = field(default_factory=list)
    """One from each place that holds data. A node that cannot see them is of no use."""
    device: Device = "cpu"
    topology: Topology | None = None
    snapshots: bool = False
    standby: bool = False
    stop: Literal["no", "asked", "now"] = "no"
    stop_is_final: bool = False
    """A person asked for it, so no other job takes the run on."""
    terminated: set[str | None] = field(default_factory=set)
    """The nodes that got a SIGTERM which is not yet explained. None is the supervisor."""
    job_is_ending: bool = False
    job_ends_at: float | None = None
    """By the monotonic clock. None until the job is near its end, or is being ended."""
    killed_script: str | None = None
    """Says so, if a script was killed while it saved."""
    taken_away: set[str] = field(default_factory=set)
    """Nodes that are no longer the job's."""
    rewind_waits: bool = False
    """No milestone's job is started meanwhile, since the rewind would have to wait for it."""
    failed_saves: int = 0
    _schedule: TrainingSchedule | None = field(default=None, init=False)

    @cached_property
    def store(self) -> CheckpointStore:
        return CheckpointStore(self.settings, self.journal, starts_jobs=True)

    @property
    def schedule(self) -> TrainingSchedule:
        """Kept until the next turn: laying one out validates the settings anew for each change."""
        if self._schedule is None or self._schedule.edits != self.journal.state.edits:
            self._schedule = TrainingSchedule.of(self.settings, self.journal.state)
        return self._schedule

    @property
    def can_requeue(self) -> bool:
        return self.scheduler.job is not None and self.scheduler.job.is_batch

    async def from_storage[T](self, read: Callable[[], T]) -> T:
        """Waits out an outage, in a thread."""
        patience = self.settings.watchdog.storage_seconds
        return await in_thread(once_storage_answers, read, patience)

    def ask_to_stop(self, *, final: bool = True, now: bool = False) -> None:
        self.stop_is_final |= final
        if now:
            self.stop = "now"
            self.inform("stopping at once, with the last snapshot")
        elif self.stop == "no":
            self.stop = "asked"
            hint = "" if self.can_requeue else "; Ctrl-C again does not wait for it"
            self.inform(f"saving and stopping after this step{hint}")
        self.changes.notify_all()

    def has_progressed(self, furthest_step: int, since: float) -> bool:
        state = self.journal.state
        stepless = bool(self.script) and not state.furthest_step
        lasted = time.monotonic() - since > _STEPLESS_PROGRESS_SECONDS
        # Only a rewind lowers it, and that is no stall either.
        return state.furthest_step != furthest_step or (stepless and lasted)

    def inform(self, text: str, node: str | None = None) -> None:
        self.journal.write(Notice("info", text, node))

    def warn(self, text: str, node: str | None = None) -> None:
        self.journal.write(Notice("warning", text, node))
