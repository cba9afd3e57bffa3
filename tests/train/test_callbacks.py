"""Users' callbacks in real runs: in every layout, through kills, and on the emulated GPU."""

import json
import os
import random
import shutil
import signal
import time
from pathlib import Path

import pytest

from outlast.run.journal import events as ev
from support.emulator import emulated
from support.in_turn import train_in_turn
from support.runs import Run, outlast

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"
OURS = Path(__file__).parents[1] / "support" / "callbacks.py"
TP, PP, CP = "parallel.tensor=2", "parallel.pipeline=2", "parallel.context=2"
SWITCH, END, LONG = 3, 6, 30
COMMON = [
    "model={layers: 4, hidden: 32, ffn: 64, init_std: 0.2, tied_embeddings: true}",
    "train={seq_len: 16, global_batch: 8, micro_batch: 2, z_loss: 0.01}",
    "data={validate_every_steps: 2, validation_sequences: 2}",
    "optimizer.lr=1e-3",
]
# Each run has the first layout up to step SWITCH, and then the second.
LAYOUTS = {
    "tp2-pp2-then-dp3-padded": [(4, [TP, PP]), (3, [])],
    "interleaved-cp2-then-tp2-without-sp": [
        (4, [PP, CP, "parallel.virtual_stages=2"]),
        (2, [TP, "parallel.sequence=false", "train.recompute=full"]),
    ],
}


def listed(*entries):
    return f"train.callbacks={json.dumps(entries)}"


def all_three(examples=EXAMPLES, *more):
    everything = {"class_path": f"{OURS}:Everything", "args": {"decay": 0.1}}
    shipped = f"{examples}/metrics.py:Diagnostics", f"{examples}/hard_tokens.py:HardTokens"
    return listed(*shipped, everything, *more)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, runs = tmp_path_factory.mktemp("callbacks"), []

    def add(name, steps, ranks, *overrides):
        place = [f"run.dir={folder / name}", f"train.steps={steps}"]
        runs.append((ranks, [*COMMON, *overrides, *place]))

    add("alone", LONG, 1, all_three())
    callbacks = all_three(EXAMPLES, f"{OURS}:CountsPasses")
    for name, layouts in LAYOUTS.items():
        for steps, (ranks, layout) in zip((SWITCH, END), layouts, strict=True):
            add(name, steps, ranks, callbacks, *layout)
    add("built-in-z-loss", 2, 1, "train.z_loss=0.06")
    add("added-z-loss", 2, 1, listed(f"{OURS}:ZLoss"))
    train_in_turn(runs, folder)
    return folder


def kept(run):
    return {step.step: step for step in run.events(ev.Step)}


def assert_same_steps(run, alone, count):
    ours, theirs = kept(run), kept(alone)
    assert sorted(ours) == list(range(1, count + 1))
    for number, step in ours.items():
        expected = theirs[number]
        assert step.loss == pytest.approx(expected.loss, abs=1e-4)
        # Adam hides a gradient that is wrong by a constant factor. Its norm does not.
        assert step.grad_norm == pytest.approx(expected.grad_norm, rel=1e-4)
        assert step.metrics == pytest.approx(expected.metrics, rel=1e-4, abs=1e-5)


def test_metrics_have_the_values_that_were_recorded(folder):
    for number, step in kept(Run(folder / "alone")).items():
        metrics = step.metrics
        assert (metrics["tokens"], metrics["steps_remembered"]) == (8 * 16, number - 1)
        assert metrics["loss"] == pytest.approx(step.loss)
        assert metrics["gradient_squares"] == pytest.approx(step.grad_norm**2, rel=1e-4)
        assert metrics["had_gradients"] == 1
        assert ("least_log_z" in metrics) == (number % 2 == 1)
        assert ("largest_gradient" in metrics) == (number % 10 == 0)
        assert ("hard_tokens/loss" in metrics) == (number > 1)


def test_an_added_term_trains_as_the_built_in_z_loss_does_and_stays_out_of_the_losses(folder):
    built_in, added = (Run(folder / f"{name}-z-loss") for name in ("built-in", "added"))
    for ours, theirs in zip(added.events(ev.Step), built_in.events(ev.Step), strict=True):
        assert (ours.loss, ours.grad_norm) == pytest.approx((theirs.loss, theirs.grad_norm))
        assert 6 * ours.metrics["z_loss"] == pytest.approx(theirs.metrics["z_loss"])
    (ours,), (theirs,) = added.events(ev.Evaluated), built_in.events(ev.Evaluated)
    assert ours.losses == pytest.approx(theirs.losses)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_and_its_resume_in_another_match_one_rank(folder, name):
    run = Run(folder / name)
    assert [each.step for each in run.events(ev.Restored)] == [0, SWITCH]
    assert_same_steps(run, Run(folder / "alone"), END)
    assert [text.split()[0] for text in run.warnings() if "differ" in text] == ["CountsPasses"]


def test_a_run_killed_at_random_and_resumed_in_another_layout_matches(folder, run, tmp_path):
    examples, dice = shutil.copytree(EXAMPLES, tmp_path / "mine"), random.Random(18)
    watched = ["checkpoint.memory_every_steps=1", "cluster.ranks_per_node=2"]
    callbacks = all_three("mine", f"{OURS}:AwaitsKill")
    command = [*COMMON, *watched, PP, f"train.steps={LONG - 4}", callbacks]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        run.start("toy", *command)
    step = run.until_step(2)
    examples.rename(tmp_path / "away")  # the run has its own copy
    for attempt in (1, 2):
        step = run.until_step(step.step + dice.randint(2, 4), attempt)
        time.sleep(dice.uniform(0, step.seconds))
        os.kill(dice.choice(run.rank_pids()), signal.SIGKILL)
    run.finish()
    (tmp_path / "away").rename(examples)
    another = ["parallel.pipeline=1", TP, f"train.steps={LONG}", "recovery.standby=false"]
    run.start(run.path / "settings.yaml", *another).finish()

    sources = [each.source for each in run.events(ev.Restored)]
    assert sources == ["start", "memory", "memory", "disk"]
    assert_same_steps(run, Run(folder / "alone"), LONG)
    assert [each["metrics"] for each in run.steps()] == [s.metrics for s in kept(run).values()]


def test_a_restart_takes_an_edit_and_an_exception_is_the_users_error(run, tmp_path):
    (tmp_path / "limits.py").write_text("def value(): return 1")
    (tmp_path / "mine.py").write_text(
        "import os, limits\nfrom outlast.train.api import Callback\n"
        "class Mine(Callback):\n"
        "    def before_step(self, step):\n"
        "        self.record('value', limits.value())\n"
        "        if os.path.exists(__file__ + '.fail'):\n"
        "            {}['no such key']\n"
    )
    calm = ["train.steps=100000", "recovery.standby=false", "cluster.spares=1"]
    run.start("toy", *COMMON, *calm, listed(f"{tmp_path}/mine.py:Mine"))
    assert run.until_step().metrics["value"] == 1
    (tmp_path / "limits.py").write_text("def value(): return 2")
    outlast("restart", run.path, cwd="/")
    assert run.until_step(attempt=2).metrics["value"] == 2

    (tmp_path / "mine.py.fail").touch()
    run.finish(1)
    failures = [each for each in run.events(ev.Incident) if not each.planned]
    assert {(each.cause, tuple(each.nodes)) for each in failures} == {("user_error", ())}
    evidence = "\n".join(failures[-1].evidence)
    assert 'mine.py", line 7, in before_step' in evidence and "KeyError" in evidence


def test_on_the_emulated_gpu_metrics_add_no_wait_and_no_collective(run):
    quiet = ["recovery.standby=false", "checkpoint.memory_every_steps=0", "train.z_loss=0"]
    quiet += ["data.validate_every_steps=0", "cluster.ranks_per_node=2", "train.steps=6"]
    run.start("toy", *COMMON, *quiet, listed(f"{OURS}:CountsWaits"), prefix=emulated()).finish()
    steps = kept(run)
    assert steps[4].metrics["mean"] == pytest.approx(steps[4].loss)
    assert steps[4].metrics["min"] < steps[4].loss < steps[4].metrics["max"]
    counts = steps[6].metrics
    assert counts["launch 4"] > counts["launch 3"]
    assert counts["collective 4"] == counts["collective 3"] > 0
    assert counts["wait 4"] == counts["wait 3"] < counts["wait 5"]
