"""Reads and writes Megatron's torch_dist checkpoints of GPTModel, one chunk at a time.

`Matrix` says where each weight lies in such a checkpoint. `TorchDistWeights` reads through it, and
`write_torch_dist` writes through it.
"""

import functools
import io
import json
import pickle
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.state_dict_saver import save

from ...run.errors import UserError
from ...run.model.weights import Region, WeightSource, layer_table, outer_table, weight_table
from ...run.pretrained.files import TORCH_DIST
from ...run.pretrained.hf_config import CONFIG
from ...run.pretrained.tensors import check_tensors
from ...run.settings.schema import Model
from ...run.system.logs import log
from ..model.names import OUTPUT_LAYER, TensorShare, parameters_in, regions_of
from .bands import bands, read_as

LAYERS = "decoder.layers."
_UNREADABLE = (OSError, EOFError, RuntimeError, ValueError, pickle.UnpicklingError)


@dataclass(frozen=True)
class Matrix:
    """One of Megatron's parameters, whole. A stacked tensor holds that of every layer."""

    key: str
    layer: int | None
    """Its index in the stacked tensor."""
    weights: tuple[Region, ...]
    """The rectangles of weights that it is made of, in order."""
    is_vector: bool
    """A vector is one row, with its weights side by side. A matrix has them from top to bottom."""

    @property
    def whole(self) -> Region:
        *_, (_, last) = self.placed()
        return Region(self.key, 0, 0, last.row + last.rows, last.column + last.columns)

    def placed(self) -> Iterator[tuple[Region, Region]]:
        """Gives each rectangle of a weight, and its place in the matrix."""
        start = 0
        for weight in self.weights:
            row, column = (0, start) if self.is_vector else (start, 0)
            yield weight, Region(self.key, row, column, weight.rows, weight.columns)
            start += weight.columns if self.is_vector else weight.rows

    def axes(self, layer: int, row: int, column: int) -> tuple[int, ...]:
        """Keeps, of these three values, those whose axes the stored tensor has."""
        inner = (column,) if self.is_vector else (row, column)
        return inner if self.layer is None else (layer, *inner)

    def shape(self, layers: int) -> tuple[int, ...]:
        return self.axes(layers, self.whole.rows, self.whole.columns)


def matrices(model: Model, stacked: bool = True) -> Iterator[Matrix]:
    """Lists all of the model's parameters. `stacked` is whether layers share a tensor."""

    def matrix(name: str, key: str, index: int | None) -> Matrix:
        weights = tuple(regions_of(name, model, TensorShare(0, 1)))
        return Matrix(key, index, weights, weight_table(model)[weights[0].name].is_vector)

    for name in parameters_in(outer_table(model)):
        if name != OUTPUT_LAYER or not model.tied_embeddings:
            yield matrix(name, name, None)
    for layer in range(model.layers):
        # Megatron stores norms under Transformer Engine's names, whichever layers it ran.
        for part in parameters_in(layer_table(model)):
            name = f"{LAYERS}{layer}.{part}"
            yield matrix(name, LAYERS + part, layer) if stacked else matrix(name, name, None)


def moved(part: Region, source: Region, target: Region) -> Region:
    """Gives the rectangle that lies in `target` as `part` does in `source`."""
    row, column = part.row - source.row + target.row, part.column - source.column + target.column
    return Region(target.name, row, column, part.rows, part.columns)


class TorchDistWeights:
    """A source of weights that reads rectangles from a torch_dist checkpoint of any layout."""

    def __init__(self, folder: Path, model: Model) -> None:
        self._folder = folder
        try:
            metadata = FileSystemReader(folder).read_metadata()
        except (*_UNREADABLE, ImportError, AttributeError) as error:
            raise UserError(f"cannot read {folder / '.metadata'}: {error}") from None
        self._storage = metadata.storage_data
        self._tensors = {
            key: tensor
            for key, tensor in metadata.state_dict_metadata.items()
            if isinstance(tensor, TensorStorageMetadata) and _is_weight(key)
        }
        stacked = not any(key.startswith(f"{LAYERS}0.") for key in self._tensors)
        self._places: dict[str, list[tuple[Matrix, Region, Region]]] = defaultdict(list)
        wanted = {}
        for matrix in matrices(model, stacked):
            wanted[matrix.key] = matrix.shape(model.layers)
            for weight, place in matrix.placed():
                self._places[weight.name].append((matrix, weight, place))
        check_tensors(folder, {key: tuple(t.size) for key, t in self._tensors.items()}, wanted)
        if not (folder / CONFIG).exists():
            _check_arguments(folder, model)
        # Queries, keys and values are read in turn from one chunk.
        self._chunk = functools.lru_cache(maxsize=1)(self._load_chunk)

    def read(self, region: Region) -> NDArray[np.float32]:
        values = np.empty((region.rows, region.columns), np.float32)
        for matrix, weight, place in self._places[region.name]:
            if shared := weight.overlap(region):
                self._fill(values[shared.inside(region)], matrix, moved(shared, weight, place))
        return values

    def _fill(self, values: NDArray[np.float32], matrix: Matrix, wanted: Region) -> None:
        """Copies a rectangle of a matrix from the stored chunks that overlap it."""
        filled = 0
        for chunk in self._tensors[matrix.key].chunks:
            offsets, sizes = list(chunk.offsets), list(chunk.sizes)
            layer, layers = 0, 1
            if matrix.layer is not None:
                layer, layers = matrix.layer - offsets.pop(0), sizes.pop(0)
            # A vector has no axis of rows.
            held = Region(matrix.key, *[0, *offsets][-2:], *[1, *sizes][-2:])
            if 0 <= layer < layers and (shared := held.overlap(wanted)):
                stored = self._chunk(MetadataIndex(matrix.key, chunk.offsets))
                stored = stored.reshape(layers, held.rows, held.columns)[layer]
                values[shared.inside(wanted)] = stored[shared.inside(held)].float().numpy()
                filled += shared.size
        if filled != wanted.size:
            raise UserError(f"{self._folder} holds only a part of {matrix.key}")

    def _load_chunk(self, index: MetadataIndex) -> torch.Tensor:
        place = self._storage[index]
        path = self._folder / place.relative_path
        try:
            with path.open("rb") as file:
                file.seek(place.offset)
                content = io.BytesIO(file.read(place.length))
            chunk: torch.Tensor = torch.load(content, map_location="cpu", weights_only=True)
        except _UNREADABLE as error:
            raise UserError(f"cannot read {index.fqn} from {path}: {error}") from None
        return chunk.detach()


def _is_weight(key: str) -> bool:
    return not ({"optimizer", "_extra_state"} & set(key.split(".")))


def _check_arguments(folder: Path, model: Model) -> None:
    """Compares the model with Megatron-LM's stored arguments, which tell more than shapes do."""
    from megatron.core.dist_checkpointing import load_common_state_dict

    try:
        arguments = load_common_state_dict(folder).get("args")
    except (*_UNREADABLE, CheckpointException) as error:
        unread = f"the arguments in {folder} are unreadable ({type(error).__name__})"
        log.warning(f"{unread}, so heads, RoPE and norm_eps go unchecked")
        return
    scaling, options = model.rope_scaling, model.spec.megatron_options
    is_swiglu = options.get("gated_linear_unit") and options.get("activation_func") == "silu"
    is_centred = options.get("layernorm_zero_centered_gamma", False)
    expected = {
        "num_attention_heads": (model.heads, "model.heads"),
        "kv_channels": (model.head_size, "model.head_dim"),
        "rotary_base": (model.rope_theta, "model.rope_theta"),
        "norm_epsilon": (model.norm_eps, "model.norm_eps"),
        "layernorm_epsilon": (model.norm_eps, "model.norm_eps"),
        "use_rope_scaling": (scaling is not None, "model.rope_scaling"),
        "position_embedding_type": ("rope", None),
        "normalization": (options.get("normalization", "LayerNorm"), None),
        "swiglu": (bool(is_swiglu), None),
        "window_size": (None, None),
        "rotary_percent": (1.0, None),
        "rotary_interleaved": (options.get("rotary_interleaved", False), None),
        "apply_layernorm_1p": (is_centred, None),
        "layernorm_zero_centered_gamma": (is_centred, None),
    }
    if scaling:
        expected["rope_scaling_factor"] = (scaling.factor, "model.rope_scaling.factor")
    problems = []
    for name, (value, setting) in expected.items():
        stored = getattr(arguments, name, None)
        if stored not in (None, value):
            remedy = f"set {setting} to match" if setting else f"only {value} is supported"
            problems.append(f"{folder} was trained with {name}={stored}: {remedy}.")
    if problems:
        raise UserError("\n".join(problems))


def write_torch_dist(
    weights: WeightSource, model: Model, dtype: torch.dtype, step: int, folder: Path
) -> None:
    """Writes the weights as a checkpoint that Megatron loads in any layout."""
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
    """Gives the entries that are not tensors. Megatron's loader wants fp8 state, even if empty."""
    yield "common_state/shard_0_1", {"checkpoint_version": 3.0, "iteration": step}
    yield "decoder.final_layernorm._extra_state/shard_0_1", None
    modules = dict.fromkeys(name.rpartition(".")[0] for name in parameters_in(layer_table(model)))
    for layer in range(model.layers):
        for module in modules:
            yield f"{LAYERS}{module}._extra_state/shard_{layer}_{model.layers}", None


class _Planner(DefaultSavePlanner):
    """Hands torch's writer one band of a weight at a time, read only when it is asked for."""

    def __init__(
        self, weights: WeightSource, model: Model, dtype: torch.dtype, objects: dict[str, object]
    ) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._weights = weights
        self._dtype = dtype
        self._objects = objects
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
        return torch.cat(parts, dim=int(matrix.is_vector)).reshape(
            write_item.tensor_data.chunk.sizes
        )
