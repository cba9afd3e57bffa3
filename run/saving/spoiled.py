"""Keeps weights that a faulty device may have spoiled from being used outside their run."""

from contextlib import suppress
from pathlib import Path

from ..checkpoint.folder import SPOILED
from ..checkpoint.snapshot import Damaged
from ..checkpoint.stored import StoredCheckpoint, is_checkpoint
from ..directory import RunDirectory
from ..errors import UserError
from ..journal.reading import read_state
from ..pretrained.checkpoints import run_around
from ..settings import Settings
from ..system.files import is_there


def why_spoiled(checkpoint: Path) -> str | None:
    """Says why not to use a checkpoint, if a rollback has set it aside or has yet to."""
    if is_there(mark := checkpoint / SPOILED):
        return f"a device may have spoiled {checkpoint}. To use it all the same, delete {mark}"
    if root := run_around(checkpoint):
        with suppress(Damaged):  # whoever opens it will say so
            step = StoredCheckpoint(checkpoint).manifest.step
            if read_state(RunDirectory(root).journal).is_in_doubt(step):
                return f"a device may have spoiled {checkpoint}, and the run will set it aside"
    return None


def refuse_spoiled(checkpoint: Path) -> None:
    """Raises UserError if `why_spoiled` has a reason."""
    if problem := why_spoiled(checkpoint):
        raise UserError(problem)


def refuse_spoiled_source(settings: Settings) -> None:
    """Does so for `model.init_from`, unless the run has a checkpoint of its own to go on from."""
    source = Path(settings.model.init_from or "")
    is_needed = source.is_absolute() and not RunDirectory.of(settings).checkpoints.steps()
    if is_needed and is_checkpoint(source):
        refuse_spoiled(source)
