"""Checks that stored tensors are exactly a model's. Needs no torch."""

from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open

from ..errors import UserError
from ..model.weights import OUTPUT, weight_table
from ..settings.schema import Model
from .files import weight_files


def locate_tensors(folder: Path, model: Model) -> dict[str, Path]:
    """Gives each tensor's file. Raises UserError unless the tensors are exactly this model's."""
    files, shapes = {}, {}
    for file in weight_files(folder):
        try:
            with safe_open(file, "numpy") as opened:
                # Old files store RoPE's frequencies, which follow from the config.
                for name in (key for key in list(opened.keys()) if not key.endswith(".inv_freq")):
                    tensor = opened.get_slice(name)
                    files[name], shapes[name] = file, tuple(tensor.get_shape())
                    if (dtype := tensor.get_dtype()) not in ("BF16", "F16", "F32"):
                        raise UserError(f"{file}: {name} is {dtype}, not BF16, F16 or F32")
        except (OSError, SafetensorError) as error:
            raise UserError(f"cannot read {file}: {error}") from None
    stores_head = model.model_copy(update={"tied_embeddings": False}) if OUTPUT in files else model
    check_tensors(folder, shapes, stored_shapes(stores_head))
    return files


def stored_shapes(model: Model) -> dict[str, tuple[int, ...]]:
    """Gives the weights' shapes as Hugging Face's files have them, where a vector has one axis."""
    return {
        name: (weight.columns,) if weight.is_vector else (weight.rows, weight.columns)
        for name, weight in weight_table(model).items()
    }


def check_tensors(
    folder: Path, found: Mapping[str, tuple[int, ...]], wanted: Mapping[str, tuple[int, ...]]
) -> None:
    """Raises UserError that names the tensors that are missing, unexpected or misshapen."""
    groups = {
        "missing": [name for name in wanted if name not in found],
        "unexpected": [name for name in found if name not in wanted],
        "of another shape": [
            f"{name} is {list(found[name])}, not {list(shape)}"
            for name, shape in wanted.items()
            if found.get(name, shape) != shape
        ],
    }
    lines = [
        f"\n  {kind}: {'; '.join(names[:4])}" + (f"; {len(names) - 4} more" if names[4:] else "")
        for kind, names in groups.items()
        if names
    ]
    if lines:
        raise UserError(f"the tensors in {folder} do not fit the model:{''.join(lines)}")
