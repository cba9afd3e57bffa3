"""Takes a run back to a checkpoint, as someone asks or as a failed check demands.

The journal's `Rewound` event decides a rewind. Moving the later checkpoints aside follows from it.
"""

import errno
from pathlib import Path

from ..checkpoint.folder import CheckpointFolder
from ..checkpoint.snapshot import Damaged
from ..checkpoint.stored import StoredCheckpoint
from ..directory import RunDirectory
from ..errors import UserError
from ..journal.events import Rewound, Skipped
from ..journal.state import RunState
from ..journal.writing import Journal
from ..requests import Rewind
from ..saving.missing import explain_lost_checkpoints
from ..schedule import TrainingSchedule
from ..schedule.values import context_of


def require_checkpoint(
    checkpoints: CheckpointFolder, step: int, *, verify: bool = False
) -> StoredCheckpoint:
    """Opens a checkpoint, or raises UserError that names the steps that have one."""
    steps, problem = checkpoints.steps(), f"there is no checkpoint of step {step}"
    if step in steps:
        try:
            checkpoint = checkpoints.open(step)
            if verify:
                checkpoint.verify()
            return checkpoint
        except Damaged as error:
            problem = f"the checkpoint of step {step} is damaged: {error}"
    others = ", ".join(str(each) for each in steps if each != step)
    raise UserError(
        f"{problem}. " + (f"These steps have one: {others}." if others else "None has.")
    )


def plan_rewind(
    schedule: TrainingSchedule, checkpoints: CheckpointFolder, attempt: int, rewind: Rewind
) -> Rewound:
    """Checks a rewind, and gives its event or raises UserError. It writes nothing."""
    if rewind.step:  # step 0 is the initial weights, which need none
        require_checkpoint(checkpoints, rewind.step)
    if context_of(schedule.at(rewind.step + 1)) != context_of(schedule.base):
        raise UserError(
            f"step {rewind.step + 1} had another sequence length or RoPE, in the run that this one "
            "was forked from. Rewind or fork that run."
        )
    if rewind.skip is None:
        return Rewound(rewind.step, attempt)
    first, last = rewind.skip
    if not rewind.step < first <= last <= schedule.last_step:
        raise UserError(
            f"the batches of steps {first}-{last} cannot be skipped. After going back to step "
            f"{rewind.step}, those from step {rewind.step + 1} to {schedule.last_step} can."
        )
    for span in schedule.blends:
        if first < span.first_step <= last:
            raise UserError(
                f"the blend changes at step {span.first_step}, and a skip must lie on one side of "
                f"that: try {first}-{span.first_step - 1} or {span.first_step}-{last}."
            )
    return Rewound(rewind.step, attempt, Skipped(first, last))


def finish_rewind(checkpoints: CheckpointFolder, state: RunState) -> Path | None:
    """Sets aside the checkpoints beyond the last rewind, and gives where, if there were any.

    It is harmless to repeat, so each start does, in case the last was killed halfway.
    """
    rewound, aside = state.rewound, None
    if rewound and state.attempt <= rewound.attempt:
        spoiled = "" if rewound.spoiled_after is None else _what_is_spoiled(rewound.spoiled_after)
        aside = checkpoints.set_aside_after(rewound.step, _folder_of(rewound.attempt), spoiled)
    mark_spoiled_aside(checkpoints, state)
    return aside


def mark_spoiled_aside(checkpoints: CheckpointFolder, state: RunState) -> list[Path]:
    """Marks and gives the checkpoints that a person's rewind set aside and a check has spoiled."""
    return [
        path
        for attempt, step in state.coverage.spoiled_aside.items()
        for path in checkpoints.mark_spoiled(_folder_of(attempt), step, _what_is_spoiled(step))
    ]


def plan_rollback(run: RunDirectory, state: RunState) -> Rewound:
    """Gives the event that undoes the spoiled steps. It writes nothing.

    Retention keeps the checkpoint that it needs. If someone has deleted that, it settles for the
    oldest, since starting over would cost the whole run.
    """
    sound, first_saved = state.coverage.spoiled_after, state.coverage.first_saved
    assert sound is not None
    steps = run.checkpoints.steps()
    if before := [step for step in steps if step <= sound]:
        target = before[-1]
    elif first_saved is None or first_saved > sound:
        target = 0
    elif steps:
        target = steps[0]
    else:
        raise UserError(explain_lost_checkpoints(run, first_saved))
    return Rewound(target, state.attempt, spoiled_after=sound)


def finish_rollback(run: RunDirectory, journal: Journal) -> str:
    """Sets aside what the journal's last `Rewound` has undone, and gives a warning that says so."""
    if not journal.sync():
        raise OSError(errno.EIO, "the journal cannot be written", str(run.journal))
    rewound, aside = journal.state.rewound, finish_rewind(run.checkpoints, journal.state)
    assert rewound and rewound.spoiled_after is not None
    text = f"{_what_is_spoiled(rewound.spoiled_after)}, so the run goes back to step {rewound.step}"
    if rewound.step > rewound.spoiled_after:
        text += ". That may be spoiled too, but the checkpoint before it is gone"
    if aside:
        text += f". Later checkpoints are in {aside}: discard any export or fork of them"
    return text


def _folder_of(attempt: int) -> str:
    return f"attempt-{attempt}"


def _what_is_spoiled(sound_step: int) -> str:
    return f"a device may have spoiled the steps after {sound_step}"
