"""A checkpoint's weights as a folder for other programs, which appears whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch

from ...run.errors import UserError
from ...run.model.weights import WeightSource
from ...run.pretrained.llama_config import CONFIG, GENERATION_CONFIG, llama_config
from ...run.pretrained.tokenizer_files import TOKENIZER
from ...run.settings import Settings
from ...run.settings.data import BYTES
from ...run.system.files import sync_folder
from ...run.system.logs import log
from .description import generation_config, model_config, write_json, write_tokenizer
from .hugging_face import write_safetensors
from .special_tokens import SourceModel, SpecialTokens, UnknownTokenizer

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def write_model(
    settings: Settings,
    weights: WeightSource,
    step: int,
    folder: Path,
    form: Literal["hf", "megatron"] = "hf",
    precision: Literal["fp32", "bf16", "fp16"] | None = None,
) -> None:
    name = _DTYPES[precision or ("fp32" if settings.train.precision == "fp32" else "bf16")]
    dtype, model = getattr(torch, name), settings.model
    config = _write_description(settings, folder)
    if form == "hf":
        write_safetensors(weights, model, dtype, folder)
    else:
        from .torch_dist import write_torch_dist

        write_torch_dist(weights, model, dtype, step, folder)
    origin: dict[str, object] = {"version": 1, "step": step}
    if settings.data.tokenizer == BYTES and (folder / TOKENIZER).exists():
        origin["tokenizer"] = BYTES
    config |= {"torch_dtype": name, "dtype": name, "outlast": origin}
    # Last, so that what a kill leaves behind is not taken for a model.
    write_json(folder / CONFIG, config)


def _write_description(settings: Settings, folder: Path) -> dict[str, Any]:
    """Writes the tokenizer and generation_config.json, and gives the content of config.json."""
    try:
        special = SpecialTokens.of(settings, log.warning)
    except UnknownTokenizer as error:
        log.warning(f"the export has no tokenizer: {error}")
        source = SourceModel.of(settings, log.warning)
        if GENERATION_CONFIG in source.files:
            write_json(folder / GENERATION_CONFIG, source.read(GENERATION_CONFIG))
        unknown = {"bos_token_id": None, "eos_token_id": None}
        return unknown | llama_config(settings.model, settings.train.seq_len, source.read(CONFIG))
    tokenizer_config = write_tokenizer(special, settings.train.seq_len, folder)
    if (generation := generation_config(special, tokenizer_config)) is not None:
        write_json(folder / GENERATION_CONFIG, generation)
    return model_config(settings, special, tokenizer_config)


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
