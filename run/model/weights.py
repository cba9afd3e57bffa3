"""The model's weights under names that no layout affects: those of Hugging Face's Llama."""

import math
import re
from collections.abc import Mapping
from typing import Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from ..settings.schema import Model

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
OUTPUT = "lm_head.weight"


def layer_weight(layer: int, part: str) -> str:
    return f"model.layers.{layer}.{part}.weight"


def is_norm(name: str) -> bool:
    return name.endswith("norm.weight")


def by_layer(norms: Mapping[str, float]) -> dict[str, float]:
    """A layer's norm is that of all its weights taken as one vector."""
    outside = {EMBEDDING: "embedding", FINAL_NORM: "final_norm", OUTPUT: "output"}
    layers: dict[str, float] = {}
    for name, norm in norms.items():
        number = re.match(r"model\.layers\.(\d+)\.", name)
        layer = f"layer_{int(number[1]):03d}" if number else outside.get(name, name)
        layers[layer] = math.hypot(layers.get(layer, 0.0), norm)
    return layers


def weight_shapes(model: Model) -> dict[str, tuple[int, int]]:
    """Rows and columns of every weight. A norm is one row."""
    hidden, kv = model.hidden, model.kv_heads * model.head_size
    parts = {
        "input_layernorm": (1, hidden),
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (kv, hidden),
        "self_attn.v_proj": (kv, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "post_attention_layernorm": (1, hidden),
        "mlp.gate_proj": (model.ffn, hidden),
        "mlp.up_proj": (model.ffn, hidden),
        "mlp.down_proj": (hidden, model.ffn),
    }
    shapes = {EMBEDDING: (model.vocab, hidden)}
    for layer in range(model.layers):
        shapes |= {layer_weight(layer, part): shape for part, shape in parts.items()}
    shapes[FINAL_NORM] = (1, hidden)
    if not model.tied_embeddings:
        shapes[OUTPUT] = (model.vocab, hidden)
    return shapes


class Region(msgspec.Struct, frozen=True, array_like=True):
    """A rectangle of one weight."""

    name: str
    row: int
    column: int
    rows: int
    columns: int

    @property
    def size(self) -> int:
        return self.rows * self.columns

    def overlap(self, other: "Region") -> "Region | None":
        row, column = max(self.row, other.row), max(self.column, other.column)
        rows = min(self.row + self.rows, other.row + other.rows) - row
        columns = min(self.column + self.columns, other.column + other.columns) - column
        return Region(self.name, row, column, rows, columns) if rows > 0 and columns > 0 else None

    def inside(self, outer: "Region") -> tuple[slice, slice]:
        """Where this region lies in an array that holds `outer`."""
        row, column = self.row - outer.row, self.column - outer.column
        return slice(row, row + self.rows), slice(column, column + self.columns)

    def flat_range(self, start: int, stop: int) -> list["Region"]:
        """The rectangles, three at most, that hold these elements in row-major order."""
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
    """Somewhere that weights come from: a seed, another framework's files, a checkpoint."""

    def read(self, region: Region) -> NDArray[np.float32]: ...
