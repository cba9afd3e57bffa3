"""Where each weight lies in a torch_dist checkpoint of Megatron's GPTModel."""

from collections.abc import Iterator
from dataclasses import dataclass

from ...run.model.weights import Region, is_norm
from ...run.settings.schema import Model
from ..model.names import TensorShare, regions_of

LAYERS = "decoder.layers."
# Megatron stores norms under Transformer Engine's names, whichever layers it ran.
_LAYER_PARTS = (
    "self_attention.linear_qkv.layer_norm_weight",
    "self_attention.linear_qkv.weight",
    "self_attention.linear_proj.weight",
    "mlp.linear_fc1.layer_norm_weight",
    "mlp.linear_fc1.weight",
    "mlp.linear_fc2.weight",
)


@dataclass(frozen=True)
class Matrix:
    """One of Megatron's parameters, whole. A stacked tensor holds that of every layer."""

    key: str
    layer: int | None
    """Its index in the stacked tensor."""
    weights: tuple[Region, ...]
    """Top to bottom."""

    @property
    def whole(self) -> Region:
        rows = sum(weight.rows for weight in self.weights)
        return Region(self.key, 0, 0, rows, self.weights[0].columns)

    def placed(self) -> Iterator[tuple[Region, Region]]:
        """Each rectangle of a weight, and its place in the matrix."""
        row = 0
        for weight in self.weights:
            yield weight, Region(self.key, row, 0, weight.rows, weight.columns)
            row += weight.rows

    def axes(self, layer: int, row: int, column: int) -> tuple[int, ...]:
        """Of these three, those that the stored tensor has."""
        inner = (column,) if is_norm(self.weights[0].name) else (row, column)
        return inner if self.layer is None else (layer, *inner)

    def shape(self, layers: int) -> tuple[int, ...]:
        return self.axes(layers, self.whole.rows, self.whole.columns)


def matrices(model: Model, stacked: bool = True) -> Iterator[Matrix]:
    def whole(name: str) -> tuple[Region, ...]:
        return tuple(regions_of(name, model, TensorShare(0, 1)))

    names = ["embedding.word_embeddings.weight", "decoder.final_layernorm.weight"]
    for name in names if model.tied_embeddings else [*names, "output_layer.weight"]:
        yield Matrix(name, None, whole(name))
    for layer in range(model.layers):
        for part in _LAYER_PARTS:
            name = f"{LAYERS}{layer}.{part}"
            key, index = (LAYERS + part, layer) if stacked else (name, None)
            yield Matrix(key, index, whole(name))


def moved(part: Region, source: Region, target: Region) -> Region:
    """The rectangle that lies in `target` as `part` does in `source`."""
    row, column = part.row - source.row + target.row, part.column - source.column + target.column
    return Region(target.name, row, column, part.rows, part.columns)
