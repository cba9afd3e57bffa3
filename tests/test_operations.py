"""Operating real runs while they train: settings, traces and stacks, by a user's commands."""

import gzip
import json
import os
import signal
import sys

import psutil
import pytest

from outlast.run.journal import events as ev
from support.in_process import in_process
from support.runs import SCRIPTS, TINY, Run

pytestmark = pytest.mark.slow

ENDLESS = [*TINY, "train.device=cpu", "recovery.standby=false", "train.steps=100000"]
ENDLESS += ["checkpoint.every_steps=100000", "data.validation_sequences=4"]


def stacks_of(run):
    return json.loads(in_process("stacks", run.path, "--json"))


def main_threads(dump):
    """Gives the functions that each rank's main thread is in."""
    mains = [group for group in dump["groups"] if group["thread"] == "MainThread"]
    return {rank: [f["function"] for f in g["frames"]] for g in mains for rank in g["ranks"]}


def test_a_live_run_is_changed_traced_and_dumped_and_its_losses_stay_the_same(run, tmp_path):
    settings = [*ENDLESS, "cluster.nodes=2"]
    run.start("toy", *settings).until_step(2)
    for _ in range(5):
        dump = stacks_of(run)
        assert all("train" in calls for calls in main_threads(dump).values())
        assert (sorted(main_threads(dump)), dump["unanswered"]) == ([0, 1], [])
    assert len(list((run.path / "stacks").glob("*.txt"))) == 5
    in_process("profile", run.path, "--rank", 1)
    (traced,) = run.events(ev.Traced)
    assert json.loads(gzip.decompress(run.directory.trace(traced.step, 1).read_bytes()))

    saving = "checkpoint={every_steps: 4, keep: 1, keep_every_steps: 7}"
    in_process("change", run.path, saving, "data.validate_every_steps=5")
    run.until(lambda: len(run.events(ev.Saved)) > 6 and run.events(ev.Evaluated))
    assert {each.step % 5 for each in run.events(ev.Evaluated)} == {0}
    assert (run.events(ev.Incident), len(run.events(ev.Launched))) == ([], 1)

    in_process("change", run.path, "watchdog.storage_seconds=7200")  # torch's timeouts must follow
    later = run.until_step(attempt=2).step
    assert (
        psutil.Process(run.rank_pids()[0]).environ()["TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC"] == "7800"
    )
    run.until(lambda: run.events(ev.Evaluated)[-1].step > later)
    in_process("stop", run.path)
    run.finish()
    assert [each.planned for each in run.events(ev.Incident)] == [True]
    steps = [step.step for step in run.events(ev.Step)]
    assert steps == list(range(1, steps[-1] + 1))
    *older, _ = kept = run.directory.checkpoints.steps()
    saved = [each.step for each in run.events(ev.Saved)]
    assert {step for step in saved if step % 7 == 0} <= set(kept) and len(kept) < len(saved)
    assert all(step % 7 == 0 or run.directory.checkpoints.is_pinned(step) for step in older)

    with Run(tmp_path / "calm") as calm:
        calm.start("toy", *settings, f"train.steps={steps[-1]}").finish()
        assert (run.losses(), run.state()) == (calm.losses(), calm.state())


def test_plain_torchrun_takes_up_a_change_that_was_made_while_it_was_stopped(run):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m"]
    command = [*torchrun, "outlast.train", "toy", f"run.dir={run.path}", *ENDLESS]
    run.spawn([*command, "train.steps=2"], {"GLOO_SOCKET_IFNAME": "lo"}).finish()
    saving = "checkpoint={every_steps: 3, keep: 1, keep_steps: [5]}"
    in_process("change", run.path, saving, "data.validate_every_steps=4", "profile.steps=[4]")
    run.spawn([*command, "train.steps=8"], {"GLOO_SOCKET_IFNAME": "lo"}).finish()
    assert [each.step for each in run.events(ev.Evaluated)] == [4, 8]
    assert [each.step for each in run.events(ev.Saved)][:2] == [2, 3]
    assert run.directory.checkpoints.steps() == [5, 8]
    assert run.directory.trace(4, 0).exists()


def test_a_scripts_stuck_ranks_are_read_or_named_and_a_new_limit_ends_the_hang(run, tmp_path):
    settings = ["cluster.ranks_per_node=3", "recovery.standby=false", "train.global_batch=12"]
    script = [SCRIPTS / "steps.py", tmp_path]
    run.start("toy", *settings, "watchdog.hang_seconds=3000", script=script).until_step(2)
    holds_the_gil = "def stuck():\n import ctypes\n ctypes.PyDLL(None).sleep(3000)\nstuck()"
    (tmp_path / "code").write_text(holds_the_gil)
    (tmp_path / "code").rename(tmp_path / "rank-1")
    run.until(lambda: not (tmp_path / "rank-1").exists())
    os.kill(run.rank_pids()[2], signal.SIGSTOP)
    dump = run.until(lambda: 1 in main_threads(found := stacks_of(run)) and found)
    calls = main_threads(dump)
    assert (sorted(calls), calls[1][0]) == ([0, 1], "stuck") and "all_reduce" in calls[0]
    assert [each["ranks"] for each in dump["unanswered"]] == [[1], [2]]
    assert run.events(ev.Incident) == []

    in_process("change", run.path, "watchdog.hang_seconds=5")
    assert run.until(lambda: run.events(ev.Incident))[0].cause == "hang"
