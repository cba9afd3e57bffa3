"""Checks the settings that a run is resumed with against those that it has trained with."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ..directory import RunDirectory
from ..errors import UserError
from ..journal.events import Changed, Started
from ..journal.reading import read_starts
from ..journal.state import RunState
from ..settings import Settings
from ..settings.callbacks import by_name, enabled_by_name
from ..settings.commands import COMMANDS, without_arguments
from ..settings.explain import explain_invalid, show
from ..settings.length import superseded
from ..settings.rules import broken_rules
from ..settings.stored import relocated
from ..workload import Workload
from .in_force import with_restarts
from .schedule import TrainingSchedule
from .values import CHANGEABLE, dotted

# The keys, or their first parts, that decide the run's losses. Only an edit may alter one.
_FIXED = (
    "run.seed",
    "model.",
    "optimizer.",
    "train.seq_len",
    "train.global_batch",
    "train.batch_ramp",
    "train.mask_documents",
    "train.z_loss",
)


def refuse_another_script(run: RunDirectory, script: Sequence[str]) -> None:
    """Refuses to give one script's checkpoints to another.

    It is for a default folder, which scripts share if they have one name or one file of settings.
    """
    started = next(read_starts(run.journal), None)
    if not started or not started.script or not run.checkpoints.steps():
        return
    before, now = started.script, without_arguments(script)
    if os.path.realpath(before[-1]) != os.path.realpath(now[-1]):
        raise UserError(
            f"{run.root} has checkpoints of {' '.join(before)}. Give another run.dir, or "
            f"run.dir={run.root} if {' '.join(now)} is to resume from them."
        )


def check_schedule(
    past: RunState, settings: Settings, data: str, script: Sequence[str]
) -> list[str]:
    """Raises UserError if resuming with these settings would alter what the run trains.

    Otherwise it gives a sentence for each setting that has changed. `data` is the fingerprint of
    the data as it is now.
    """
    if past.started is None or past.furthest_step == 0:
        return []
    if Workload.of(script).uses_recipe != past.workload.uses_recipe:
        owner = "a recipe" if past.workload.uses_recipe else "a script"
        named = " ".join(past.started.script)
        resume = f" To resume it, add `-- {named}` and its arguments." if named else ""
        raise UserError(f"{settings.run.dir} belongs to {owner}. Choose another run.dir.{resume}")
    changes = changed_settings(past.started, settings)
    if past.workload.uses_recipe and (refused := refusals(past, settings, data, changes)):
        is_changeable = any(key in CHANGEABLE for key in changes)
        hint = " `outlast change` alters settings from a step on." if is_changeable else ""
        raise UserError(
            f"{settings.run.dir} is at step {past.step}, and resuming would change its training:"
            + "".join(f"\n  {line}" for line in refused)
            + f"\nRestore these settings, or start a new run with another run.dir.{hint}"
        )
    return list(changes.values())


def changed_settings(started: Started, settings: Settings) -> dict[str, str]:
    """Gives a sentence, by dotted key, for each setting that differs from that start's."""
    before = journalled_settings(started, Path(settings.run.dir))
    old, new = _spelled_out(before), _spelled_out(settings)
    return {
        key: f"{key} was {show(old.get(key))} and is now {show(new.get(key))}"
        for key in old | new
        if old.get(key) != new.get(key)
    }


def refusals(past: RunState, settings: Settings, data: str, changes: dict[str, str]) -> list[str]:
    """Gives each reason why the run cannot go on with these settings and this data."""
    assert past.started is not None
    refused = [change for key, change in changes.items() if key.startswith(_FIXED)]
    if "optimizer.schedule_steps" in changes and settings.optimizer.schedule_steps is None:
        before = journalled_settings(past.started, Path(settings.run.dir))
        refused.append(
            "the schedule follows train.tokens: `outlast change` alters that from a step on"
            if _decay_tokens(before)
            else "the schedule follows train.steps: to change only where the run ends, add "
            f"optimizer.schedule_steps={before.schedule_steps}"
        )
    refused += _forgotten_callbacks(past, settings)
    if data != past.started.data:
        named = [change for key, change in changes.items() if key.startswith("data.")]
        refused += named or ["the files in data.paths are not the ones that it trained on"]
    schedule = TrainingSchedule.of(settings, past)
    refused += [
        f"{changes[key]}, but the change at step {edit.step} has set it"
        for edit in past.edits
        if isinstance(edit, Changed)
        for key in {*edit.values, *superseded(edit.values, "train.")} & changes.keys()
        if not key.startswith((*_FIXED, "data."))
    ]
    refused += [
        f"from step {span.first_step}, {problem}"
        for span in schedule.spans[1:]
        if span.first_step > past.step or span.settings == schedule.at(past.step + 1)
        for problem in broken_rules(span.settings)
    ]
    if schedule.last_step < past.step:
        length = "train.tokens ends at step" if settings.train.tokens else "train.steps is"
        refused.append(f"{length} {schedule.last_step}, and the run is already beyond it")
    return refused


def _forgotten_callbacks(past: RunState, settings: Settings) -> list[str]:
    """Names the callbacks that the settings leave out. One may change the loss, or have state."""
    assert past.started is not None
    before = with_restarts(journalled_settings(past.started, Path(settings.run.dir)), past)
    listed = by_name(settings.train.callbacks)
    return [
        f"train.callbacks leaves out {name}: to go on without it, list it as "
        f"{{class_path: {show(entry.class_path)}, enabled: false}}"
        for name, entry in enabled_by_name(before.train.callbacks).items()
        if name not in listed
    ]


def journalled_settings(started: Started, root: Path) -> Settings:
    """Gives that start's settings, without the commands, for the run as it lies in `root`."""
    try:
        return Settings.model_validate(relocated(started.settings, root))
    except ValidationError as error:
        raise UserError(
            "the settings in the run's journal are damaged, or from a newer Outlast:\n"
            + explain_invalid(error)
        ) from None


def _spelled_out(settings: Settings) -> dict[str, Any]:
    public = {key: value for key, value in dotted(settings).items() if key not in COMMANDS}
    tokens = _decay_tokens(settings)
    length = f"as many as {tokens:,} tokens take" if tokens else settings.schedule_steps
    return public | {"optimizer.schedule_steps": length}


def _decay_tokens(settings: Settings) -> int | None:
    """Gives the length of the learning rate's schedule, if that is in tokens."""
    return None if settings.optimizer.schedule_steps else settings.train.tokens
