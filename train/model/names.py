"""Maps Megatron's parameters to rectangles of the weights in run/model/weights.py.

The model's spec has the names, the shapes and the splits. This file adds only how Megatron arranges
several weights in one parameter.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...run.errors import UserError
from ...run.model.weights import (
    EMBEDDING,
    OUTPUT,
    Region,
    SizedWeight,
    layer_table,
    layer_weight,
    outer_table,
)
from ...run.settings.schema import Model

OUTPUT_LAYER = "output_layer.weight"
_BY_QUERY_GROUP = ("self_attention.linear_qkv.weight", "self_attention.linear_qkv.bias")
# Transformer Engine keeps each norm inside the linear layer that follows it. torch's layers do not.
_SEPARATE_NORMS = {
    "input_layernorm.weight": "self_attention.linear_qkv.layer_norm_weight",
    "pre_mlp_layernorm.weight": "mlp.linear_fc1.layer_norm_weight",
}
_IN_LAYER = re.compile(r"decoder\.layers\.(\d+)\.(.+)")


@dataclass(frozen=True)
class TensorShare:
    """A rank's place in its tensor-parallel group."""

    rank: int
    size: int

    def of(self, name: str, weight: SizedWeight) -> Region:
        """Gives the rectangle of a weight that this rank holds."""
        own = weight.on_one_of(self.size)
        row = self.rank * own.rows if weight.split == "rows" else 0
        column = self.rank * own.columns if weight.split == "columns" else 0
        return Region(name, row, column, own.rows, own.columns)


def regions_of(name: str, model: Model, share: TensorShare) -> list[Region]:
    """Gives the rectangles that a parameter holds, in the order in which it stacks them.

    The layer's number in `name` counts over all pipeline stages.
    """
    if name == OUTPUT_LAYER and model.tied_embeddings:
        return [share.of(EMBEDDING, outer_table(model)[EMBEDDING])]
    found = _IN_LAYER.fullmatch(name)
    parameter = _SEPARATE_NORMS.get(found[2], found[2]) if found else name
    stacked = {
        layer_weight(int(found[1]), part) if found else part: weight
        for part, weight in (layer_table(model) if found else outer_table(model)).items()
        if weight.megatron == parameter
    }
    if not stacked:
        raise UserError(f"model.family: Megatron builds {parameter}, which the spec does not list")
    if parameter in _BY_QUERY_GROUP:
        # Megatron interleaves them: each group's query heads, then its key, then its value.
        own = model.kv_heads // share.size
        groups = (TensorShare(share.rank * own + each, model.kv_heads) for each in range(own))
        return [group.of(*each) for group in groups for each in stacked.items()]
    return [share.of(*each) for each in stacked.items()]


def parameters_in(table: Mapping[str, SizedWeight]) -> list[str]:
    """Gives the names of the parameters that hold a table's weights."""
    return list(dict.fromkeys(weight.megatron for weight in table.values()))


def check_parameters(chunk: Any, model: Model, share: TensorShare) -> None:
    """Raises UserError unless the chunk's parameters are the weights that the spec lists.

    A weight that only one of them had would be missing from snapshots or from exports.
    """
    built = set()
    for name, parameter in named_parameters(chunk):
        regions = regions_of(name, model, share)
        built |= {region.name for region in regions}
        listed = [sum(region.size for region in regions)]
        if parameter.dim() > 1:
            listed = [sum(region.rows for region in regions), regions[0].columns]
        if list(parameter.shape) != listed:
            raise UserError(
                f"model.family: Megatron builds {name} as {list(parameter.shape)} on each rank, "
                f"but the spec's shapes and splits give {listed}"
            )
    wanted = {
        layer_weight(layer.layer_number - 1, part): weight
        for layer in chunk.decoder.layers
        for part, weight in layer_table(model).items()
    }
    if chunk.post_process:
        ends = (EMBEDDING, OUTPUT)
        wanted |= {name: each for name, each in outer_table(model).items() if name not in ends}
    for name, weight in wanted.items():
        if name not in built:
            raise UserError(
                f"model.family: the spec lists {name} in {weight.megatron}, which Megatron does "
                "not build with its megatron_options"
            )


def named_parameters(chunk: Any) -> Iterator[tuple[str, Tensor]]:
    """Lists a chunk's parameters as torch does, but counts layers over all pipeline stages."""
    for name, parameter in chunk.named_parameters():
        if found := _IN_LAYER.fullmatch(name):
            number = chunk.decoder.layers[int(found[1])].layer_number - 1
            name = f"decoder.layers.{number}.{found[2]}"
        yield name, parameter
