"""What it means when new code, given to a run by `outlast restart`, has made no step."""

from .verdict import Interruption, PlannedRestart, Verdict


def is_hardwares(why: Interruption) -> bool:
    """Whether the failure is a node's own, whatever code ran there: it is lost, or fails a check.

    Any other is put down to the new code, and so neither strikes a node nor counts as a failure.
    """
    if not isinstance(why, Verdict):
        return False
    has_erred = why.check is not None and why.removes_nodes
    return why.cause == "node_lost" or why.by_health_check or has_erred


def going_back(why: Interruption | None, *, is_stopping: bool) -> PlannedRestart:
    """Gives the restart that goes back to the old code. With no `why`, no rank failed."""
    what = why.cause if why else "the run is stopping" if is_stopping else "its ranks ended"
    reason = f"the new code made no step ({what}), so the run has gone back to the old"
    return PlannedRestart(reason, details=why.evidence if why else ())
