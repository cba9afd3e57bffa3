"""A recipe as the next stage of a run, such as a longer context or a cool-down."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from ..errors import UserError
from ..requests import Change
from ..schedule import TrainingSchedule
from ..schedule.values import flatten, with_values
from ..settings.length import superseded
from ..settings.loading import read_layers

_LENGTH = ("train.steps", "train.tokens")


def stage_values(recipe: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Gives what a stage's recipe sets, by dotted key, with the overrides.

    The file at the root of its `extends` describes the pre-training, for `plan`. A fork has the
    source's settings in its place.
    """
    tree, (*files, _) = read_layers(recipe)
    merged = dict(flatten(tree))
    own = {key: merged.get(key) for file in files[1:] or files for key, _ in flatten(file)}
    gone = superseded(overrides, "train.")
    return {key: value for key, value in own.items() if key not in gone} | dict(overrides)


def stage_change(schedule: TrainingSchedule, step: int, change: Change) -> Change:
    """Gives the change that runs a stage after `step`. The schedule's base is the fork's.

    The stage's length counts from there. Its learning rate goes in a line from the source's to
    `optimizer.final_lr_fraction` of that, and so is constant unless the stage sets that key.
    """
    values = {key: value for key, value in change.values.items() if key not in _LENGTH}
    if change.cool_down:
        return replace(change, values=values)
    length = {key: change.values[key] for key in _LENGTH if change.values.get(key) is not None}
    if not length:
        raise UserError("the recipe should give the stage's length, in train.steps or train.tokens")
    if not schedule.learning_rate(step):
        raise UserError(f"the learning rate is 0 at step {step}. Fork from before the cool-down.")
    steps = with_values(schedule.base, length | {"train.batch_ramp": []}).train.steps
    return replace(change, values={"optimizer.final_lr_fraction": 1.0} | values, cool_down=steps)
