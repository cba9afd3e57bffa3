"""Fills a model that has no optimizer, and so no master weights to take its own from."""

from typing import Any

import torch
from megatron.core import parallel_state

from ...run.model.weights import WeightSource
from ...run.settings.schema import Model
from .names import TensorShare, named_parameters, regions_of


@torch.no_grad()
def fill_weights(
    chunk: Any, model: Model, weights: WeightSource, precision: torch.dtype = torch.float32
) -> None:
    """Copies this rank's share of each weight into the chunk, rounded to `precision`."""
    group = parallel_state.get_tensor_model_parallel_group()
    share = TensorShare(group.rank(), group.size())
    for name, parameter in named_parameters(chunk):
        regions = regions_of(name, model, share)
        parts = parameter.view(-1).split([region.size for region in regions])
        for region, part in zip(regions, parts, strict=True):
            part.copy_(torch.from_numpy(weights.read(region)).flatten().to(precision))
