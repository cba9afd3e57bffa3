"""What each incident cost: the time until the ranks could train again, and the steps undone."""

from dataclasses import dataclass

from ...run.journal.events import Incident


@dataclass
class Interruption:
    incident: Incident
    at: float = 0.0
    """The run's wall time when it was noticed."""
    downtime_seconds: float = 0.0
    """From the last step before it until the ranks could train again."""
    undetected_seconds: float = 0.0
    steps_lost: int | None = None
    """None until it is known where the run goes on from."""
    recomputed_seconds: float = 0.0

    @property
    def blamed_nodes(self) -> list[str]:
        """Those that were excluded for it, or else the one that it points to."""
        incident = self.incident
        return incident.nodes or ([incident.suspect] if incident.suspect else [])

    @property
    def lost_seconds(self) -> float:
        return self.downtime_seconds + self.recomputed_seconds


class Downtime:
    """The interruptions since the ranks last trained. Until there is one, nothing is charged."""

    def __init__(self) -> None:
        self.orphaned_at: float | None = None
        """The wall time when a supervisor fell silent, until its successor says so."""
        self._unresolved: list[Interruption] = []
        self._steps_undone = 0

    def add(self, incident: Incident, wall_seconds: float) -> Interruption:
        interruption = Interruption(incident)
        if self.orphaned_at is not None and not self._unresolved:
            interruption.downtime_seconds = wall_seconds - self.orphaned_at
        self.orphaned_at = None
        self._unresolved.append(interruption)
        return interruption

    def charge_downtime(self, seconds: float) -> None:
        if self._unresolved:
            self._unresolved[-1].downtime_seconds += seconds

    def charge_rollback(self, steps: int, seconds: float) -> None:
        """To the first: the later ones found those steps lost already."""
        if self._unresolved:
            self._steps_undone += steps
            self._unresolved[0].recomputed_seconds += seconds

    def count_steps_lost(self, unsaved: int = 0) -> None:
        """For when it is known where the run goes on from. `unsaved` are yet to be undone."""
        for index, interruption in enumerate(self._unresolved):
            if interruption.incident.step is not None:
                interruption.steps_lost = 0 if index else self._steps_undone + unsaved

    def end(self) -> Interruption | None:
        """Gives the last one."""
        unresolved, self._unresolved, self._steps_undone = self._unresolved, [], 0
        return unresolved[-1] if unresolved else None
