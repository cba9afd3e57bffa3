"""The public API for callbacks, which `train.callbacks` names. See docs/extending.md."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, SupportsFloat

from torch import Tensor, nn

from ..run.errors import UserError
from .forward import ForwardPass
from .metrics import Reduction
from .step import StepInfo, StepResult

__all__ = ["Callback", "ForwardPass", "Shard", "StepInfo", "StepResult"]


@dataclass(frozen=True)
class Shard:
    """A flat piece of one weight, which this rank updates."""

    name: str
    """The weight's name in Hugging Face's format."""
    weight: Tensor
    """Its fp32 values. They must not be changed."""
    gradient: Tensor
    """The whole step's gradient, before clipping. It may be changed in place."""
    is_copy: bool
    """Whether another rank has the same piece. Change a copy alike, but leave it out of sums."""


class Callback:
    """The base class of users' callbacks. Override the hooks that you need.

    Each rank makes its own instance at each start, and calls the hooks in this order:

        __init__, load_state_dict (unless the run is new), setup
        for each step:
            before_step
            extra_loss, for each micro-batch, on the last pipeline stage
            before_update
            after_step
            state_dict, if the step is saved

    No hook runs in the warm-up or in an evaluation.
    """

    _recorder: Callable[[str, Tensor | SupportsFloat, Reduction], None] | None = None

    def record(self, name: str, value: Tensor | SupportsFloat, reduce: Reduction = "mean") -> None:
        """Adds a number, or each element of a tensor, to one of this step's metrics.

        `reduce` combines all the values that any rank records under this name in the step. It
        neither waits for the GPU nor adds a collective.
        """
        if self._recorder is None:
            raise UserError(f"metric {name!r} is recorded before there is a step to record it in")
        self._recorder(name, value, reduce)

    def setup(self, model: Sequence[nn.Module]) -> None:
        """Runs once the state is restored. `model` has this rank's chunks of the `GPTModel`."""

    def before_step(self, step: StepInfo) -> None:
        """Runs before the step's first forward pass."""

    def extra_loss(self, step: StepInfo, forward: ForwardPass) -> Tensor | None:
        """May give a term for each token, shaped like `forward.losses`.

        Its mean over all the step's tokens is added to the objective. The reported loss leaves it
        out.
        """
        return None

    def before_update(self, step: StepInfo, shards: Sequence[Shard]) -> None:
        """Runs once the gradients are complete."""

    def after_step(self, step: StepInfo, result: StepResult) -> None:
        """Sees the step's loss, gradient norm and metrics, which are the same on every rank.

        State that is changed only here stays the same on every rank, and so survives any change
        of layout. It is too late to record a metric.
        """

    def state_dict(self) -> dict[str, Any]:
        """Gives the state to keep: numbers, text and tensors, in lists and dictionaries."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes back what `state_dict` gave after the step that the run resumes from."""
