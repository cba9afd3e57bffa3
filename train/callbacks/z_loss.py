"""Reports z-loss, which the reported loss leaves out."""

from dataclasses import dataclass

from ..forward import ForwardPass
from ..metrics import Metrics
from ..step import StepInfo
from .base import Callback


@dataclass
class ZLossMetric(Callback):
    """Records as `z_loss` the term that `Trainer` adds to the objective, while that is on."""

    metrics: Metrics

    def extra_loss(self, step: StepInfo, forward: ForwardPass) -> None:
        if weight := step.settings.train.z_loss:
            self.metrics.record(
                "z_loss", weight * forward.log_z.detach().square(), mask=forward.mask
            )
