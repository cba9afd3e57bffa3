import random

import pytest

from outlast.run.errors import UserError
from outlast.run.journal.events import Changed, Skipped
from outlast.run.schedule import TrainingSchedule
from outlast.run.settings import load_settings

BASE = load_settings("toy", ["train={steps: 40, global_batch: 4, micro_batch: 1}"])


def batches(schedule, steps=40):
    return [schedule.samples(step) for step in range(1, steps + 1)]


def test_a_change_holds_from_its_step_until_another_sets_the_same_key():
    edits = [
        Changed(20, {"optimizer.lr": 2}),
        Changed(10, {"optimizer.lr": 1, "optimizer.clip": 3}),
    ]
    schedule = TrainingSchedule(BASE, edits)
    seen = [(schedule.at(s).optimizer.lr, schedule.at(s).optimizer.clip) for s in (9, 10, 19, 20)]
    assert seen == [(3e-3, 1), (1, 3), (1, 3), (2, 3)]
    assert [step for step in range(1, 41) if schedule.changes_at(step)] == [10, 20]


def test_a_change_is_withdrawn_by_setting_the_old_value_at_the_same_step():
    paths = [{"path": ["/other"]}]
    schedule = TrainingSchedule(BASE, [Changed(10, {"data.paths": paths})])
    assert [span.first_step for span in schedule.blends] == [1, 10]
    assert (
        schedule.edited(Changed(10, {"data.paths": ["sample"]})).spans
        == TrainingSchedule(BASE).spans
    )


def test_a_change_beyond_a_shortened_end_is_never_reached():
    longer = TrainingSchedule(BASE, [Changed(41, {"train.steps": 60})])
    assert longer.last_step == 60
    assert longer.edited(Changed(10, {"train.steps": 20})).last_step == 20


def test_a_journal_cannot_change_what_a_request_may_not():
    with pytest.raises(UserError, match="cannot be changed"):
        TrainingSchedule(BASE, [Changed(3, {"recovery.notify_command": ["touch", "x"]})])


@pytest.mark.parametrize("seed", range(30))
def test_turns_keep_the_past_and_lose_only_the_samples_that_were_skipped(seed):
    generator, schedule, skipped = random.Random(seed), TrainingSchedule(BASE), set()
    for _ in range(6):
        step, before = generator.randint(1, 40), batches(schedule)
        if generator.random() < 0.5:
            last = min(step + generator.randint(0, 5), 40)
            skipped.update(sample for batch in before[step - 1 : last] for sample in batch)
            schedule = schedule.edited(Skipped(step, last))
        else:
            size = generator.randint(1, 9)
            schedule = schedule.edited(Changed(step, {"train.global_batch": size}))
            assert len(schedule.samples(step)) == size
        assert batches(schedule, step - 1) == before[: step - 1]
        trained = [sample for batch in batches(schedule) for sample in batch]
        assert trained == [n for n in range(schedule.position(40)) if n not in skipped]


def test_a_withdrawn_change_does_not_undo_an_earlier_one():
    edits = [Changed(30, {"optimizer.lr": value}) for value in (1.0, 3e-3)]
    assert (
        TrainingSchedule(BASE, [*edits, Changed(10, {"optimizer.lr": 2.0})]).at(30).optimizer.lr
        == 2
    )
