"""Which rectangles of the layout-free weights each of Megatron's parameters holds."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...run.model.weights import EMBEDDING, FINAL_NORM, OUTPUT, Region, layer_weight
from ...run.settings.schema import Model

# Transformer Engine keeps each norm inside the linear layer that follows it.
_NORMS = {
    "input_layernorm.weight": "input_layernorm",
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm",
    "pre_mlp_layernorm.weight": "post_attention_layernorm",
    "mlp.linear_fc1.layer_norm_weight": "post_attention_layernorm",
}


@dataclass(frozen=True)
class TensorShare:
    rank: int
    size: int


def regions_of(name: str, model: Model, share: TensorShare) -> list[Region]:
    """In the order in which the parameter stacks them. Layers in `name` count over all stages."""

    def rows(weight: str, total: int) -> Region:
        count = total // share.size
        return Region(weight, share.rank * count, 0, count, model.hidden)

    def columns(weight: str, total: int) -> Region:
        count = total // share.size
        return Region(weight, 0, share.rank * count, model.hidden, count)

    match re.fullmatch(r"decoder\.layers\.(\d+)\.(.+)", name), name:
        case None, "embedding.word_embeddings.weight":
            return [rows(EMBEDDING, model.vocab)]
        case None, "output_layer.weight":
            return [rows(EMBEDDING if model.tied_embeddings else OUTPUT, model.vocab)]
        case None, "decoder.final_layernorm.weight":
            return [Region(FINAL_NORM, 0, 0, 1, model.hidden)]
        case re.Match() as found, _:
            layer, part = int(found[1]), found[2]
            if part in _NORMS:
                return [Region(layer_weight(layer, _NORMS[part]), 0, 0, 1, model.hidden)]
            if part == "self_attention.linear_qkv.weight":
                return list(_query_groups(layer, model, share))
            if part == "self_attention.linear_proj.weight":
                return [columns(layer_weight(layer, "self_attn.o_proj"), model.hidden)]
            if part == "mlp.linear_fc1.weight":
                halves = ("mlp.gate_proj", "mlp.up_proj")
                return [rows(layer_weight(layer, half), model.ffn) for half in halves]
            if part == "mlp.linear_fc2.weight":
                return [columns(layer_weight(layer, "mlp.down_proj"), model.ffn)]
    raise LookupError(f"Megatron has a parameter that Outlast does not know: {name}")


def _query_groups(layer: int, model: Model, share: TensorShare) -> Iterator[Region]:
    """Megatron stacks each group's query heads, then its key, then its value."""
    groups = model.kv_heads // share.size
    heights = {"q": model.hidden // model.kv_heads, "k": model.head_size, "v": model.head_size}
    for group in range(share.rank * groups, (share.rank + 1) * groups):
        for kind, height in heights.items():
            weight = layer_weight(layer, f"self_attn.{kind}_proj")
            yield Region(weight, group * height, 0, height, model.hidden)


def named_parameters(chunk: Any) -> Iterator[tuple[str, Tensor]]:
    """As torch names them, but with layers counted over all pipeline stages."""
    for name, parameter in chunk.named_parameters():
        if found := re.fullmatch(r"decoder\.layers\.(\d+)\.(.+)", name):
            number = chunk.decoder.layers[int(found[1])].layer_number - 1
            name = f"decoder.layers.{number}.{found[2]}"
        yield name, parameter
