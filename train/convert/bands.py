"""Weights are written a band of rows at a time, so memory does not grow with the model."""

from collections.abc import Iterator

import torch

from ...run.errors import UserError
from ...run.model.weights import Region, WeightSource

BAND_ELEMENTS = 32 * 2**20


def bands(whole: Region) -> Iterator[Region]:
    """Cuts a weight into bands of whole rows."""
    height = max(1, BAND_ELEMENTS // whole.columns)
    for row in range(0, whole.rows, height):
        yield Region(whole.name, row, 0, min(height, whole.rows - row), whole.columns)


def read_as(weights: WeightSource, region: Region, dtype: torch.dtype) -> torch.Tensor:
    """Reads a rectangle and casts it. Raises UserError if it overflows fp16."""
    values = torch.from_numpy(weights.read(region)).to(dtype)
    if dtype == torch.float16 and values.isinf().any():
        raise UserError(f"{region.name} has values too large for fp16. Try --dtype bf16.")
    return values
