"""Downloads and checks `model.init_from` once for all ranks, before a run is started or queued."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path

from ..checkpoint.folder import CheckpointFolder
from ..checkpoint.stored import is_checkpoint
from ..errors import UserError
from ..settings import Settings
from ..settings.data import BYTES
from .checkpoints import trained_seq_len
from .copies import Copy, readable_source
from .files import (
    TRAINED,
    description_files,
    fetch_description,
    fetch_tensors,
    find_source,
    inherited_seq_len,
    is_torch_dist,
)
from .resolving import check_shape
from .tensors import locate_tensors
from .tokenizer_files import find_tokenizer, needs_no_network


def fetch_weights(settings: Settings) -> None:
    """Downloads and checks the source, and copies what an export will need into the run.

    A run that has a checkpoint goes on from that, and needs neither the source nor room for copies.
    """
    if CheckpointFolder.of_run(Path(settings.run.dir)).steps():
        with contextlib.suppress(UserError):  # then an export looks for the originals
            _copy_tokenizer(settings, refresh=False)
        with contextlib.suppress(UserError):
            _copy_source(settings, refresh=False)
        return
    if (source := settings.model.init_from) is not None:
        folder = fetch_description(readable_source(source, settings.run.dir))
        check_shape(folder, settings.model)
        if not Path(source).is_absolute():
            fetch_tensors(source)
        if not (is_torch_dist(folder) or is_checkpoint(folder)):
            locate_tensors(folder, settings.model)
    _copy_source(settings, refresh=True)
    _copy_tokenizer(settings, refresh=True)


def _copy_tokenizer(settings: Settings, *, refresh: bool) -> None:
    name, copy = settings.data.tokenizer, Copy.of_tokenizer(Path(settings.run.dir))
    # Prepared data trains without its tokenizer, so a name is not downloaded for this.
    if name != BYTES and needs_no_network(name) and (refresh or copy.origin != name):
        _write(copy, name, find_tokenizer(readable_source(name, settings.run.dir)))


def _copy_source(settings: Settings, *, refresh: bool) -> None:
    source, copy = settings.model.init_from, Copy.of_source(Path(settings.run.dir))
    if source is not None and (refresh or copy.origin != source):
        readable = readable_source(source, settings.run.dir)
        check_shape(folder := find_source(readable), settings.model)
        files: dict[str, Path | bytes] = {**description_files(readable)}
        if is_checkpoint(folder):
            length = max(trained_seq_len(folder), inherited_seq_len(description_files(readable)))
            files[TRAINED] = json.dumps({"seq_len": length}).encode()
        _write(copy, source, files)


def _write(copy: Copy, origin: str, files: Mapping[str, Path | bytes]) -> None:
    try:
        copy.replace(origin, files)
    except OSError as error:
        raise UserError(f"cannot copy {origin} to {copy.folder}: {error.strerror}") from None
