"""Undoes the steps that a faulty device may have spoiled, by asking for a rewind.

A request outlives the rank, the supervisor and the job, and is applied exactly once.
"""

from .. import requests
from ..directory import RunDirectory
from ..journal.reading import read_state


def undo_steps_after(run: RunDirectory, sound_step: int, keep: int) -> str:
    """Asks to go back to the newest checkpoint up to `sound_step`, and says what that undoes.

    `keep` is `checkpoint.keep`. With fewer checkpoints than that, none has been pruned yet, so
    going back to step 0 costs only the run's first steps.
    """
    first_step, steps = read_state(run.journal).forked_at, run.checkpoints.steps()
    sound_step = max(sound_step, first_step)
    if sound := [step for step in steps if step <= sound_step]:
        target = sound[-1]
    elif steps and sound_step and (first_step or len(steps) >= keep):
        target = steps[0]
    else:
        target = 0
    requests.leave(run, requests.Rewind(target))
    text = f"The steps after {sound_step} are in doubt, so the run goes back to step {target}"
    if target > sound_step:
        text += ". That is its oldest checkpoint, which the device may already have spoiled"
    return text
