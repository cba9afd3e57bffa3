"""Reads rectangles of weights from a torch_dist checkpoint, one stored chunk at a time."""

import functools
import io
import pickle
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorStorageMetadata

from ...run.errors import UserError
from ...run.model.weights import Region
from ...run.pretrained.llama_config import CONFIG
from ...run.pretrained.tensors import check_tensors
from ...run.settings.schema import Model
from .torch_dist_keys import LAYERS, Matrix, matrices, moved

_UNREADABLE = (OSError, EOFError, RuntimeError, ValueError, pickle.UnpicklingError)


class TorchDistWeights:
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
        filled = 0
        for chunk in self._tensors[matrix.key].chunks:
            offsets, sizes = list(chunk.offsets), list(chunk.sizes)
            layer, layers = 0, 1
            if matrix.layer is not None:
                layer, layers = matrix.layer - offsets.pop(0), sizes.pop(0)
            # A norm has no axis of rows.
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
    """Megatron-LM stores its arguments, which tell what the tensors' shapes cannot."""
    from megatron.core.dist_checkpointing import load_common_state_dict

    try:
        arguments = load_common_state_dict(folder).get("args")
    except (*_UNREADABLE, CheckpointException) as error:
        unread = f"the arguments in {folder} are unreadable ({type(error).__name__})"
        print(f"outlast: {unread}, so heads, RoPE and norm_eps go unchecked", file=sys.stderr)
        return
    scaling = model.rope_scaling
    expected = {
        "num_attention_heads": (model.heads, "model.heads"),
        "rotary_base": (model.rope_theta, "model.rope_theta"),
        "norm_epsilon": (model.norm_eps, "model.norm_eps"),
        "layernorm_epsilon": (model.norm_eps, "model.norm_eps"),
        "use_rope_scaling": (scaling is not None, "model.rope_scaling"),
        "position_embedding_type": ("rope", None),
        "normalization": ("RMSNorm", None),
        "swiglu": (True, None),
        "rotary_percent": (1.0, None),
        "rotary_interleaved": (False, None),
        "apply_layernorm_1p": (False, None),
        "layernorm_zero_centered_gamma": (False, None),
    }
    if scaling:
        expected["rope_scaling_factor"] = (scaling.factor, "model.rope_scaling.factor")
    if problems := [
        f"{folder} was trained with {name}={stored}: "
        + (f"set {setting} to match." if setting else f"only {value} is supported.")
        for name, (value, setting) in expected.items()
        if (stored := getattr(arguments, name, None)) not in (None, value)
    ]:
        raise UserError("\n".join(problems))
