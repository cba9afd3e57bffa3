"""Initial weights that depend on the seed alone, not on the layout or the device."""

import math
import zlib

import numpy as np
from numpy.typing import NDArray

from ...run.model.weights import Region, is_norm, weight_shapes
from ...run.settings.schema import Model

# Each band has a seed of its own, so a rank draws little more than its share.
_BAND_ROWS = 32


class SeededWeights:
    """A source of weights that draws any rectangle on demand: normal values, or ones for a norm."""

    def __init__(self, model: Model, seed: int) -> None:
        self._model = model
        self._seed = seed
        self._shapes = weight_shapes(model)

    def read(self, region: Region) -> NDArray[np.float32]:
        values = np.ones((region.rows, region.columns), np.float32)
        if is_norm(region.name):
            return values
        _, width = self._shapes[region.name]
        name_seed = zlib.crc32(region.name.encode())
        first = region.row - region.row % _BAND_ROWS
        for row in range(first, region.row + region.rows, _BAND_ROWS):
            band = Region(region.name, row, 0, _BAND_ROWS, width)
            generator = np.random.default_rng([self._seed, name_seed, row])
            drawn = generator.standard_normal((_BAND_ROWS, width), np.float32)
            if shared := band.overlap(region):
                values[shared.inside(region)] = drawn[shared.inside(band)]
        values *= self._std(region.name)
        return values

    def _std(self, name: str) -> float:
        """Gives the standard deviation, which is smaller for what writes to the residual stream."""
        writes_residual = name.endswith(("o_proj.weight", "down_proj.weight"))
        return self._model.init_std / (math.sqrt(2 * self._model.layers) if writes_residual else 1)
