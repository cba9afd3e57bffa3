"""Lists a run's checkpoints, with what its journal says of their checks for silent corruption."""

from ..checkpoint.folder import ListedCheckpoint, list_checkpoints
from ..directory import RunDirectory
from ..journal.reading import read_state
from .store import newest_up_to


def list_with_coverage(run: RunDirectory) -> list[ListedCheckpoint]:
    """Verifies and describes each checkpoint."""
    listing = list_checkpoints(run.checkpoints)
    state, steps = read_state(run.journal), [each.step for each in listing]
    coverage = state.coverage
    older = newest_up_to(steps, coverage.sound_steps()) - {max(steps, default=0)}
    for each in listing:
        if each.step <= (coverage.checked_step or 0):
            each.unchecked = coverage.unchecked.gaps(each.step)
            each.checked = not each.unchecked
        if each.step <= (coverage.peers_step or 0):
            each.checked_by_peers = not coverage.unchecked_by_peers.through(each.step)
        each.for_rollback = each.step in older
        each.spoiled = state.is_in_doubt(each.step)
    return listing
