"""The mean of several checkpoints' weights, as in the last stage of Llama 3's training."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..errors import UserError
from ..model.weights import Region
from .locating import OpenedCheckpoint


class MeanWeights:
    """Averages each region as it is asked for, so memory does not grow with their number."""

    def __init__(self, checkpoints: Sequence[OpenedCheckpoint]) -> None:
        first, *others = checkpoints
        ours = first.settings.model.model_dump(exclude={"init_from", "init_std"})
        for other in others:
            theirs = other.settings.model.model_dump()
            if key := next((key for key in ours if ours[key] != theirs[key]), None):
                raise UserError(
                    f"steps {first.step} and {other.step} cannot be averaged, since model.{key} is "
                    f"{ours[key]} in one and {theirs[key]} in the other"
                )
        self._sources = [each.weights for each in checkpoints]

    def read(self, region: Region) -> NDArray[np.float32]:
        total = np.zeros((region.rows, region.columns), np.float64)
        for source in self._sources:
            total += source.read(region)
        total /= len(self._sources)
        return total.astype(np.float32)
