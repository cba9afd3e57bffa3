"""What is different for a user's own script: its pauses, how it is stopped, and how it ends."""

import signal
from collections.abc import Collection

from msgspec.structs import replace

from ...run.journal.events import Ended, Incident, Step
from ...run.text import duration
from ..policy.recovery import incident_of
from ..policy.rules import Decision
from ..policy.verdict import PlannedRestart
from ..protocol import RankExit
from . import clock
from .services import Services
from .shutdown import GracefulShutdown

_KILLED_ADVICE = "Raise slurm.save_seconds, or have the script save and exit sooner after SIGTERM."


class ScriptPauses:
    """Counts a script's pauses as time blocked on saves, whichever of its ranks made them."""

    def __init__(self) -> None:
        self._longest = 0.0
        self._charged = 0.0

    def note(self, total_seconds: float) -> None:
        """Takes in the total of one rank's pauses so far. The others wait for the longest."""
        self._longest = max(self._longest, total_seconds)

    def charge(self, step: Step) -> Step:
        """Gives the step with the pauses that no earlier step has had."""
        paused = self._longest - self._charged
        self._charged = self._longest
        # A shorter step was timed by a rank whose clock had the pause in the step before.
        seconds = step.seconds - paused if paused <= step.seconds else step.seconds
        return replace(step, seconds=seconds, save_seconds=step.save_seconds + paused)


class ScriptStop:
    """Follows a script from the SIGTERM that asks it to save and exit."""

    def __init__(self, services: Services, shutdown: GracefulShutdown) -> None:
        self._services = services
        self._shutdown = shutdown
        self._asked_at = clock.monotonic()
        self._rank_exits: list[RankExit] = []

    def note_exit(self, rank_exit: RankExit) -> None:
        self._rank_exits.append(rank_exit)

    def is_overdue(self) -> bool:
        """Whether its time is up: the job's, if that is ending, or else `slurm.save_seconds`."""
        allowed = self._asked_at + self._services.settings.slurm.save_seconds
        return clock.monotonic() > (self._shutdown.job_ends_at or allowed)

    def report(self, still_running: set[int]) -> None:
        """Says so if the script may not have saved. Call it just before its ranks are halted."""
        exits = self._rank_exits
        by_others = {each.rank or 0 for each in exits if each.exit_code == -signal.SIGKILL}
        if killed := still_running | by_others:
            waited = duration(clock.monotonic() - self._asked_at)
            self._shutdown.note_killed_script(
                f"the script was killed {waited} after it was asked to stop, with rank "
                f"{min(killed)} still running. Whatever it had not saved is lost"
            )
        elif failure := failure_to_save(exits):
            self._services.warn(
                f"the script failed as it stopped, and may not have saved: {failure}"
            )


def failure_to_save(rank_exits: Collection[RankExit]) -> str | None:
    """Describes how a script that was asked to stop failed, if it did more than obey the signal."""
    if any(rank_exit.exit_code == -signal.SIGTERM for rank_exit in rank_exits):
        return None  # it has no handler, and its other ranks fail for want of this one
    for rank_exit in rank_exits:
        last_line = rank_exit.failed.text.strip().rpartition("\n")[2] if rank_exit.failed else ""
        if last_line and not last_line.startswith(("SystemExit", "KeyboardInterrupt")):
            return f"rank {rank_exit.rank} raised {last_line}"
    return None


def end_of_script(
    services: Services,
    shutdown: GracefulShutdown,
    last: Incident | None,
    *,
    attempt: int,
    complete: bool,
    noticed: float,
) -> Ended:
    """Gives the end of a script that has exited or was stopped. `last` is the last incident."""
    state, killed = services.state, shutdown.killed_script
    if complete and not shutdown.is_stopping:
        if last and last.action == "replay" and state.step < (last.step or 0):
            reason = f"step {last.step} was not finite, and the script ended without redoing it"
            return Ended("failed", reason)
        return Ended("finished", "")
    # If the run goes on in another job, the kill is part of the job monitor's incident.
    if killed is None or (state.leaving and not shutdown.is_final):
        return Ended.as_asked()
    incident = incident_of(
        PlannedRestart(killed),
        Decision("stop"),
        attempt=attempt,
        step=state.step_under_way,
        noticed=noticed,
    )
    services.journal.write(with_killed_script(incident))
    if shutdown.is_immediate:
        return Ended.as_asked()
    return Ended("failed", f"{killed}. {_KILLED_ADVICE}")


def with_killed_script(incident: Incident) -> Incident:
    """Gives the incident, marked as one in which a script was killed while it saved."""
    return replace(incident, killed_saving=True, advice=_KILLED_ADVICE)
