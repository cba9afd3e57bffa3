"""Keeps a run that has lost all its checkpoints from starting again at step 0 unasked."""

import shlex

from .. import requests
from ..directory import RunDirectory
from ..journal.state import RunState
from ..system.files import names_in


def checkpoints_are_lost(run: RunDirectory, state: RunState) -> bool:
    """Whether a start would find nothing to resume from, though the run has saved or was forked.

    A complete save that is still pending counts as a checkpoint, and a rewind to step 0 that is
    still waiting counts as asking to start over.
    """
    checkpoints = run.checkpoints
    if not state.saved_step or checkpoints.steps():
        return False
    if any(
        checkpoints.is_complete(*save)
        for save in checkpoints.pending()
        if not state.is_void(save[0])
    ):
        return False
    asks = (asked.request for asked in requests.waiting(run) if asked.name not in state.answers)
    return not any(isinstance(ask, requests.Rewind) and ask.step == 0 for ask in asks)


def explain_lost_checkpoints(run: RunDirectory, saved_step: int) -> str:
    checkpoints = run.checkpoints
    aside = (
        f" Damaged ones were set aside in {checkpoints.damaged}."
        if names_in(checkpoints.damaged)
        else ""
    )
    return (
        f"the run has saved step {saved_step}, but {checkpoints.folder} has no sound checkpoint."
        f"{aside} {how_to_go_on(run)}"
    )


def how_to_go_on(run: RunDirectory) -> str:
    rewind = f"outlast rewind {shlex.quote(str(run.root))} --to 0"
    return f"Put one back, or start over from step 0 with `{rewind}`."
