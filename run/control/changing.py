"""Checks a change of settings against the run's past."""

from collections.abc import Callable, Sequence
from typing import Any

from ..data import check_data
from ..data.record import DataRecord
from ..errors import UserError
from ..journal.events import Changed
from ..requests import Change
from ..runtime.mounts import require_mounted
from ..schedule import TrainingSchedule
from ..schedule.learning_rate import learning_rate
from ..schedule.values import CHANGEABLE, CONTEXT, SCHEDULE, dotted, with_values
from ..settings.rules import broken_rules
from .dropping import check_something_is_left, shards_at


class NoChange(UserError):
    """The requested values are those that the run has anyway."""


def plan_change(
    schedule: TrainingSchedule,
    made: int,
    change: Change,
    data: Callable[[], DataRecord],
    allowed: Sequence[str] = CHANGEABLE,
) -> Changed:
    """Checks a change, and gives its event or raises UserError with a way out.

    `made` is the last step that cannot be altered. `data` gives the files that the run reads.
    """
    step = made + 1 if change.step is None else change.step
    if not made < step <= schedule.last_step + 1:
        first, last = made + 1, schedule.last_step + 1
        steps = f"step {first}" if first == last else f"any step from {first} to {last}"
        why = (
            f"the run has already made step {made}, and its past cannot be changed"
            if step <= made
            else f"the run ends at step {schedule.last_step}"
        )
        back = " To change it earlier, `outlast rewind` first." if 0 < step <= made else ""
        raise UserError(f"a change from step {step}: {why}. It can begin at {steps}.{back}")
    before = schedule.given_at(step)
    values = _cool_down(schedule, step, change.cool_down) | change.values
    old, new = dotted(before), dotted(with_values(before, values, allowed))
    changed = Changed(step, {key: new[key] for key in values if new[key] != old[key]})
    if change.drop:
        named, gone = shards_at(change.drop, data()), schedule.dropped_at(step)
        changed.dropped = {shard: prefix for shard, prefix in named.items() if shard not in gone}
        if not (changed.values or changed.dropped):
            raise NoChange(
                f"{change.drop[0]} is dropped by step {step} already. To drop it from a step that "
                "has been made, `outlast rewind` first."
            )
    if not (changed.values or changed.dropped):
        raise NoChange(f"step {step} has these settings already, so nothing would change")
    after = schedule.edited(changed)
    _check_spans(after, step)
    if before.train.tokens or after.at(after.last_step).train.tokens:
        changed.last_step = after.last_step
    if change.cool_down:
        _check_undisturbed(after, step)
    if "data.paths" in changed.values:
        record = data().including(after.at(step))
        changed.data = check_data(after.at(step), record)
        require_mounted(schedule.base, after.at(step).data.all_paths)
        _check_sources(after, record)
    if changed.values.keys() & CONTEXT:
        for blend in [after.at(step), *(s.settings for s in after.blends if s.first_step > step)]:
            check_data(blend, data().including(blend))
    if after.spans[-1].dropped:
        check_something_is_left(after, data())
    return changed


def _cool_down(schedule: TrainingSchedule, step: int, steps: int | None) -> dict[str, Any]:
    """Gives the settings that take the rate from before `step` straight to 0, and then end."""
    if steps is None:
        return {}
    settings = schedule.at(step)
    rate = learning_rate(settings, step - 1, schedule.tokens) if step > 1 else 0.0
    end = step - 1 + steps
    if not steps or not rate:
        raise UserError(
            "a cool-down needs at least one step, and a learning rate to come down from"
        )
    return {
        "optimizer.lr": rate,
        "optimizer.final_lr_fraction": 0.0,
        "optimizer.schedule": "wsd",
        "optimizer.schedule_steps": end,
        "optimizer.warmup_steps": min(settings.optimizer.warmup_steps, step - 1),
        "optimizer.decay_fraction": steps / end,
        "train.steps": end,
    }


def _check_spans(schedule: TrainingSchedule, step: int) -> None:
    """Refuses a change that ends the run before it begins, or breaks a rule at any later step."""
    train = schedule.at(step).train
    if train.tokens and train.steps < step:
        raise UserError(
            f"train.tokens={train.tokens}: the run has made {schedule.tokens(step - 1):,} tokens "
            f"before step {step}, where the change begins. Try a larger train.tokens."
        )
    if (end := train.steps) < step:
        raise UserError(
            f"train.steps={end}: the run would end before step {step}, where the change begins. "
            f"Try train.steps={step} or more."
        )
    for span in schedule.spans:
        if span.first_step >= step and (problems := broken_rules(span.settings)):
            raise UserError("\n".join(problems))


def _check_undisturbed(schedule: TrainingSchedule, step: int) -> None:
    """Refuses a cool-down that a later change to the learning rate would interrupt."""
    wanted = dotted(schedule.at(step))
    for span in schedule.spans:
        values = dotted(span.settings)
        if span.first_step > step and any(values[key] != wanted[key] for key in SCHEDULE):
            raise UserError(
                f"the change to the schedule at step {span.first_step} would upset this cool-down. "
                "Begin it there, or end it before."
            )


def _check_sources(schedule: TrainingSchedule, record: DataRecord) -> None:
    """Refuses a blend in which a source has gained or lost files.

    A source is known by its contents, so it would count as a new one and repeat its samples.
    """
    homes: dict[str, tuple[str, str]] = {}
    for span in schedule.blends:
        sources = record.including(span.settings).catalogue(span.settings).sources
        for source in sources:
            identity = source.identity
            for shard in source.shards:
                name, home = homes.get(shard.identity, (source.name, identity))
                if home != identity:
                    raise UserError(
                        f"data.paths: {shard.prefix} is in {name} too, among other files, so its "
                        "samples would repeat. Keep each source's files as they are, and add new "
                        "ones as a source of their own."
                    )
        for source in sources:
            homes |= dict.fromkeys(
                (shard.identity for shard in source.shards), (source.name, source.identity)
            )
