"""What one of Outlast's own checkpoints says of its model, and whether that is undamaged."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from ..checkpoint.stored import DESCRIPTION
from ..errors import UserError
from ..settings.schema import Model
from ..settings.stored import SETTINGS
from ..system.files import is_file, is_folder, is_there
from ..system.small_files import MALFORMED
from .copies import load_stored_settings


def run_around(checkpoint: Path) -> Path | None:
    """Gives the folder of the run in whose `checkpoints` this one lies."""
    run = checkpoint.parent.parent
    return run if checkpoint.parent.name == "checkpoints" and is_folder(run / "journal") else None


def trained_with(checkpoint: Path) -> tuple[Model, str]:
    """Gives a checkpoint's model and the name of its tokenizer. It reads none of the shards."""
    if not is_there(checkpoint / DESCRIPTION) and (run := run_around(checkpoint)):
        settings = load_stored_settings(run / SETTINGS)
        return settings.model, settings.data.tokenizer
    with reading_description(checkpoint) as described:
        tokenizer = described["settings"]["data"]["tokenizer"]
        return Model.model_validate(described["model"]), str(tokenizer)


def trained_seq_len(checkpoint: Path) -> int:
    """Gives the length of the sequences that a checkpoint was trained on."""
    if not is_there(checkpoint / DESCRIPTION) and (run := run_around(checkpoint)):
        return load_stored_settings(run / SETTINGS).train.seq_len
    with reading_description(checkpoint) as described:
        return int(described["settings"]["train"]["seq_len"])


@contextmanager
def reading_description(checkpoint: Path) -> Iterator[dict[str, Any]]:
    """Gives the content of `run.json`, and turns damage, or a failure to use it, into UserError."""
    path = checkpoint / DESCRIPTION
    try:
        described = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
        _verify(checkpoint, described)
        yield described
    except FileNotFoundError:
        raise UserError(
            f"{checkpoint} has no {DESCRIPTION}, which would say what model it holds. A checkpoint "
            "of format 1 has none, nor has a script's. Use it inside its run."
        ) from None
    except OSError as error:
        raise UserError(f"cannot read {error.filename or path}: {error.strerror}") from None
    except (*MALFORMED, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged, or from a newer Outlast: {str(error)[:200]}") from None


def with_checksums(checkpoint: Path, described: dict[str, Any], files: list[str]) -> dict[str, Any]:
    """Adds to the content of `run.json` its own checksum, and those of the files beside it.

    Another digit in a RoPE base still parses, and would give an export that is silently wrong.
    """
    described = described | {"files": {name: _file_checksum(checkpoint / name) for name in files}}
    return described | {"checksum": _content_checksum(described)}


def _verify(checkpoint: Path, described: dict[str, Any]) -> None:
    if (stated := described.pop("checksum", None)) is None:
        return
    way_out = (
        "Copy the whole folder again. If it was edited on purpose, delete the key `checksum` from "
        f"its {DESCRIPTION}."
    )
    if stated != _content_checksum(described):
        raise UserError(f"{checkpoint / DESCRIPTION} fails its checksum. {way_out}")
    for name, checksum in dict(described["files"]).items():
        if not is_file(path := checkpoint / name):
            raise UserError(f"{path} is missing. {way_out}")
        if _file_checksum(path) != checksum:
            raise UserError(f"{path} fails its checksum. {way_out}")


def _content_checksum(described: dict[str, Any]) -> str:
    """Hashes the values and not their spelling, so that other line ends do no harm."""
    return xxhash.xxh3_128_hexdigest(json.dumps(described, sort_keys=True).encode())


def _file_checksum(path: Path) -> str:
    return xxhash.xxh3_128_hexdigest(path.read_bytes())
