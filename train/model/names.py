"""Maps Megatron's parameters to rectangles of the weights in run/model/weights.py.

That table has the shapes and the splits. This file adds only Megatron's names, and how it fuses
several weights into one parameter.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...run.model.weights import (
    EMBEDDING,
    FINAL_NORM,
    OUTPUT,
    Region,
    Weight,
    layer_table,
    layer_weight,
    outer_table,
)
from ...run.settings.schema import Model

OUTPUT_LAYER = "output_layer.weight"
OUTER_PARAMETERS = {
    "embedding.word_embeddings.weight": EMBEDDING,
    "decoder.final_layernorm.weight": FINAL_NORM,
    OUTPUT_LAYER: OUTPUT,
}
_QKV = "self_attention.linear_qkv.weight"
LAYER_PARAMETERS = {
    "self_attention.linear_qkv.layer_norm_weight": ["input_layernorm"],
    _QKV: ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "self_attention.linear_proj.weight": ["self_attn.o_proj"],
    "mlp.linear_fc1.layer_norm_weight": ["post_attention_layernorm"],
    "mlp.linear_fc1.weight": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.linear_fc2.weight": ["mlp.down_proj"],
}
"""Each parameter of a layer, as Transformer Engine names it, and the weights that it stacks."""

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

    def of(self, name: str, weight: Weight) -> Region:
        """Gives the rectangle of a weight that this rank holds."""
        own = weight.on_one_of(self.size)
        row = self.rank * own.rows if weight.split == "rows" else 0
        column = self.rank * own.columns if weight.split == "columns" else 0
        return Region(name, row, column, own.rows, own.columns)


def regions_of(name: str, model: Model, share: TensorShare) -> list[Region]:
    """Gives the rectangles that a parameter holds, in the order in which it stacks them.

    The layer's number in `name` counts over all pipeline stages.
    """
    if name in OUTER_PARAMETERS:
        is_tied = name == OUTPUT_LAYER and model.tied_embeddings
        weight = EMBEDDING if is_tied else OUTER_PARAMETERS[name]
        return [share.of(weight, outer_table(model)[weight])]
    found = _IN_LAYER.fullmatch(name)
    parameter = _SEPARATE_NORMS.get(found[2], found[2]) if found else name
    if not found or parameter not in LAYER_PARAMETERS:
        raise LookupError(f"Megatron has a parameter that Outlast does not know: {name}")
    layer, table = int(found[1]), layer_table(model)
    regions = [
        share.of(layer_weight(layer, part), table[part]) for part in LAYER_PARAMETERS[parameter]
    ]
    if parameter == _QKV:
        return list(_by_query_group(regions, model.kv_heads // share.size))
    return regions


def _by_query_group(regions: list[Region], groups: int) -> Iterator[Region]:
    """Interleaves as Megatron does: each group's query heads, then its key, then its value."""
    for group in range(groups):
        for region in regions:
            rows = region.rows // groups
            yield Region(region.name, region.row + group * rows, 0, rows, region.columns)


def named_parameters(chunk: Any) -> Iterator[tuple[str, Tensor]]:
    """Lists a chunk's parameters as torch does, but counts layers over all pipeline stages."""
    for name, parameter in chunk.named_parameters():
        if found := _IN_LAYER.fullmatch(name):
            number = chunk.decoder.layers[int(found[1])].layer_number - 1
            name = f"decoder.layers.{number}.{found[2]}"
        yield name, parameter
