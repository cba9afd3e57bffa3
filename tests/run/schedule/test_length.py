"""A length in tokens and a ramp of the batch, against a count that goes step by step."""

import json
import math
import random
from dataclasses import replace

import pytest

from outlast.launch.simulation.costs import NAMES, Costs
from outlast.launch.simulation.faults import Fault
from outlast.launch.simulation.replay import Scenario, replay
from outlast.report.ledger import Ledger
from outlast.report.summary.figures import build_report
from outlast.run.directory import RunDirectory
from outlast.run.errors import UserError
from outlast.run.journal import events as ev
from outlast.run.journal.reading import read_state
from outlast.run.journal.recent import RecentSteps
from outlast.run.schedule import TrainingSchedule
from outlast.run.settings import load_settings
from support.in_process import in_process, outlast
from support.scripted_run import ScriptedRun, settings_for

SHAPE = ["train={seq_len: 10, global_batch: 8, micro_batch: 1}", "optimizer.schedule_steps=null"]


def ramp(*stages):
    listed = [{"global_batch": batch, "until_tokens": until} for batch, until in stages]
    return f"train.batch_ramp={json.dumps(listed)}"


# 10 steps of 20 tokens, 10 of 40, and 30 of 80.
RAMPED = [*SHAPE, "train.tokens=3K", ramp((2, 200), (4, 600))]


@pytest.mark.parametrize("text", ["15e12", "15T", "15000B", "15_000_000_000_000", "0.015e15"])
def test_tokens_are_written_as_papers_do(text):
    train = load_settings("llama3-30b", [f"train.tokens={text}"]).train
    assert (train.tokens, train.steps) == (15 * 10**12, math.ceil(15e12 / (1024 * 8192)))


def test_the_length_that_is_given_last_holds():
    assert load_settings("toy", [*RAMPED, "train.steps=7"]).train.steps == 7
    assert load_settings("toy", ["train.steps=7", *RAMPED]).train.steps == 50


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["train.tokens=15 trillion"], "such as 15e12, 15T"),
        (["train.tokens=1.5"], "integer"),
        (["train.tokens=1e17"], "at most 1,000,000,000 steps"),
        (["train={steps: 5, tokens: 1M}"], "steps or tokens, not both"),
        ([ramp((2, 600), (4, 200))], "a larger until_tokens"),
        ([ramp((16, 200))], "Try train.global_batch=16"),
        (["cluster.nodes=4"], r"Try train.batch_ramp\[0\].global_batch=4"),
        (
            ["parallel={pipeline: 2, virtual_stages: 2}", "cluster.nodes=4"],
            "interleaving needs 2 micro-batches",
        ),
    ],
)
def test_a_length_or_a_ramp_that_cannot_work_is_refused(options, words):
    with pytest.raises(UserError, match=words):
        load_settings("toy", [*RAMPED, *options])


@pytest.mark.parametrize("seed", range(30))
def test_each_step_has_the_batch_and_the_rate_of_its_token_count(seed):
    generator = random.Random(seed)
    stages = [(generator.randint(1, 8), n) for n in sorted(generator.sample(range(1, 1500), 3))]
    total, warm_up = generator.randint(900, 4000), generator.randint(0, 8)
    optimizer = f"optimizer={{lr: 1, final_lr_fraction: 0, warmup_steps: {warm_up}}}"
    base = load_settings("toy", [*SHAPE, optimizer, f"train.tokens={total}", ramp(*stages)])
    changes = {generator.randint(2, 40): generator.randint(1, 20) for _ in range(2)}
    edits = [ev.Changed(step, {"train.global_batch": size}) for step, size in changes.items()]
    schedule = TrainingSchedule(base, edits)
    done, final, samples = [0], 8, []
    while done[-1] < total:
        step = len(done)
        final = changes.get(step, final)
        batch = next((batch for batch, until in stages if done[-1] < until), final)
        done.append(done[-1] + 10 * batch)
        assert (schedule.at(step).tokens_per_step, schedule.tokens(step)) == (10 * batch, done[-1])
        samples += schedule.samples(step)
        if step > warm_up:
            gone = min((done[-1] - done[warm_up]) / (total - done[warm_up]), 1)
            assert schedule.learning_rate(step) == pytest.approx((1 + math.cos(math.pi * gone)) / 2)
    assert schedule.last_step == len(done) - 1
    assert samples == list(range(done[-1] // 10))


def test_a_run_in_tokens_is_changed_forked_and_cooled_down(tmp_path):
    run = RunDirectory(tmp_path / "run")
    ScriptedRun(settings_for(run.root, *RAMPED)).launch().train(5).save().end("stopped")

    def schedule(run=run):
        return TrainingSchedule.of(run.read_settings(), read_state(run.journal))

    for other, words in [("train.tokens=4K", "outlast change"), (ramp((2, 300)), "batch_ramp was")]:
        with pytest.raises(UserError, match=words):
            ScriptedRun(settings_for(run.root, *RAMPED, other))
    assert "has made 100 tokens" in in_process("change", run.root, "train.tokens=90", status=2)
    said = in_process("change", run.root, "train.global_batch=16")
    assert "2 from step 6, 4 from step 11, 16 from step 21" in said
    assert schedule().last_step == read_state(run.journal).recent.last_step == 35
    in_process("change", run.root, "train.steps=60")
    assert schedule().last_step == 60
    in_process("change", run.root, "train.tokens=3K")
    assert schedule().last_step == 35
    in_process("change", run.root, "--from", 36, "train.tokens=3160")
    assert schedule().last_step == 36

    in_process("fork", run.root, "--at", 5, "--output", tmp_path / "fork", "--cool-down", 10)
    fork = schedule(RunDirectory(tmp_path / "fork"))
    assert (fork.last_step, fork.learning_rate(15), fork.tokens(15)) == (15, 0, 400)
    ScriptedRun(settings_for(run.root, *RAMPED)).end("stopped")


def test_plan_counts_the_tokens_and_the_time_of_each_stage():
    def plan(*options):
        return json.loads(outlast("plan", "llama3-30b", *options, "--json").stdout)

    half, whole = 512 * 8192, 1024 * 8192
    options = f"train.tokens={100 * half + 50 * whole}", ramp((512, 100 * half))
    parts = plan("train.global_batch=512", "train.steps=100"), plan("train.steps=50")
    found = plan(*options)
    assert found["tokens"] == sum(part["tokens"] for part in parts)
    seconds = sum(part["estimate"]["run_seconds"] for part in parts)
    assert found["estimate"]["run_seconds"] == pytest.approx(seconds)
    assert "100 steps of 512, then 50 steps of 1,024" in in_process("plan", "llama3-30b", *options)


@pytest.mark.parametrize("crash_at", [None, 4.1, 11.1])
def test_a_simulation_follows_the_ramp(crash_at):
    settings = load_settings("toy", [*RAMPED, "checkpoint.memory_every_steps=1"])
    costs = replace(Costs(**dict.fromkeys(NAMES, 0.0)), step=1.0)
    faults = [Fault(crash_at, "node0", "crash")] if crash_at else []
    report = build_report(Ledger.of(replay(Scenario(settings, costs, faults, 1000, 50))))
    assert (report["steps"], report["tokens"]) == (50, 3000)
    assert report["seconds"]["productive"] == pytest.approx(3000 / 80)
    assert report["goodput"] == pytest.approx(3000 / 80 / report["wall_seconds"])
    assert [each["step"] for each in report["incidents"]] == {4.1: [14], 11.1: [24]}.get(
        crash_at, []
    )


def test_the_time_left_allows_for_the_larger_batches_to_come():
    schedule, recent = TrainingSchedule(load_settings("toy", RAMPED)), RecentSteps()
    recent.launch(ev.Launched(1, 1, {}, "", schedule.last_step, step_tokens=schedule.step_tokens))
    recent.restore(ev.Restored(1, 0, "start", "CPU", "torch", 1, "stated", 1, 80))
    for step in range(1, 51):
        tokens = schedule.at(step).tokens_per_step
        recent.add([ev.Step(1, step, 1.0, tokens / 80, tokens=None if tokens == 80 else tokens)])
        assert recent.seconds_left(step) == pytest.approx((3000 - schedule.tokens(step)) / 80)
