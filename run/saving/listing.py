"""Lists a run's checkpoints, with what its journal says of their checks for silent corruption."""

from pathlib import Path

from ..checkpoint.folder import ListedCheckpoint, list_checkpoints
from ..checkpoint.stored import DESCRIPTION
from ..directory import RunDirectory
from ..errors import UserError
from ..journal.reading import read_state
from ..system.files import is_there
from .description import carried_files, read_schedule
from .store import newest_up_to


def list_with_coverage(run: RunDirectory) -> list[ListedCheckpoint]:
    """Verifies and describes each checkpoint."""
    listing = list_checkpoints(run.checkpoints)
    state, steps = read_state(run.journal), [each.step for each in listing]
    coverage = state.coverage
    older = newest_up_to(steps, coverage.sound_steps()) - {max(steps, default=0)}
    for each in listing:
        if each.valid and (problem := _why_not_standalone(Path(each.path))):
            each.valid, each.problem = False, problem
        if each.step <= (coverage.checked_step or 0):
            each.unchecked = coverage.unchecked.gaps(each.step)
            each.checked = not each.unchecked
        if each.step <= (coverage.peers_step or 0):
            each.checked_by_peers = not coverage.unchecked_by_peers.through(each.step)
        each.for_rollback = each.step in older
        each.spoiled = state.is_in_doubt(each.step)
    return listing


def _why_not_standalone(checkpoint: Path) -> str | None:
    """Says why a copy would be refused. A script's checkpoint, or one of format 1, has no files."""
    try:
        if is_there(checkpoint / DESCRIPTION) or carried_files(checkpoint):
            read_schedule(checkpoint)
    except UserError as error:
        if is_there(checkpoint):  # a live run may have just pruned it
            return f"its run can resume from it, but a copy would be refused: {error}"
    return None
