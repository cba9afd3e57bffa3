"""Gives a run its own copy of the checkpoint that `model.init_from` names, for as long as needed.

The run that wrote that checkpoint may prune it while ours is queued. The copy is made of hard
links where the file system allows, and leaves no mark in the source.
"""

import contextlib
from pathlib import Path

from ..checkpoint.snapshot import Damaged
from ..checkpoint.stored import DESCRIPTION, MANIFEST, StoredCheckpoint, is_checkpoint, shard_name
from ..directory import RunDirectory
from ..errors import UserError
from ..pretrained.copies import Copy, is_gone, readable_source
from ..pretrained.fetching import fetch_weights
from ..pretrained.resolving import check_shape
from ..settings import Settings
from ..system.files import is_folder, is_same, is_there
from ..system.logs import log
from .description import carried_files, describe
from .locating import run_of, schedule_of
from .readers import reading
from .spoiled import refuse_spoiled, refuse_spoiled_copy


def fetch_source(settings: Settings) -> None:
    """Checks `model.init_from` and takes what the run needs of it, before it starts or queues."""
    if not RunDirectory.of(settings).checkpoints.steps():
        keep_initial_checkpoint(settings)
    fetch_weights(settings)


def require_initial_weights(settings: Settings) -> None:
    """Raises UserError if the run could not start from step 0, since its source has gone."""
    if (source := settings.model.init_from) and is_gone(readable_source(source, settings.run.dir)):
        raise UserError(
            f"step 0 is the weights of model.init_from={source}, and there is no such folder any "
            "more. Put it back, or choose a step that has a checkpoint."
        )


def keep_initial_checkpoint(settings: Settings) -> None:
    """Takes the copy if the source is a checkpoint, and removes one of any other source."""
    source, copy = Path(settings.model.init_from or ""), Copy.of_weights(Path(settings.run.dir))
    if source.is_absolute() and is_same(source, copy.folder):  # the user names the copy itself
        return
    try:
        if source.is_absolute() and is_checkpoint(source):
            refuse_spoiled(source)
            check_shape(source, settings.model)
            _take(source, copy)
        elif copy.origin == str(source) and not is_there(source):
            refuse_spoiled_copy(copy.folder, source)
        else:
            copy.remove()
    except Damaged as error:
        raise UserError(f"model.init_from={source} is damaged: {error}") from None
    except OSError as error:
        raise UserError(
            f"cannot copy model.init_from={source} to {copy.folder}: {error.strerror} "
            f"({error.filename})"
        ) from None


def _take(source: Path, copy: Copy) -> None:
    original, run = StoredCheckpoint(source), run_of(source)
    step = original.manifest.step
    with reading(run, step) if run else contextlib.nullcontext():
        if copy.origin != str(source) or not _holds(copy.folder, original):
            if copy.origin is None and is_folder(copy.folder):
                raise UserError(f"{copy.folder} is needed for model.init_from. Move it away.")
            copy.remove()
            log.info(f"linking or copying {source} to {copy.folder}")
            copy.replace(str(source), _files_of(original), link=True)
        if not is_there(copy.folder / DESCRIPTION):  # it has format 1
            describe(copy.folder, step, schedule_of(source))


def _holds(folder: Path, checkpoint: StoredCheckpoint) -> bool:
    try:
        return StoredCheckpoint(folder).manifest == checkpoint.manifest
    except Damaged:
        return False


def _files_of(checkpoint: StoredCheckpoint) -> dict[str, Path]:
    """Lists a checkpoint's own files, without its marks or what users have put beside them."""
    folder, names = checkpoint.folder, [*map(shard_name, range(checkpoint.ranks)), MANIFEST]
    if is_there(folder / DESCRIPTION):
        names += [DESCRIPTION, *carried_files(folder)]
    return {name: (folder / name).resolve() for name in names}
