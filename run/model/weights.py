"""The one table of the model's weights: their names, their shapes, and how ranks split them.

The names are those of Hugging Face's Llama, which no parallel layout affects. Initialisation,
snapshots, conversion, parameter counts, FLOPs and the plan all derive from this table.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple, Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from ..settings.schema import Model

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
OUTPUT = "lm_head.weight"


def layer_weight(layer: int, part: str) -> str:
    """Gives the full name of a layer's weight, such as its `mlp.up_proj`."""
    return f"model.layers.{layer}.{part}.weight"


def is_norm(name: str) -> bool:
    return name.endswith("norm.weight")


def by_layer(norms: Mapping[str, float]) -> dict[str, float]:
    """Combines weights' Euclidean norms into one for each layer, as if they were one vector."""
    outside = {EMBEDDING: "embedding", FINAL_NORM: "final_norm", OUTPUT: "output"}
    layers: dict[str, float] = {}
    for name, norm in norms.items():
        number = re.match(r"model\.layers\.(\d+)\.", name)
        layer = f"layer_{int(number[1]):03d}" if number else outside.get(name, name)
        layers[layer] = math.hypot(layers.get(layer, 0.0), norm)
    return layers


class Weight(NamedTuple):
    """A weight's shape, and the axis along which tensor parallelism splits it."""

    rows: int
    """A matrix has a row for each of its outputs. A norm is one row."""
    columns: int
    split: Literal["rows", "columns"] | None = None
    """None if every tensor-parallel rank holds all of it."""

    @property
    def size(self) -> int:
        return self.rows * self.columns

    def on_one_of(self, ranks: int) -> "Weight":
        """Gives the part that one of this many tensor-parallel ranks holds."""
        if self.split == "rows":
            return self._replace(rows=self.rows // ranks)
        if self.split == "columns":
            return self._replace(columns=self.columns // ranks)
        return self


def layer_table(model: Model) -> dict[str, Weight]:
    """Gives the weights that each layer has, by their names within the layer."""
    hidden, ffn = model.hidden, model.ffn
    queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size
    return {
        "input_layernorm": Weight(1, hidden),
        "self_attn.q_proj": Weight(queries, hidden, split="rows"),
        "self_attn.k_proj": Weight(keys, hidden, split="rows"),
        "self_attn.v_proj": Weight(keys, hidden, split="rows"),
        "self_attn.o_proj": Weight(hidden, queries, split="columns"),
        "post_attention_layernorm": Weight(1, hidden),
        "mlp.gate_proj": Weight(ffn, hidden, split="rows"),
        "mlp.up_proj": Weight(ffn, hidden, split="rows"),
        "mlp.down_proj": Weight(hidden, ffn, split="columns"),
    }


def outer_table(model: Model) -> dict[str, Weight]:
    """Gives the weights outside the layers. A tied output layer is listed too."""
    return {
        EMBEDDING: Weight(model.vocab, model.hidden, split="rows"),
        FINAL_NORM: Weight(1, model.hidden),
        OUTPUT: Weight(model.vocab, model.hidden, split="rows"),
    }


def weight_shapes(model: Model) -> dict[str, tuple[int, int]]:
    """Gives the rows and columns of every weight that is stored, in the model's order."""
    outer, parts = outer_table(model), layer_table(model)
    weights = {EMBEDDING: outer[EMBEDDING]}
    for layer in range(model.layers):
        weights |= {layer_weight(layer, part): weight for part, weight in parts.items()}
    weights[FINAL_NORM] = outer[FINAL_NORM]
    if not model.tied_embeddings:
        weights[OUTPUT] = outer[OUTPUT]
    return {name: (weight.rows, weight.columns) for name, weight in weights.items()}


@dataclass(frozen=True)
class WeightCounts:
    """What one tensor-parallel rank holds of each kind of weight, in elements."""

    layer_matrices: int
    """All the matrices of one layer."""
    mlp_matrices: int
    """Those of them that belong to the MLP."""
    layer_norms: int
    final_norm: int
    vocab_matrix: int
    """The embedding, or the output layer, which has the same shape."""
    query_width: int
    """The outputs of the query projection. The widths below are those of the other projections."""
    key_width: int
    ffn_width: int
    vocab_width: int


@lru_cache(maxsize=256)  # the planner asks again for each stage of each layout that it ranks
def weight_counts(model: Model, tensor_ranks: int = 1) -> WeightCounts:
    """Sums up the table for one of `tensor_ranks` ranks, or by default for the whole model."""
    layer = {part: each.on_one_of(tensor_ranks) for part, each in layer_table(model).items()}
    outer = {name: each.on_one_of(tensor_ranks) for name, each in outer_table(model).items()}
    norms = sum(each.size for part, each in layer.items() if is_norm(layer_weight(0, part)))
    return WeightCounts(
        layer_matrices=sum(each.size for each in layer.values()) - norms,
        mlp_matrices=sum(each.size for part, each in layer.items() if part.startswith("mlp.")),
        layer_norms=norms,
        final_norm=outer[FINAL_NORM].size,
        vocab_matrix=outer[EMBEDDING].size,
        query_width=layer["self_attn.q_proj"].rows,
        key_width=layer["self_attn.k_proj"].rows,
        ffn_width=layer["mlp.up_proj"].rows,
        vocab_width=outer[EMBEDDING].rows,
    )


class Region(msgspec.Struct, frozen=True, array_like=True):
    """A rectangle of one weight. Snapshots store regions, so that any layout can read them."""

    name: str
    row: int
    column: int
    rows: int
    columns: int

    @property
    def size(self) -> int:
        return self.rows * self.columns

    def overlap(self, other: "Region") -> "Region | None":
        """Gives the rectangle that both regions cover, or None if they do not meet."""
        row, column = max(self.row, other.row), max(self.column, other.column)
        rows = min(self.row + self.rows, other.row + other.rows) - row
        columns = min(self.column + self.columns, other.column + other.columns) - column
        return Region(self.name, row, column, rows, columns) if rows > 0 and columns > 0 else None

    def inside(self, outer: "Region") -> tuple[slice, slice]:
        """Gives the slices at which this region lies in an array that holds `outer`."""
        row, column = self.row - outer.row, self.column - outer.column
        return slice(row, row + self.rows), slice(column, column + self.columns)

    def flat_range(self, start: int, stop: int) -> list["Region"]:
        """Gives the rectangles, three at most, that hold these elements in row-major order."""
        start, stop = max(start, 0), min(stop, self.size)
        regions = []
        while start < stop:
            row, column = divmod(start, self.columns)
            whole_rows = 0 if column else (stop - start) // self.columns
            columns = min(self.columns - column, stop - start)
            regions.append(
                Region(self.name, self.row + row, self.column + column, whole_rows or 1, columns)
            )
            start += regions[-1].size
        return regions


class WeightSource(Protocol):
    """Anything that weights can be read from: a seed, another framework's files, a checkpoint."""

    def read(self, region: Region) -> NDArray[np.float32]: ...
