"""A checkpoint's weights as a folder for other programs, which appears whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import torch

from ...run.errors import UserError
from ...run.model.weights import WeightSource
from ...run.pretrained.hf_config import CONFIG
from ...run.pretrained.tokenizer_files import TOKENIZER
from ...run.settings import Settings
from ...run.settings.data import BYTES
from ...run.system.files import sync_folder
from .description import write_description, write_json
from .hugging_face import write_safetensors

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def write_model(
    settings: Settings,
    weights: WeightSource,
    step: int,
    folder: Path,
    form: Literal["hf", "megatron"] = "hf",
    precision: Literal["fp32", "bf16", "fp16"] | None = None,
    averaged: Sequence[int] = (),
) -> None:
    """Fills a folder with the weights, in either format, and with their tokenizer and configs.

    If the weights are a mean, `averaged` has its steps, and `step` is the last of them.
    """
    if precision is None:
        precision = "fp32" if settings.train.precision == "fp32" else "bf16"
    name = _DTYPES[precision]
    dtype = getattr(torch, name)
    config = write_description(settings, folder)
    if form == "hf":
        write_safetensors(weights, settings.model, dtype, folder)
    else:
        from .torch_dist import write_torch_dist

        write_torch_dist(weights, settings.model, dtype, step, folder)
    origin: dict[str, object] = {"version": 1, "step": step}
    if averaged:
        origin["averaged"] = list(averaged)
    if settings.data.tokenizer == BYTES and (folder / TOKENIZER).exists():
        origin["tokenizer"] = BYTES
    config |= {"torch_dtype": name, "dtype": name, "outlast": origin}
    # The config comes last, so that what a kill leaves behind is not taken for a model.
    write_json(folder / CONFIG, config)


@contextmanager
def new_folder(output: Path) -> Iterator[Path]:
    """Gives a hidden folder to fill, which then becomes `output`."""
    output = Path(os.path.realpath(output))
    partial = output.parent / f".{output.name[:200]}.{secrets.token_hex(4)}.partial"
    try:
        if output.exists() and (not output.is_dir() or any(output.iterdir())):
            raise UserError(f"{output} already exists. Remove it, or choose another --output.")
        if output.is_mount() or output == Path.cwd():
            raise UserError(f"{output} cannot be replaced. Try --output {output / 'model'}.")
        partial.mkdir(parents=True)
        yield partial
        for path in partial.rglob("*"):
            if path.is_dir():
                sync_folder(path)
                continue
            with path.open("rb") as file:
                os.fsync(file.fileno())
        sync_folder(partial)
        partial.rename(output)  # fails if something has been put there meanwhile
        sync_folder(output.parent)
    except OSError as error:
        raise UserError(f"cannot export to {output}: {error}") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
