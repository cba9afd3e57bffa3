"""What each incident cost: the time until the ranks could train again, and the steps undone."""

from dataclasses import dataclass

from ...run.journal.events import Incident


@dataclass
class Interruption:
    """An incident, with what it cost."""

    incident: Incident
    at: float = 0.0
    """The run's wall time when it was noticed."""
    downtime_seconds: float = 0.0
    """The time from the last step before it until the ranks could train again."""
    undetected_seconds: float = 0.0
    steps_lost: int | None = None
    """None until it is known where the run goes on from."""
    recomputed_seconds: float = 0.0

    @property
    def blamed_nodes(self) -> list[str]:
        """The nodes that were excluded for it, or else the one that it points to."""
        incident = self.incident
        return incident.nodes or ([incident.suspect] if incident.suspect else [])

    @property
    def lost_seconds(self) -> float:
        return self.downtime_seconds + self.recomputed_seconds


class Downtime:
    """Charges lost time and steps to the interruptions since the ranks last trained.

    There are several if a recovery is itself interrupted. While there is none, nothing is charged.
    """

    def __init__(self) -> None:
        self.supervisor_died_at: float | None = None
        """The wall time when a supervisor died. The next incident or launch clears it."""
        self._unresolved: list[Interruption] = []
        self._steps_undone = 0

    def add(self, incident: Incident, wall_seconds: float) -> Interruption:
        """Opens an interruption. If a supervisor has died, the time since then is part of it."""
        interruption = Interruption(incident)
        if self.supervisor_died_at is not None and not self._unresolved:
            interruption.downtime_seconds = wall_seconds - self.supervisor_died_at
        self.supervisor_died_at = None
        self._unresolved.append(interruption)
        return interruption

    def charge(self, seconds: float) -> None:
        """Adds downtime to the latest interruption."""
        if self._unresolved:
            self._unresolved[-1].downtime_seconds += seconds

    def charge_rollback(self, steps: int, seconds: float) -> None:
        """Charges undone steps to the first interruption. Later ones found them lost already."""
        if self._unresolved:
            self._steps_undone += steps
            self._unresolved[0].recomputed_seconds += seconds

    def count_steps_lost(self, unsaved: int = 0) -> None:
        """Fills in each interruption's `steps_lost`, once it is known where the run goes on from.

        `unsaved` counts steps that are certain to be undone, but have not been yet.
        """
        for index, interruption in enumerate(self._unresolved):
            if interruption.incident.step is not None:
                interruption.steps_lost = 0 if index else self._steps_undone + unsaved

    def end(self) -> Interruption | None:
        """Closes the interruptions, and gives the last one."""
        last = self._unresolved[-1] if self._unresolved else None
        self._unresolved = []
        self._steps_undone = 0
        return last
