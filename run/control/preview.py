"""What a change will do, in words."""

from collections.abc import Callable

from ..data import source_tokens
from ..data.record import DataRecord
from ..journal.events import Changed
from ..schedule import TrainingSchedule
from ..schedule.data import unused_files
from ..schedule.values import dotted
from ..settings import Settings
from ..settings.explain import show
from ..text import si


def preview(
    before: TrainingSchedule, changed: Changed, data: Callable[[], DataRecord]
) -> list[str]:
    """Gives lines that compare the run before and after a change. `data` gives its files."""
    step, after = changed.step, before.edited(changed)
    old, lines = dotted(before.given_at(step)), [f"From step {changed.step}:"]
    for key, value in changed.values.items():
        if key == "data.paths":
            record = data().including(after.at(step))
            blends = (_blend(schedule.at(step), record) for schedule in (before, after))
            lines.append(f"  {key}: {' -> '.join(blends)}")
            lines += [f"  warning: {warning}" for warning in unused_files(record)]
        else:
            lines.append(f"  {key}: {show(old[key])} -> {show(value)}")
    if changed.dropped:
        lines += _dropped(changed, data())
    if _length(before) != _length(after):
        lines.append(f"The run: {_length(before)} -> {_length(after)}")
    if after.given_at(step).train.batch_ramp and after.step_tokens != before.step_tokens:
        lines.append(f"The batch, with train.batch_ramp: {_batches(after, step)}")
    steps = sorted({max(step - 1, 1), step, (step + after.last_step) // 2, after.last_step})
    rates = [(each, _rate(before, each), _rate(after, each)) for each in steps]
    if any(was != now for _, was, now in rates):
        lines.append("The learning rate:")
        lines += [f"  at step {each}: {was} -> {now}" for each, was, now in rates]
    later = {span.first_step for span in after.spans if span.first_step > step}
    for each in sorted(later):
        was, now = dotted(after.given_at(each - 1)), dotted(after.given_at(each))
        if keys := ", ".join(key for key in now if now[key] != was[key]):
            lines.append(f"At step {each}, an earlier change still sets {keys}.")
    for span in before.spans:
        if span.first_step > after.last_step and span.given != before.given_at(span.first_step - 1):
            lines.append(
                f"The change at step {span.first_step} is not reached, unless the run grows."
            )
    if "data.paths" in changed.values or _samples(after) > _samples(before):
        lines.append(
            "New data is indexed while the ranks wait, unless `outlast index` has done it."
        )
    return lines


def _blend(settings: Settings, record: DataRecord) -> str:
    return ", ".join(f"{each.name} {each.weight:.1%}" for each in source_tokens(settings, record))


def _dropped(changed: Changed, record: DataRecord) -> list[str]:
    shards = {shard.prefix: shard for shard in record.shards if shard.identity in changed.dropped}
    return [
        *(f"  drops {prefix}, of {si(shard.tokens)} tokens" for prefix, shard in shards.items()),
        f"Earlier steps still read it, so keep its files while a restart or a rewind may go back "
        f"before step {changed.step - 1}.",
    ]


def _batches(schedule: TrainingSchedule, step: int) -> str:
    firsts = [step, *(first for first, _ in schedule.step_tokens if first > step)]
    return ", ".join(f"{schedule.at(s).train.global_batch:,} from step {s:,}" for s in firsts)


def _samples(schedule: TrainingSchedule) -> int:
    return schedule.trained(schedule.last_step)


def _length(schedule: TrainingSchedule) -> str:
    tokens = schedule.tokens(schedule.last_step)
    return f"{schedule.last_step:,} steps and {si(tokens)} tokens"


def _rate(schedule: TrainingSchedule, step: int) -> str:
    return f"{schedule.learning_rate(step):.4g}" if step <= schedule.last_step else "ended"
