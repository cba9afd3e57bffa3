"""What the supervisor keeps track of for a user's own script: its pauses, and how it stops."""

import signal
from collections.abc import Collection

from msgspec.structs import replace

from ...run.journal.events import Step
from ..protocol import RankExit

KILLED_ADVICE = "Raise slurm.save_seconds, or have the script save and exit sooner after SIGTERM."


class ScriptPauses:
    """Counts a script's pauses as time blocked on saves, whichever of its ranks made them."""

    def __init__(self) -> None:
        self._longest = self._charged = 0.0

    def note(self, total_seconds: float) -> None:
        """`total_seconds` is of one rank's pauses so far. The others wait for the longest."""
        self._longest = max(self._longest, total_seconds)

    def charge(self, step: Step) -> Step:
        """Gives the step with the pauses that no earlier step has had."""
        paused, self._charged = self._longest - self._charged, self._longest
        # A shorter step was timed by a rank whose clock had the pause in the step before.
        seconds = step.seconds - paused if paused <= step.seconds else step.seconds
        return replace(step, seconds=seconds, save_seconds=step.save_seconds + paused)


def failure_to_save(rank_exits: Collection[RankExit]) -> str | None:
    """Describes how a script that was asked to stop failed, if it did more than obey the signal."""
    if any(rank_exit.exit_code == -signal.SIGTERM for rank_exit in rank_exits):
        return None  # it has no handler, and its other ranks fail for want of this one
    for rank_exit in rank_exits:
        last_line = rank_exit.failed.text.strip().rpartition("\n")[2] if rank_exit.failed else ""
        if last_line and not last_line.startswith(("SystemExit", "KeyboardInterrupt")):
            return f"rank {rank_exit.rank} raised {last_line}"
    return None
