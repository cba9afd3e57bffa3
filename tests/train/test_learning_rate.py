import pytest

from outlast.run.schedule import TrainingSchedule
from outlast.run.settings import load_settings

SCHEDULE = "optimizer={lr: 2, warmup_steps: 10, schedule_steps: 110, final_lr_fraction: 0.1}"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], {1: 0.2, 10: 2, 35: 0.2 + 0.9 * (1 + 0.5**0.5), 60: 1.1, 110: 0.2, 500: 0.2}),
        (
            ["optimizer.schedule=wsd", "optimizer.decay_fraction=0.2"],
            {5: 1, 10: 2, 88: 2, 99: 1.1, 110: 0.2, 500: 0.2},
        ),
        (["optimizer.schedule=wsd", "optimizer.decay_fraction=1"], {10: 2, 60: 1.1}),
        (["optimizer.warmup_steps=0"], {55: 1.1, 110: 0.2}),
        (["optimizer.warmup_steps=200"], {100: 1, 200: 2}),
    ],
)
def test_the_schedule_passes_through_known_points(options, expected):
    schedule = TrainingSchedule(load_settings("toy", [SCHEDULE, *options]))
    assert {step: schedule.learning_rate(step) for step in expected} == pytest.approx(expected)
