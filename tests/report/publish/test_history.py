import random
from itertools import pairwise

import pytest

from outlast.report.publish.history import MOST_NODES_WITH_CURVES, WandbHistory
from outlast.run.journal import events as ev
from support.scripted_run import ScriptedRun, settings_for
from support.wandb_file import curve


class Watched(ScriptedRun):
    def __init__(self, folder, script=()):
        self.history, self.rows = WandbHistory(), []
        super().__init__(
            settings_for(folder), lambda event: self.rows.extend(self.history.rows(event)), script
        )

    def curve(self, *names):
        return curve([row.values for row in self.rows], *names)


@pytest.fixture
def run(tmp_path):
    run = Watched(tmp_path / "run").launch()
    yield run
    run.journal.close()


def losses(first, last, drift=0.0):
    return [(step, 1 / step + drift) for step in range(first, last + 1)]


def test_steps_wait_for_a_checkpoint_while_the_live_curve_shows_everything(run):
    run.train(4).save().train(8).crash().launch(4, "disk").train(6, drift=1)
    assert run.curve("train/loss") == losses(1, 4)
    assert run.curve("live/loss", "live/step") == losses(1, 8) + losses(5, 6, 1)
    run.write(ev.Ended("finished", ""))
    assert run.curve("train/loss") == losses(1, 4) + losses(5, 6, 1)


def test_a_checkpoint_that_is_committed_late_brings_its_steps_back(run):
    run.train(8).crash().launch(2, "memory").save(8).crash().launch(8, "disk")
    assert run.curve("train/loss") == losses(1, 8)


def test_a_rewind_that_repeats_itself_adds_nothing(run):
    run.train(8).write(ev.Evaluated(8, {"web": 2.0}, 0.0)).save()
    run.launch(4, "disk").train(8).write(ev.Evaluated(8, {"web": 2.0}, 0.0)).train(10).save()
    assert run.curve("train/loss") == losses(1, 10)
    assert run.curve("validation/web") == [(8, 2.0)]


def test_a_rewind_that_turns_out_differently_is_a_new_branch(run):
    run.train(8).write(ev.Evaluated(8, {"web": 2.0}, 0.0)).save()
    run.launch(4, "disk").train(5).train(8, drift=1).write(ev.Evaluated(8, {"web": 3.0}, 0.0))
    run.train(10, drift=1).save()
    assert run.curve("train/loss") == losses(1, 8)
    assert run.curve("train/loss_branch2") == losses(6, 10, 1)
    assert run.curve("validation/web_branch2") == [(8, 3.0)]


@pytest.mark.parametrize("seed", range(10))
def test_the_curve_is_the_ledgers_kept_steps_whatever_happens(run, seed):
    dice, saved = random.Random(seed), 0
    for _ in range(30):
        run.train(run.head + dice.randint(1, 6), drift=run.attempt)
        if dice.random() < 0.3:
            run.save(saved := dice.randint(saved + 1, run.head))
        if dice.random() < 0.5:
            step = dice.choice([saved, dice.randint(saved, run.head)])
            run.crash().launch(step, "disk" if step == saved else "memory")
    run.write(ev.Ended("finished", ""))
    kept = run.history.gauges.ledger.kept_steps
    assert run.curve("train/loss") == [(step.step, step.loss) for step in kept]
    assert all(one.number < next_one.number for one, next_one in pairwise(run.rows))


def test_a_script_that_never_saves_still_gets_curves(tmp_path):
    run = Watched(tmp_path / "run", ["train.py"]).launch(source="script").train(2001)
    assert run.curve("train/loss") == losses(1, 1001)
    assert run.end("stopped").curve("train/loss") == losses(1, 2001)


def test_a_large_cluster_has_a_bounded_number_of_curves_and_still_shows_its_worst_node(run):
    readings = {f"n{n}": {"hottest_celsius": n, "power_watts": None} for n in range(500)}
    values = run.write(ev.NodeHealth(readings)).rows[-1].values
    assert sum(name.startswith("node/") for name in values) == MOST_NODES_WITH_CURVES
    assert values["cluster/max_hottest_celsius"] == 499
