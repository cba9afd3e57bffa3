"""Reads and writes the safetensors files of a Hugging Face model's folder."""

import json
import math
import struct
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import safe_open

from ...run.errors import UserError
from ...run.model.weights import EMBEDDING, OUTPUT, Region, WeightSource, weight_shapes
from ...run.pretrained.files import WEIGHTS, WEIGHTS_INDEX
from ...run.pretrained.tensors import locate_tensors, stored_shapes
from ...run.settings.schema import Model
from .bands import bands, read_as

SHARD_BYTES = 5 * 10**9
_DTYPE_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}


class HuggingFaceWeights:
    """A source of weights that reads rectangles from a folder's safetensors files."""

    def __init__(self, folder: Path, model: Model) -> None:
        self._files = locate_tensors(folder, model)
        self._stores_tied_copy = model.tied_embeddings and OUTPUT in self._files

    def read(self, region: Region) -> NDArray[np.float32]:
        values = self._read(region.name, region)
        has_copy = self._stores_tied_copy and region.name == EMBEDDING
        if has_copy and not np.array_equal(values, self._read(OUTPUT, region)):
            raise UserError(
                f"{self._files[OUTPUT]}: {OUTPUT} differs from {EMBEDDING}, although config.json "
                "has tie_word_embeddings=true"
            )
        return values

    def _read(self, name: str, region: Region) -> NDArray[np.float32]:
        rows = slice(region.row, region.row + region.rows)
        columns = slice(region.column, region.column + region.columns)
        # The file is opened anew each time, so that pages already read do not stay resident.
        with safe_open(self._files[name], "pt") as file:
            stored = file.get_slice(name)
            is_vector = len(stored.get_shape()) == 1
            values: torch.Tensor = stored[columns][None] if is_vector else stored[rows, columns]
            return values.to(torch.float32, copy=True).numpy()


def write_safetensors(
    weights: WeightSource, model: Model, dtype: torch.dtype, folder: Path
) -> None:
    """Writes the weights as one file, or as several with an index."""
    sizes = {name: math.prod(dims) * dtype.itemsize for name, dims in weight_shapes(model).items()}
    shards: list[dict[str, int]] = []
    for name, size in sizes.items():
        if not shards or sum(shards[-1].values()) + size > SHARD_BYTES:
            shards.append({})
        shards[-1][name] = size
    if len(shards) == 1:
        _write_shard(weights, model, dtype, sizes, folder / WEIGHTS)
        return
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        _write_shard(weights, model, dtype, shard, folder / file)
        weight_map |= dict.fromkeys(shard, file)
    index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
    (folder / WEIGHTS_INDEX).write_text(json.dumps(index, indent=2))


def _write_shard(
    weights: WeightSource, model: Model, dtype: torch.dtype, sizes: dict[str, int], path: Path
) -> None:
    """Writes one file band by band. The safetensors library would need it all in memory."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    stored, shapes = stored_shapes(model), weight_shapes(model)
    offset = 0
    for name, size in sizes.items():
        span = [offset, offset + size]
        header[name] = {"dtype": _DTYPE_NAMES[dtype], "shape": stored[name], "data_offsets": span}
        offset += size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name in sizes:
            for band in bands(Region(name, 0, 0, *shapes[name])):
                file.write(read_as(weights, band, dtype).view(torch.uint8).numpy().data)
