"""A recipe as the next stage of a run, such as a longer context or a cool-down."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from ..errors import UserError
from ..requests import Change
from ..schedule import TrainingSchedule
from ..schedule.values import flatten, with_values
from ..settings import Settings
from ..settings.length import superseded
from ..settings.loading import read_layers

_LENGTH = ("train.steps", "train.tokens")


def stage_values(recipe: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Gives what a stage's recipe sets, by dotted key, with the overrides.

    What it `extends` is there for `plan`. A fork has its source's settings in place of that, so
    the pre-training recipe's data, cluster and peak learning rate do not come back.
    """
    _, (*_, own, _) = read_layers(recipe)
    gone = superseded(overrides, "train.")
    return {key: value for key, value in flatten(own) if key not in gone} | dict(overrides)


def stage_change(source: TrainingSchedule, step: int, fork: Settings, change: Change) -> Change:
    """Gives the change that runs a stage after `step`, with the `fork`'s settings.

    The stage's length counts from there. Its learning rate goes in a line from the source's to
    `optimizer.final_lr_fraction` of that, and so is constant unless the stage sets that key.
    """
    values = {key: value for key, value in change.values.items() if key not in _LENGTH}
    if change.cool_down:
        return replace(change, values=values)
    length = {key: change.values[key] for key in _LENGTH if change.values.get(key) is not None}
    if not length:
        raise UserError(
            "--recipe: give the stage's length, in train.steps or train.tokens. A fork takes only "
            "what the recipe's own file states, and nothing from those that it extends."
        )
    if not source.learning_rate(step):
        raise UserError(f"the learning rate is 0 at step {step}. Fork from before the cool-down.")
    train, made = with_values(fork, length).train, source.tokens(step)
    steps = train.steps
    if train.tokens:  # a ramp goes on from the tokens that the source has made
        whole = train.model_copy(update={"tokens": made + train.tokens})
        steps = whole.batch_sizes(step + 1, made)[-1].last_step - step
    return replace(change, values={"optimizer.final_lr_fraction": 1.0} | values, cool_down=steps)
