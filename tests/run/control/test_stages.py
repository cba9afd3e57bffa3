"""Forks to another context, and recipes as stages, with no ranks."""

import json
from pathlib import Path

import pytest

from outlast.run.directory import RunDirectory
from outlast.run.journal.reading import read_state
from outlast.run.plan.cards import find_card
from outlast.run.plan.fit import fit
from outlast.run.schedule import TrainingSchedule, check_schedule
from outlast.run.schedule.data import check_run_data
from outlast.run.settings import load_settings
from outlast.run.settings.kernels import check_kernels
from support.in_process import in_process
from support.scripted_run import ScriptedRun, settings_for
from support.snapshots import snapshot_bytes

EXAMPLES = Path(__file__).parents[3] / "examples"
STAGES = [*(f"llama3-30b-long-{k}k" for k in (8, 16, 32, 64, 96, 128)), "llama3-30b-cool-down"]


def fork(source, at, name, *arguments):
    """Gives the fork and its schedule, once it has passed the checks of its first start."""
    run = RunDirectory(source.root.with_name(name))
    run_said = in_process("fork", source.root, "--at", at, "--output", run.root, *arguments)
    settings, state = load_settings(str(run.settings)), read_state(run.journal)
    check_schedule(state, settings, check_run_data(settings, state).fingerprint, [])
    return run, TrainingSchedule.of(settings, state), run_said


def stopped_at(folder, step, *overrides):
    run = ScriptedRun(settings_for(folder / "source", *overrides)).launch()
    directory = RunDirectory(run.root)
    directory.checkpoints.write_shard(1, step, 0, snapshot_bytes(step))
    directory.checkpoints.commit(1, step)
    run.train(step).save()
    run.end("stopped")
    return directory


def test_a_fork_has_the_new_context_and_its_past_the_old(stopped):
    given = ["train.seq_len=256", "train.global_batch=2", "train.micro_batch=1"]
    given += ["model.rope_theta=2e6", "model.rope_scaling.factor=4"]
    run, schedule, said = fork(stopped, 20, "long", *given)
    old, base = stopped.read_settings(), schedule.base
    assert (schedule.at(20).model, schedule.at(20).train.seq_len) == (old.model, 64)
    assert schedule.at(21) == base
    assert (base.train.seq_len, base.model.rope_theta, base.model.rope_scaling.factor) == (
        256,
        2e6,
        4,
    )
    assert schedule.tokens(25) == 20 * old.tokens_per_step + 5 * 512
    assert schedule.samples(21) == [20 * old.train.global_batch + row for row in (0, 1)]
    assert schedule.learning_rate(25) == TrainingSchedule(old).learning_rate(25)
    assert "train.seq_len: 64 -> 256" in said
    plan = json.loads(in_process("plan", run.settings, "--json"))
    assert plan["tokens"] == (200 - 20) * 512
    assert "Rewind or fork that run" in in_process("rewind", run.root, "--to", 0, status=2)
    in_process("rewind", run.root, "--to", 20)

    _, same, _ = fork(run, 20, "same")
    assert (same.at(20).model, same.at(21).model) == (old.model, base.model)
    back = ["train.seq_len=64", "model.rope_theta=5e5", "model.rope_scaling=null"]
    _, undone, _ = fork(run, 20, "undone", *back, f"train.global_batch={old.train.global_batch}")
    assert len(undone.spans) == 1
    assert undone.base.model == old.model


def test_a_ramp_and_a_length_in_tokens_keep_their_past(tmp_path):
    ramp = "train.batch_ramp=[{global_batch: 4, until_tokens: 2560}, "
    ramp += "{global_batch: 8, until_tokens: 50K}]"
    source = stopped_at(tmp_path, 20, "train={tokens: 100K, global_batch: 16}", ramp)
    before = TrainingSchedule(source.read_settings())
    given = ["train={seq_len: 128, global_batch: 3, micro_batch: 1}", "cluster.nodes=3"]
    _, schedule, _ = fork(source, 20, "long", *given)
    for step in range(1, 21):
        assert schedule.samples(step) == before.samples(step)
        assert schedule.learning_rate(step) == before.learning_rate(step)
    assert schedule.tokens(schedule.last_step - 1) < 100_000 <= schedule.tokens(schedule.last_step)


def test_a_later_batch_or_skip_of_the_source_does_not_reach_a_longer_fork(stopped):
    in_process("change", stopped.root, "--from", 50, "train.global_batch=64")
    in_process("rewind", stopped.root, "--to", 30, "--skip", "40-45")
    _, schedule, said = fork(stopped, 20, "long", "train.seq_len=128")
    assert schedule.position(100) == 100 * stopped.read_settings().train.global_batch
    assert "later skips are left out" in said


def test_a_stage_counts_its_own_length_and_holds_the_rate(stopped, tmp_path):
    (tmp_path / "long.yaml").write_text("extends: llama3-8b\ntrain: {seq_len: 128, tokens: 10K}")
    (tmp_path / "end.yaml").write_text("extends: long.yaml\noptimizer: {final_lr_fraction: 0}")
    rate = TrainingSchedule(stopped.read_settings()).learning_rate(30)
    batch = "train.global_batch=8"
    _, long, _ = fork(stopped, 30, "long", "--recipe", tmp_path / "long.yaml", batch)
    assert long.base.model == stopped.read_settings().model
    assert long.last_step == 40
    assert [long.learning_rate(step) for step in (30, 31, 40)] == pytest.approx([rate] * 3)
    command = "--at", 30, "--output", tmp_path / "end", "--recipe", tmp_path / "end.yaml"
    assert "give the stage's length" in in_process("fork", stopped.root, *command, status=2)
    _, end, _ = fork(stopped, 30, "end", "--recipe", tmp_path / "end.yaml", "train.steps=4")
    assert (end.last_step, end.base.train.seq_len) == (34, 64)
    rates = [end.learning_rate(step) / rate for step in range(30, 35)]
    assert rates == pytest.approx([1, 0.75, 0.5, 0.25, 0])


@pytest.mark.parametrize(
    ("given", "changes"),
    [
        ("train.batch_ramp=[{global_batch: 4, until_tokens: 10K}]", []),
        ("train.global_batch=16", [(21, "train.global_batch=4")]),
        ("train.global_batch=16", [(25, "train.global_batch=64")]),
    ],
)
def test_a_stage_has_its_tokens_whatever_became_of_the_sources_batch(tmp_path, given, changes):
    source = stopped_at(tmp_path, 20, given)
    for step, change in changes:
        in_process("change", source.root, "--from", step, change)
    (tmp_path / "end.yaml").write_text("train: {tokens: 20K}\noptimizer: {final_lr_fraction: 0}")
    _, end, _ = fork(source, 20, "end", "--recipe", tmp_path / "end.yaml")
    assert end.tokens(end.last_step - 1) < end.tokens(20) + 20_000 <= end.tokens(end.last_step)
    assert end.learning_rate(end.last_step) == 0


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ("train.seq_len=1000000", "too little data"),
        ("train.seq_len=long", "train.seq_len"),
        ("model.rope_scaling.facter=2", "model.rope_scaling.facter"),
        ("train.seq_len=130 parallel.context=2 cluster.nodes=2", "Try train.seq_len=132"),
        ("train.seq_len=128 model.layers=7", "model.layers was"),
        ("--recipe llama3-30b-long-9k", "Did you mean llama3-30b-long-"),
    ],
)
def test_a_fork_that_cannot_train_is_refused(stopped, tmp_path, given, said):
    command = ["fork", stopped.root, "--at", 20, "--output", tmp_path / "new", *given.split()]
    assert said in in_process(*command, status=2)
    assert not (tmp_path / "new").exists()


def test_only_a_fork_changes_the_context(stopped):
    assert "outlast fork" in in_process("change", stopped.root, "train.seq_len=128", status=2)


def test_the_30bs_stages_fit_and_take_llama_3s_share_of_the_tokens():
    stages = [load_settings(name) for name in STAGES]
    for settings in stages:
        check_kernels(settings)
        assert fit(settings, find_card("h100")).fits
    whole = load_settings("llama3-30b")
    share = sum(each.train.tokens for each in stages[:-1]) / (whole.train.steps * 1024 * 8192)
    assert share == pytest.approx(800e9 / 15.6e12, rel=0.05)


def test_a_fork_says_which_callbacks_the_source_has_changed_since_that_step(tmp_path):
    def callbacks(more):
        return f"train.callbacks=[{{class_path: '{EXAMPLES}/hard_tokens.py:HardTokens', {more}}}]"

    source = stopped_at(tmp_path, 20, callbacks("args: {weight: 2}"))
    _, same, said = fork(source, 20, "same")
    assert same.base.train.callbacks[0].args == {"weight": 2} and "callback" not in said
    later = ScriptedRun(settings_for(source.root, callbacks("enabled: false")))
    later.launch(20, "disk").train(30).save().end("stopped")
    said = fork(source, 20, "early")[2]
    assert "HardTokens is off. At step 20 it had args" in said
    assert "callback" not in fork(source, 30, "late")[2]
