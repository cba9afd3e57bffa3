"""Initial weights that depend on the seed alone, not on the layout or the device."""

import math
import zlib

import numpy as np
from numpy.typing import NDArray

from ...run.model.weights import Region, weight_table
from ...run.settings.schema import Model

# Each band has a seed of its own, so a rank draws little more than its share.
_BAND_ROWS = 32


class SeededWeights:
    """A source of weights that draws any rectangle on demand: as the model's spec says."""

    def __init__(self, model: Model, seed: int) -> None:
        self._model = model
        self._seed = seed
        self._table = weight_table(model)

    def read(self, region: Region) -> NDArray[np.float32]:
        width, init = self._table[region.name].columns, self._table[region.name].init
        values = np.full((region.rows, region.columns), init == "ones", np.float32)
        if init in ("ones", "zeros"):
            return values
        name_seed = zlib.crc32(region.name.encode())
        first = region.row - region.row % _BAND_ROWS
        for row in range(first, region.row + region.rows, _BAND_ROWS):
            band = Region(region.name, row, 0, _BAND_ROWS, width)
            generator = np.random.default_rng([self._seed, name_seed, row])
            drawn = generator.standard_normal((_BAND_ROWS, width), np.float32)
            if shared := band.overlap(region):
                values[shared.inside(region)] = drawn[shared.inside(band)]
        depth = math.sqrt(2 * self._model.layers) if init == "residual" else 1
        values *= self._model.init_std / depth
        return values
