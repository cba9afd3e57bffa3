"""Downloads and checks `model.init_from` once for all ranks, before a run is started or queued."""

import contextlib
from pathlib import Path

from ..checkpoint.folder import CheckpointFolder
from ..checkpoint.stored import is_checkpoint
from ..errors import UserError
from ..settings import Settings
from ..settings.data import BYTES
from .copies import Copy
from .files import description_files, fetch_description, fetch_tensors, find_source, is_torch_dist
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
        folder = fetch_description(source)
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
        _write(copy, name, find_tokenizer(name))


def _copy_source(settings: Settings, *, refresh: bool) -> None:
    source, copy = settings.model.init_from, Copy.of_source(Path(settings.run.dir))
    if source is not None and (refresh or copy.origin != source):
        check_shape(find_source(source), settings.model)
        _write(copy, source, description_files(source))


def _write(copy: Copy, origin: str, files: dict[str, Path]) -> None:
    try:
        copy.replace(origin, files)
    except OSError as error:
        raise UserError(f"cannot copy {origin} to {copy.folder}: {error.strerror}") from None
