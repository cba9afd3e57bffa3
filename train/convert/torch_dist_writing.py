"""Writes a torch_dist checkpoint through torch's writer, which asks for one chunk at a time."""

import io
import json
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.state_dict_saver import save

from ...run.model.weights import Region, WeightSource
from ...run.pretrained.files import TORCH_DIST
from ...run.settings.schema import Model
from .bands import bands, read_as
from .torch_dist_keys import LAYERS, Matrix, matrices, moved

_LINEARS = (
    "self_attention.linear_qkv",
    "self_attention.linear_proj",
    "mlp.linear_fc1",
    "mlp.linear_fc2",
)


def write_torch_dist(
    weights: WeightSource, model: Model, dtype: torch.dtype, step: int, folder: Path
) -> None:
    # The writer holds on to a file's tensors until it is closed, so each chunk gets its own.
    writer = FileSystemWriter(folder, single_file_per_rank=False, per_thread_copy_ahead=0)
    planner = _Planner(weights, model, dtype, dict(_objects(model, step)))
    try:
        with warnings.catch_warnings(action="ignore"):  # that there is no process group
            save({}, storage_writer=writer, planner=planner, no_dist=True)
    except CheckpointException as error:
        raise error.failures[0][0] from None
    backend = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
    (folder / TORCH_DIST).write_text(json.dumps(backend))


def _objects(model: Model, step: int) -> Iterator[tuple[str, object]]:
    """Megatron's loader asks for each module's fp8 state, even where there is none."""
    yield "common_state/shard_0_1", {"checkpoint_version": 3.0, "iteration": step}
    yield "decoder.final_layernorm._extra_state/shard_0_1", None
    for layer in range(model.layers):
        for linear in _LINEARS:
            yield f"{LAYERS}{linear}._extra_state/shard_{layer}_{model.layers}", None


class _Planner(DefaultSavePlanner):
    def __init__(
        self, weights: WeightSource, model: Model, dtype: torch.dtype, objects: dict[str, object]
    ) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._weights, self._dtype, self._objects = weights, dtype, objects
        self._items = [WriteItem(MetadataIndex(key), WriteItemType.BYTE_IO) for key in objects]
        self._bands: dict[MetadataIndex, tuple[Matrix, Region]] = {}
        for matrix in matrices(model):
            for band in bands(matrix.whole):
                offsets = torch.Size(matrix.axes(matrix.layer or 0, band.row, 0))
                sizes = torch.Size(matrix.axes(1, band.rows, band.columns))
                data = TensorWriteData(
                    ChunkStorageMetadata(offsets, sizes),
                    TensorProperties(dtype),
                    torch.Size(matrix.shape(model.layers)),
                )
                index = MetadataIndex(matrix.key, offsets)
                self._items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
                self._bands[index] = matrix, band

    def create_local_plan(self) -> SavePlan:
        return SavePlan(self._items)

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor | io.BytesIO:
        if write_item.tensor_data is None:
            content = io.BytesIO()
            torch.save([self._objects[write_item.index.fqn]], content)
            return content
        matrix, band = self._bands[write_item.index]
        parts = [
            read_as(self._weights, moved(shared, place, weight), self._dtype)
            for weight, place in matrix.placed()
            if (shared := place.overlap(band))
        ]
        return torch.cat(parts).reshape(write_item.tensor_data.chunk.sizes)
