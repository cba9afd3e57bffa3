"""What every rank of an evaluation is given."""

from dataclasses import dataclass

from ...run.link.messages import Device
from ...run.model.weights import WeightSource
from ...run.schedule.validation import HeldOutSet
from ...run.settings import Settings


@dataclass(frozen=True)
class EvaluationJob:
    """A checkpoint's weights, the sets to read, and the settings to read them with."""

    step: int
    weights: WeightSource
    sets: list[HeldOutSet]
    settings: Settings
    device: Device
    rounds_weights: bool
    """Whether the weights are rounded to bf16, even if the ranks compute in fp32."""
