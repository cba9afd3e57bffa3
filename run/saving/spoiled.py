"""Keeps weights that a faulty device may have spoiled from being used outside their run."""

from contextlib import suppress
from pathlib import Path

from ..checkpoint.folder import SPOILED, CheckpointFolder
from ..checkpoint.snapshot import Damaged
from ..checkpoint.stored import StoredCheckpoint
from ..directory import RunDirectory
from ..errors import UserError
from ..journal.reading import read_state
from ..pretrained.checkpoints import run_around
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


def refuse_spoiled_copy(copy: Path, original: Path) -> None:
    """Raises UserError if a rollback has set the original aside since the copy was made."""
    for aside in CheckpointFolder(original.parent).rewound.glob(f"*/{original.name}*"):
        with suppress(Damaged, OSError):
            if StoredCheckpoint(aside).manifest == StoredCheckpoint(copy).manifest:
                refuse_spoiled(aside)
