"""Finds and downloads the files that `model.init_from` names.

A source's description is its small files: its configs and its tokenizer.
"""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from ..checkpoint.stored import is_checkpoint
from ..errors import UserError
from ..system.files import is_file, is_folder, is_there
from .copies import Copy
from .hf_config import CONFIG, GENERATION_CONFIG, read_object
from .hub import download
from .tokenizer_files import TOKENIZER, TOKENIZER_FILES, files_in

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
TORCH_DIST = "metadata.json"
TRAINED = "outlast_training.json"
"""In a run's copy of the description: the longest `seq_len` of the runs that it continues."""
_TRACKER = "latest_checkpointed_iteration.txt"
_DESCRIPTION = [CONFIG, GENERATION_CONFIG, *TOKENIZER_FILES]


def find_source(source: str) -> Path:
    """Gives the source's folder, or for a name the cached one. It never uses the network."""
    if Path(source).is_absolute():
        if is_file(Path(source)):
            raise UserError(f"model.init_from={source} is a file. Name the folder that holds it.")
        if not is_folder(Path(source)):
            raise UserError(f"model.init_from={source}: there is no such folder")
        return _newest_iteration(Path(source))
    if (folder := _cached(source)) is None:
        raise UserError(
            f"model.init_from={source}: it is not in this node's Hugging Face cache. Put HF_HOME "
            f"on a file system that all nodes share, and run `hf download {source}`."
        )
    return folder


def is_torch_dist(folder: Path) -> bool:
    return is_file(folder / TORCH_DIST) and is_file(folder / ".metadata")


def _newest_iteration(folder: Path) -> Path:
    """Gives the newest checkpoint in Megatron-LM's save folder, or any other folder as it is."""
    if not is_file(folder / _TRACKER):
        return folder
    latest = (folder / _TRACKER).read_text(errors="replace").strip()
    inner = folder / (f"iter_{int(latest):07d}" if latest.isdecimal() else "release")
    if not is_torch_dist(inner):
        raise UserError(f"{folder / _TRACKER} points to {inner}, which is no torch_dist checkpoint")
    return inner


def _cached(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(name, CONFIG)
    except ValueError:
        raise UserError(f"model.init_from={name}: is neither a folder nor a model's name") from None
    return Path(config).parent if isinstance(config, str) else None


def fetch_description(source: str) -> Path:
    """Gives the source's folder, after downloading a name's description if it is not cached."""
    if Path(source).is_absolute():
        return find_source(source)
    folder = _cached(source)
    if folder is None or not is_there(folder / TOKENIZER):
        try:
            folder = _download(source, _DESCRIPTION, folder.name if folder else None)
        except UserError:
            if folder is None:  # else it is cached, and may well have no tokenizer
                raise
    return folder


def description_files(source: str) -> dict[str, Path]:
    """Gives the source's configs and tokenizer, by their names in its folder."""
    folder = fetch_description(source)
    if is_checkpoint(folder):  # it passes on those of its own source
        return description_in(Copy.of_source(folder).folder)
    if not Path(source).is_absolute() and not is_there(folder / GENERATION_CONFIG):
        # Whoever filled the cache may have asked for fewer files. Offline, it is all there is.
        with contextlib.suppress(UserError):
            _download(source, _DESCRIPTION, folder.name)
    return description_in(folder)


def description_in(folder: Path) -> dict[str, Path]:
    return files_in(folder, [*_DESCRIPTION, TRAINED])


def inherited_seq_len(description: Mapping[str, Path]) -> int:
    """Gives the length that the source was trained at, or 0 if it is no checkpoint of Outlast's."""
    if TRAINED not in description:
        return 0
    if not isinstance(length := read_object(description[TRAINED]).get("seq_len"), int):
        raise UserError(f"{description[TRAINED]} has no seq_len")
    return length


def fetch_tensors(name: str) -> None:
    """Downloads the weights of the revision whose config.json is cached, so that the two agree."""
    folder = fetch_description(name)
    if not is_there(folder / WEIGHTS) and not is_there(folder / WEIGHTS_INDEX):
        _download(name, [WEIGHTS, WEIGHTS_INDEX], folder.name, progress=True)
    if missing := [file.name for file in weight_files(folder) if not is_there(file)]:
        _download(name, missing, folder.name, progress=True)


def _download(name: str, files: list[str], revision: str | None, progress: bool = False) -> Path:
    return download(name, files, f"model.init_from={name}", revision, progress=progress)


def weight_files(folder: Path) -> list[Path]:
    """Gives the safetensors files that hold a model's weights, or raises UserError."""
    if is_there(folder / WEIGHTS):
        return [folder / WEIGHTS]
    if not is_there(folder / WEIGHTS_INDEX):
        raise UserError(
            f"{folder} has neither {WEIGHTS} nor {WEIGHTS_INDEX}, and is no torch_dist checkpoint. "
            "Pickled weights, such as pytorch_model.bin, are not read."
        )
    files = read_object(folder / WEIGHTS_INDEX).get("weight_map")
    if not isinstance(files, dict):
        raise UserError(f"{folder / WEIGHTS_INDEX} has no weight_map")
    return sorted({folder / str(file) for file in files.values()})
