"""A source of weight 0 is read whole at every validation, and users hear what that costs."""

import math

import pytest

from outlast.launch.simulation.costs import settle_costs
from outlast.launch.slurm.preflight import check_job
from outlast.run.plan.cards import CARDS
from outlast.run.plan.summary import make_plan
from outlast.run.plan.text import plan_lines
from outlast.run.settings import load_settings
from support.shards import numbered, prepared

H100 = CARDS["h100"]


@pytest.fixture
def validating(tmp_path):
    for name in ("web", "valid"):
        prepared(tmp_path / name, numbered(name, 600))
    overrides = [f"data.paths=[1, {tmp_path}/web, 0, {tmp_path}/valid]", f"run.dir={tmp_path}/run"]
    overrides += ["train={steps: 1000, seq_len: 16, global_batch: 4, precision: bf16}"]
    overrides += ["data.validation_sequences=4"]
    return lambda every: load_settings("toy", [*overrides, f"data.validate_every_steps={every}"])


def test_plan_and_simulate_count_every_batch_of_it(validating):
    never, often = (make_plan(validating(every), H100, 2, 1) for every in (0, 10))
    words = often.warnings[0].split()
    tokens = int(words[words.index("tokens") - 1].replace(",", ""))
    each = (1 + math.ceil(tokens / 64)) / 3 * often.estimate.step_seconds
    assert tokens > 600 * 8
    assert often.estimate.run_seconds == pytest.approx(never.estimate.run_seconds + 100 * each)
    assert settle_costs(validating(10), H100, {})["evaluation"][0] == pytest.approx(each)
    assert "Warning: validation will take" in "".join(plan_lines(often, validating(10)))


def test_a_submission_warns_only_if_it_takes_much_of_the_run(validating):
    (warning,) = check_job(validating(10), ()).warnings
    assert "valid has weight 0" in warning and "100 times" in warning
    settings = validating(10**6)
    train = settings.train.model_copy(update={"steps": 10**6})
    assert check_job(settings.model_copy(update={"train": train}), ()).warnings == []
