"""What the adapters share: a `Tracker` that is driven from a trainer's hooks."""

import atexit
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...run.api import Tracker
from ...run.errors import UserError
from ...run.link.client import AgentClient


def is_supervised() -> bool:
    """Whether the script runs under Outlast. If not, an adapter is its trainer, unchanged."""
    return AgentClient.current is not None


def own_checkpoint_error(argument: str) -> UserError:
    """Refuses to begin a run in the middle, where its data's position is not known."""
    return UserError(
        f"A new Outlast run cannot resume from the trainer's own checkpoint ({argument}). Load "
        "only its weights, or leave it out: Outlast resumes its own runs by itself."
    )


@dataclass(frozen=True)
class Accessors:
    """Makes two functions into an entry of a `Tracker`'s state."""

    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], object]


class StepReporter:
    """Restores a trainer's state, and reports each step once all that follows from it is done.

    A trainer evaluates, saves and steps its plateau schedulers after its end-of-step hook, so a
    snapshot taken there would lack their effects. An adapter therefore calls `report` just before
    the trainer reads the next step's data.
    """

    def __init__(self, state: Mapping[str, Any], steps: int | None, **counts: Any) -> None:
        self._tracker = Tracker(state=state, steps=steps, **counts)
        self._losses: list[Tensor] = []
        self._pause = ExitStack()
        # Else the trainer's end would let go of the pause that `finish` leaves open.
        atexit.register(self._pause.close)
        self.restored_step = self._reported_step = self._tracker.restore()

    def add_loss(self, loss: Tensor) -> None:
        """Adds a micro-batch's share to the step's loss."""
        self._losses.append(loss.detach().float().sum())

    def pause(self) -> None:
        """Gives an evaluation or a save `watchdog.startup_seconds`, until the next `report`."""
        self._pause.enter_context(self._tracker.pause())

    def report(self, step: int, is_mean: bool = False) -> None:
        """Ends any pause, and reports `step` if it is new. Its loss is the sum, or the mean."""
        self._pause.close()
        if step > self._reported_step:
            losses, self._losses = self._losses, []
            loss = sum(losses) / (len(losses) if is_mean else 1) if losses else None
            self._reported_step = step
            self._tracker.step(step, loss)

    def finish(self, step: int, is_mean: bool = False) -> None:
        """Reports the last step, and pauses for whatever the script does after training."""
        self.report(step, is_mean)
        self.pause()
