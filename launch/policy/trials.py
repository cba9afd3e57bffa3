"""What it means when new code, given to a run by `outlast restart`, has made no step."""

from .verdict import Interruption, Verdict


def is_hardwares(why: Interruption) -> bool:
    """Whether the failure is a node's own, whatever code ran there: it is lost, or fails a check.

    Any other is put down to the new code, and so neither strikes a node nor counts as a failure.
    """
    return isinstance(why, Verdict) and (why.cause == "node_lost" or why.by_health_check)


def explain_failed_trial(why: Interruption | None, *, is_stopping: bool) -> str:
    """Says why the run goes back to its old code. `why` is None if no rank has failed."""
    if why is None:
        what = "the run is stopping" if is_stopping else "its ranks ended"
    else:
        what = f"{why.cause}: {'; '.join(why.evidence)}"
    return f"the new code made no step, so the run has gone back to the old ({what})"
