"""Checks a change of operational settings, which say how a run is watched and saved."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..data import check_data
from ..errors import UserError
from ..journal.events import Adjusted
from ..journal.state import RunState
from ..runtime.environment import collective_timeout
from ..schedule import TrainingSchedule
from ..schedule.data import recorded_data
from ..schedule.in_force import settings_in_force
from ..schedule.values import OPERATIONAL, dotted, with_values
from ..settings import Settings
from ..settings.explain import show
from ..settings.rules import broken_rules
from .changing import NoChange

# A script validates and profiles by itself. Only what watches it, or saves it, can be changed.
_FOR_SCRIPTS = ("watchdog.", "numerics.spike_ratio", "numerics.divergence_steps")


def plan_adjustment(
    settings: Settings, state: RunState, values: Mapping[str, Any], *, by_owner: bool
) -> Adjusted:
    """Checks new operational values, and gives their event or raises UserError. It writes nothing.

    Only the run's owner may touch `checkpoint`, since even a shorter interval pushes checkpoints
    out of retention.
    """
    before = settings_in_force(settings, state)
    after = with_values(before, values, allowed=OPERATIONAL)
    old, new = dotted(before), dotted(after)
    changed = {key: new[key] for key in values if new[key] != old[key]}
    if not changed:
        raise NoChange("the run has these settings already, so nothing would change")
    for_scripts = (*_FOR_SCRIPTS, "checkpoint.") if state.workload.has_snapshots else _FOR_SCRIPTS
    for key in changed:
        if not state.workload.uses_recipe and not key.startswith(for_scripts):
            raise UserError(f"{key} has no effect on a run that supervises a script")
        if key.startswith("checkpoint.") and not by_owner:
            raise UserError(f"only the run's owner can change {key}")
    if problems := [*_new_problems(before, after), *_past_traces(before, after, state.step)]:
        raise UserError("\n".join(problems))
    if after.data.validate_every_steps and not before.data.validate_every_steps:
        _check_held_out_data(after, state)
    earlier = {key: each.instead_of for key, each in state.adjustments.items()}
    return Adjusted(state.step, changed, {key: earlier.get(key, old[key]) for key in changed})


def needs_new_ranks(launched: Settings, now: Settings) -> bool:
    """Whether ranks that were launched with the first settings cannot follow the second.

    They choose their held-out sequences once. They also give torch its timeouts once, and those
    must outlast the watchdog's limits.
    """
    if collective_timeout(now) > collective_timeout(launched):
        return True
    return now.data.validation_sequences != launched.data.validation_sequences


def describe(values: Mapping[str, Any]) -> str:
    """Gives dotted values as they would be typed."""
    return " ".join(f"{key}={show(value)}" for key, value in values.items())


def preview_adjustment(settings: Settings, state: RunState, adjusted: Adjusted) -> list[str]:
    """Gives lines that compare the operational settings before and after."""
    before = settings_in_force(settings, state)
    after, old = with_values(before, adjusted.values, allowed=OPERATIONAL), dotted(before)
    lines = ["From now on:"]
    lines += [f"  {key}: {show(old[key])} -> {show(new)}" for key, new in adjusted.values.items()]
    if (keep := after.checkpoint.keep) < before.checkpoint.keep:
        lines.append(
            f"The next save removes all but the newest {keep} of the checkpoints. "
            "Those that are pinned, or were kept for good, stay."
        )
    if state.workload.stops_between_steps and needs_new_ranks(before, after):
        lines.append("Ranks that are running restart for this, and lose no step.")
    return lines


def _new_problems(before: Settings, after: Settings) -> list[str]:
    known = broken_rules(before)
    return [problem for problem in broken_rules(after) if problem not in known]


def _past_traces(before: Settings, after: Settings, made: int) -> Iterator[str]:
    if past := [s for s in after.profile.steps if s <= made and s not in before.profile.steps]:
        yield (
            f"profile.steps: the run has already made step {past[0]}, and is at step {made}. "
            "`outlast profile` traces the next one."
        )


def _check_held_out_data(settings: Settings, state: RunState) -> None:
    """Refuses validation if a source of any blend has nothing to validate on."""
    record = recorded_data(settings, state)
    for span in TrainingSchedule.of(settings, state).blends:
        check_data(span.settings, record.including(span.settings))
