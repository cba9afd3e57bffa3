"""The model's weights at its size: their names, their shapes, and how ranks split them.

The table comes from the family's spec. Its names are Hugging Face's, which no layout affects.
Initialisation, snapshots, conversion, parameter counts, FLOPs and the plan all derive from it.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple, Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from ..families.spec import EMBEDDING as EMBEDDING
from ..families.spec import FINAL_NORM as FINAL_NORM
from ..families.spec import OUTPUT as OUTPUT
from ..families.spec import Init, Weight, Width
from ..settings.schema import Model


def layer_weight(layer: int, part: str) -> str:
    """Gives the full name of a layer's weight, such as its `mlp.up_proj.weight`."""
    return f"model.layers.{layer}.{part}"


def by_layer(norms: Mapping[str, float]) -> dict[str, float]:
    """Combines weights' Euclidean norms into one for each layer, as if they were one vector."""
    outside = {EMBEDDING: "embedding", FINAL_NORM: "final_norm", OUTPUT: "output"}
    layers: dict[str, float] = {}
    for name, norm in norms.items():
        number = re.match(r"model\.layers\.(\d+)\.", name)
        layer = f"layer_{int(number[1]):03d}" if number else outside.get(name, name)
        layers[layer] = math.hypot(layers.get(layer, 0.0), norm)
    return layers


class SizedWeight(NamedTuple):
    """One of the spec's weights, with numbers for its shape."""

    rows: int
    """A matrix has a row for each of its outputs. A vector is one row."""
    columns: int
    split: Literal["rows", "columns"] | None
    """None if every tensor-parallel rank holds all of it."""
    is_vector: bool
    megatron: str
    init: Init

    @property
    def size(self) -> int:
        return self.rows * self.columns

    def on_one_of(self, ranks: int) -> "SizedWeight":
        """Gives the part that one of this many tensor-parallel ranks holds."""
        if self.split == "rows":
            return self._replace(rows=self.rows // ranks)
        if self.split == "columns":
            return self._replace(columns=self.columns // ranks)
        return self


def _widths(model: Model) -> dict[Width, int]:
    return {
        "hidden": model.hidden,
        "ffn": model.ffn,
        "queries": model.heads * model.head_size,
        "keys": model.kv_heads * model.head_size,
        "head_dim": model.head_size,
        "vocab": model.vocab,
    }


def _sized(weights: Sequence[Weight], model: Model) -> dict[str, SizedWeight]:
    widths, table = _widths(model), {}
    for weight in weights:
        rows, columns = [1, *(widths[axis] for axis in weight.shape)][-2:]
        split: Literal["rows", "columns"] | None = None
        if weight.split:
            split = "columns" if weight.split == weight.shape[-1] else "rows"
        is_vector = len(weight.shape) == 1
        table[weight.name] = SizedWeight(
            rows, columns, split, is_vector, weight.megatron, weight.init
        )
    return table


def layer_table(model: Model) -> dict[str, SizedWeight]:
    """Gives the weights that each layer has, by their names within the layer."""
    return _sized(model.spec.layer_weights, model)


def outer_table(model: Model) -> dict[str, SizedWeight]:
    """Gives the weights outside the layers. A tied output layer is listed too."""
    return _sized(model.spec.outer_weights, model)


@lru_cache(maxsize=8)
def weight_table(model: Model) -> Mapping[str, SizedWeight]:
    """Gives every weight that is stored, in the model's order."""
    outer, parts = outer_table(model), layer_table(model)
    weights = {EMBEDDING: outer.pop(EMBEDDING)}
    for layer in range(model.layers):
        weights |= {layer_weight(layer, part): weight for part, weight in parts.items()}
    if model.tied_embeddings:
        del outer[OUTPUT]
    return weights | outer


def weight_shapes(model: Model) -> dict[str, tuple[int, int]]:
    """Gives the rows and columns of each weight in `weight_table`."""
    return {name: (weight.rows, weight.columns) for name, weight in weight_table(model).items()}


@dataclass(frozen=True)
class WeightCounts:
    """What one tensor-parallel rank holds of each kind of weight, in elements."""

    layer_matrices: int
    """All the matrices of one layer."""
    mlp_matrices: int
    """Those of them that belong to the MLP."""
    layer_vectors: int
    """The norms and biases of one layer."""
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
    layer = [each.on_one_of(tensor_ranks) for each in layer_table(model).values()]
    outer = {name: each.on_one_of(tensor_ranks) for name, each in outer_table(model).items()}
    matrices = [each for each in layer if not each.is_vector]
    widths = {name: width // tensor_ranks for name, width in _widths(model).items()}
    return WeightCounts(
        layer_matrices=sum(each.size for each in matrices),
        mlp_matrices=sum(each.size for each in matrices if each.megatron.startswith("mlp.")),
        layer_vectors=sum(each.size for each in layer if each.is_vector),
        final_norm=sum(each.size for each in outer.values() if each.is_vector),
        vocab_matrix=outer[EMBEDDING].size,
        query_width=widths["queries"],
        key_width=widths["keys"],
        ffn_width=widths["ffn"],
        vocab_width=widths["vocab"],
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
