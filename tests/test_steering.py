"""Steering real Megatron runs, by the commands that a user types."""

import json
import math
import os
import shutil
import signal
import sys

import pytest

from outlast.run.data.record import DataRecord
from outlast.run.journal import events as ev
from support.in_process import in_process
from support.runs import TINY, Run, faults, outlast, wait_for
from support.shards import numbered, prepared

pytestmark = pytest.mark.slow

QUICK = [*TINY, "train.device=cpu", "recovery.standby=false", "checkpoint.memory_every_steps=1"]
SHORT = [*QUICK, "train.steps=10", "checkpoint={every_steps: 5, keep: 9}"]
SHORT += ["data={validate_every_steps: 4, validation_sequences: 4}"]
SHORT += ["train.batch_ramp=[{global_batch: 4, until_tokens: 384}]"]  # for six steps


def steer(run, extra):
    """Trains ten steps, and extends the schedule to step 30."""
    run.start("toy", *SHORT).finish()
    in_process("change", run.path, "train.steps=30", "optimizer.lr=1e-2", "optimizer.clip=0.1")
    remedies = "optimizer={beta1: 0.8, beta2: 0.9, eps: 1e-6}", "train.z_loss=0.01"
    in_process("change", run.path, "--from", 13, *remedies)
    in_process("change", run.path, "--from", 16, "train.global_batch=12")
    in_process("change", run.path, "--from", 21, f"data.paths=[1, sample, 3, {extra}]")
    in_process("change", run.path, "--from", 22, "--drop-shard", extra / "bad")
    return run


@pytest.fixture(scope="module")
def extra(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data") / "extra"
    for name in ("good", "bad"):
        prepared(folder / name, numbered(name, 2000))
    return folder


@pytest.fixture(scope="module")
def calm(tmp_path_factory, extra):
    with Run(tmp_path_factory.mktemp("calm") / "run") as run:
        yield steer(run, extra).start("toy", *SHORT).finish()


def test_each_change_takes_hold_at_its_step(calm):
    steps = {step.step: step for step in calm.events(ev.Step)}
    assert steps[11].lr == pytest.approx(steps[10].lr / 0.3, rel=1e-3)
    assert (steps[6].tokens, steps[7].tokens) == (4 * 16, None)
    assert (steps[15].tokens, steps[16].tokens) == (None, 12 * 16)
    assert calm.report()["tokens"] == 16 * (6 * 4 + 9 * 8 + 15 * 12)
    validated = {each.step: sorted(each.losses) for each in calm.events(ev.Evaluated)}
    assert (validated[20], validated[24]) == (["sample"], ["extra", "sample"])
    rows = json.loads(outlast("batch", calm.path, "--step", 21, "--json").stdout)
    assert [row["source"] for row in rows].count("extra") == 9
    assert (
        min(row["position"] for row in rows if row["source"] == "sample") == 6 * 4 + 9 * 8 + 5 * 12
    )
    later = json.loads(outlast("batch", calm.path, "--step", 22, "--json").stdout)
    assert [any("bad" in row["text"] for row in batch) for batch in (rows, later)] == [True, False]


def test_a_run_that_is_killed_around_each_change_ends_the_same(calm, run, extra):
    kills = [{"kind": "kill", "rank": 0, "step": step} for step in (11, 16, 21)]
    kills += [{"kind": "kill", "rank": 0, "step": s, "during": "snapshot"} for s in (17, 22)]
    steer(run, extra).start("toy", *SHORT, faults(*kills)).finish()
    assert len(run.events(ev.Incident)) == len(kills)
    assert (run.losses(), run.state()) == (calm.losses(), calm.state())
    validated = [{e.step: e.losses for e in each.events(ev.Evaluated)} for each in (run, calm)]
    assert validated[0] == validated[1]


def test_a_fork_and_a_rewind_reproduce_the_losses(calm, run):
    in_process("fork", calm.path, "--at", 15, "--output", run.path)
    settings = str(run.directory.settings)
    run.start(settings).finish()
    assert [step["loss"] for step in run.steps()] == calm.losses()[15:]
    in_process("rewind", run.path, "--to", 20)
    assert run.status()["step"] == 20
    run.start(settings).finish()
    assert [step["loss"] for step in run.steps()] == calm.losses()[15:]
    assert run.state() == calm.state()
    seconds = run.report()["seconds"]
    assert seconds["discarded"] > 0 == seconds["recomputed"]


def test_a_run_goes_on_when_a_dropped_shard_is_deleted(run, extra, tmp_path):
    data = shutil.copytree(extra, tmp_path / "data")
    run.start("toy", *SHORT, f"data.paths={data}").finish()
    # The nodes look for a source's first shard, to tell whether it is mounted.
    first = DataRecord.read(run.directory).shards[0]
    in_process("change", run.path, "--drop-shard", first.prefix, "train.tokens=2K")
    for file in first.files:
        file.unlink()
    run.start("toy", *SHORT, f"data.paths={data}").finish()
    assert (len(run.losses()), run.report()["tokens"]) == (19, 2048)
    assert run.events(ev.Evaluated)[-1].step == 19


def test_a_live_run_takes_requests(run):
    endless = ["train.steps=1000000", "checkpoint={every_steps: 1000000, keep: 1}"]
    options = [*QUICK, *endless, "cluster.spares=1"]
    run.start("toy", *options).until_step(3)

    saved = int(in_process("save", run.path).split()[-1])
    assert run.directory.checkpoints.steps() == [saved]
    norms = json.loads(outlast("norms", run.path, "--json").stdout)
    measured = run.until_step(norms["step"])
    assert math.hypot(*norms["gradients"].values()) == pytest.approx(measured.grad_norm, rel=1e-4)
    assert "layer_001" in in_process("norms", run.path, "--step", norms["step"])
    assert "not one of the run's nodes" in in_process("swap", run.path, "node7", status=2)
    assert "past" in in_process("change", run.path, "--from", 2, "optimizer.lr=1", status=2)
    assert len(run.events(ev.Launched)) == 1

    # With keep: 1, the save that the pause makes would push this checkpoint out.
    in_process("rewind", run.path, "--to", saved)
    assert run.directory.checkpoints.steps() == [saved]
    again = run.until_step(saved + 2, attempt=2)
    assert again.loss == run.until_step(saved + 2).loss

    in_process("swap", run.path, "node0")
    assert list(run.until_attempt(3).pids) == ["node1"]
    run.until_step(attempt=3)
    assert "no spare" in in_process("swap", run.path, "node1", status=2)
    assert "changed from step" in in_process("change", run.path, "--cool-down", 3)
    run.finish()
    (changed,) = run.events(ev.Changed)
    assert len(run.losses()) == changed.step + 2
    assert run.events(ev.Step)[-1].lr == 0
    assert [event.source for event in run.events(ev.Restored)] == ["start", "disk", *["memory"] * 2]
    assert all(incident.planned for incident in run.events(ev.Incident))


def test_what_agents_save_of_discarded_steps_is_not_resumed(run):
    options = [*QUICK, "train.steps=1000000", "checkpoint.every_steps=1000000"]
    run.start("toy", *options).until_step(3)
    saved = int(in_process("save", run.path).split()[-1])
    run.until_step(saved + 3)
    os.kill(run.process.pid, signal.SIGKILL)
    wait_for(lambda: not run.processes())
    run.process.wait()
    assert "when it next starts" in in_process("rewind", run.path, "--to", saved)
    run.start("toy", *options).until_step(attempt=2)
    assert run.events(ev.Restored)[-1].step == saved
    assert list(run.directory.checkpoints.folder.glob("rewound/*/step-*"))


HOOK = """
import pathlib, sys, time
run, step, checkpoint = sys.argv[2:]
while step == "2" and not pathlib.Path(run, "go").exists():
    time.sleep(0.05)
print(sys.argv[1], sorted(path.name for path in pathlib.Path(checkpoint).iterdir()))
sys.exit(step == "4")
"""


def test_a_milestone_is_kept_until_its_job_ends_and_no_job_stops_training(run):
    command = json.dumps([sys.executable, "-c", HOOK, "$(text) stays; text"])
    keep = f"checkpoint={{keep: 1, milestone_every_steps: 2, milestone_command: {command}}}"
    run.start("toy", *QUICK, keep, "train.steps=7")
    assert run.process.wait() == 0, run.output
    assert {2, 7} <= set(run.directory.checkpoints.steps())
    (run.path / "go").touch()
    wait_for(lambda: not run.processes())
    said = run.directory.milestone_log(2).read_text()
    assert said.startswith("$(text) stays; text")
    assert "manifest.json" in said

    run.start("toy", *QUICK, keep, "train.steps=8")
    assert run.process.wait() == 0, run.output
    assert run.directory.checkpoints.steps() == [8]
    assert run.directory.milestone_log(2).read_text() == said
    (warning,) = (text for text in run.warnings() if "the job" in text)
    assert "the job for step 4 failed: its command ended with status 1" in warning
