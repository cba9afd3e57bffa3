"""A callback that changes the loss, and has state.

outlast run toy run.dir=runs/hard 'train.callbacks=[examples/hard_tokens.py:HardTokens]'
"""

from typing import Any

from torch import Tensor

from outlast.train.api import Callback, ForwardPass, StepInfo, StepResult


class HardTokens(Callback):
    """Gives more weight to the tokens whose loss is above the run's moving average."""

    def __init__(self, weight: float = 0.5, decay: float = 0.9) -> None:
        self.weight = weight
        self.decay = decay
        self.average: float | None = None

    def extra_loss(self, step: StepInfo, forward: ForwardPass) -> Tensor | None:
        if self.average is None:
            return None
        excess = (forward.losses - self.average).relu()
        term = self.weight * excess.square()
        self.record("hard_tokens/loss", term)
        self.record("hard_tokens/threshold", self.average)
        return term

    def after_step(self, step: StepInfo, result: StepResult) -> None:
        # Every rank has the same result, so the state holds in any layout.
        before = result.loss if self.average is None else self.average
        self.average = self.decay * before + (1 - self.decay) * result.loss

    def state_dict(self) -> dict[str, Any]:
        return {"average": self.average}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.average = state["average"]
