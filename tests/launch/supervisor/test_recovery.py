"""Megatron runs under abuse end bit for bit as they would have.

Each attempt imports anew, which is most of the time, so one fault often shows several things.
"""

import contextlib
import math
import os
import random
import signal
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from outlast.run.checkpoint.snapshot import Snapshot, is_intact
from outlast.run.journal import events as ev
from support.runs import TINY, Run, faults, outlast, wait_for

pytestmark = pytest.mark.slow

ENDLESS = "train.steps=1000000"
TRAINING = [*TINY, "train.global_batch=12", "recovery.standby=false"]
EVERY_STEP = [*TRAINING, "checkpoint.memory_every_steps=1"]


def stop(run):
    outlast("stop", run.path)
    return run.finish()


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """Gives the losses and the state of two ranks after so many steps, training on if need be."""
    with Run(tmp_path_factory.mktemp("undisturbed") / "run") as run:

        def after(steps):
            if steps > max(run.directory.checkpoints.steps(), default=0):
                settings = ["cluster.ranks_per_node=2", "checkpoint.keep_every_steps=1"]
                run.start("toy", *TRAINING, *settings, f"train.steps={steps + 80}").finish()
            return run.losses()[:steps], run.state(steps)

        yield after


def assert_undisturbed(run, undisturbed):
    assert (losses := run.losses(), run.state()) == undisturbed(len(losses))


def restores(run):
    return [(each.source, each.step) for each in run.events(ev.Restored)[1:]]


def completed_before(run, restored):
    return [step for step in run.events(ev.Step) if step.t < restored.t][-1]


def slots_of(pid):
    """By inode, since a mapping holds a second descriptor."""
    found = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            if "outlast-snapshot" in str(link.readlink()):
                found[link.stat().st_ino] = link
    return list(found.values())


def sealed_steps(pid):
    contents = [slot.read_bytes() for slot in slots_of(pid)]
    return [Snapshot(content).counters.step for content in contents if is_intact(content)]


def flip_a_bit(path):
    with path.open("r+b") as file:
        file.seek(-5000, os.SEEK_END)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))


def test_kills_in_a_snapshot_a_save_a_restore_and_at_a_random_instant(run, undisturbed):
    settings = [*EVERY_STEP, "cluster.ranks_per_node=2", "checkpoint.every_steps=5"]
    injected = faults(
        {"kind": "slow_disk", "step": 2, "node": "node0", "seconds": 0.5},
        {"kind": "kill", "step": 3, "rank": 1, "during": "snapshot"},
        {"kind": "kill", "step": 2, "rank": 0, "during": "restore"},
        {"kind": "kill", "step": 11, "rank": 1},  # while step 10 is being written
    )
    buddy = ["cluster.spares=1", "recovery.max_exclusions=0"]
    run.start("toy", *settings, *buddy, ENDLESS, injected)
    dice = random.Random(7)
    step = run.until_step(attempt=4).step + dice.randrange(1, 6)
    # The instant is random on purpose: nothing is being waited for.
    time.sleep(dice.random() * run.until_step(step, attempt=4).seconds)
    os.kill(dice.choice(run.rank_pids()), signal.SIGKILL)
    run.until_step(attempt=5)
    stop(run)

    assert [each.cause for each in run.events(ev.Incident)] == ["crash"] * 4
    assert {source for source, _ in restores(run)} == {"memory"}
    for restored in run.events(ev.Restored)[1:]:
        last = completed_before(run, restored)
        if last.snapshot:  # all buddies held the snapshot before it
            earlier = [s.step for s in run.events(ev.Step) if s.snapshot and s.t < last.t]
            assert restored.step >= min(earlier[-1], last.step)
    assert_undisturbed(run, undisturbed)


def test_lost_nodes_with_a_slow_buddy_pair_and_a_delayed_copy(run):
    """Four ranks, since two hide bugs. Each node holds the copies of the one before."""
    settings = [*EVERY_STEP, "parallel.tensor=2", "parallel.pipeline=2", "train.precision=bf16"]
    settings += ["checkpoint.every_steps=1000000", "checkpoint.keep_steps=[2]"]
    injected = faults(
        {"kind": "slow_buddy", "step": 3, "node": "node1", "seconds": 2},
        {"kind": "slow_copy", "step": 2, "rank": 3, "seconds": 0.05},
    )
    run.start("toy", *settings, "cluster.nodes=4", "cluster.spares=4", ENDLESS, injected)

    def kill_nodes(*nodes):
        pids = [run.agent_pid(node) for node in nodes]
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in pids:
                os.kill(pid, number)

    run.until(lambda: [step for step in run.events(ev.Step) if not step.snapshot])
    run.until(lambda: sum(step.snapshot for step in run.events(ev.Step)) >= 6)
    kill_nodes("node1", "node3")
    run.until_step(attempt=2)
    active = list(run.events(ev.Launched)[-1].pids)
    kill_nodes(*active[:2])  # a node and its buddy
    run.until_step(run.events(ev.Step)[-1].step + 2, attempt=3)
    stop(run)

    assert active == ["node0", "node4", "node2", "node5"]
    assert [source for source, _ in restores(run)] == ["memory", "disk"]
    assert restores(run)[1] == ("disk", 2)
    assert {each.node for each in run.events(ev.NodeExcluded)} == {"node1", "node3", *active[:2]}
    with Run(run.path.with_name("undisturbed")) as other:
        steps = f"train.steps={len(run.losses())}"
        other.start("toy", *settings, "cluster.ranks_per_node=4", steps).finish()
        assert (run.losses(), run.state()) == (other.losses(), other.state())
    # As on a cluster: a spare must fetch several ranks' shares, none of them numbered from 0.
    with Run(run.path.with_name("two-by-two")) as wide:
        cluster = "cluster={nodes: 2, ranks_per_node: 2, spares: 1}"
        lost = faults({"kind": "kill_node", "step": 6, "node": "node1"})
        slow = "watchdog.hang_seconds=300"
        wide.start("toy", *settings, cluster, steps, lost, slow).finish()
        assert [source for source, _ in restores(wide)] == ["memory"]
        assert (wide.losses(), wide.state()) == (run.losses(), run.state())


def test_a_killed_node_or_rank_costs_one_step_at_most_and_damage_is_caught(run, undisturbed):
    settings = [*EVERY_STEP, "checkpoint.keep_every_steps=2", "checkpoint.every_steps=1000000"]
    cluster = ["cluster.nodes=2", "cluster.spares=1", "watchdog.hang_seconds=300"]
    # Steps that are long enough for buddies to keep up, however busy the machine is.
    slow = [{"kind": "slow", "step": step, "rank": 0, "seconds": 0.7} for step in (1, 4)]
    injected = faults(
        *slow,
        {"kind": "kill_node", "step": 3, "node": "node0"},
        {"kind": "hang", "step": 6, "rank": 1},
        {"kind": "hang", "step": 12, "rank": 0},
    )
    run.start("toy", *settings, *cluster, "train.steps=13", injected)
    checkpoints = run.directory.checkpoints

    def damage_memory_at(step, nodes):
        run.until(lambda: [f for f in run.events(ev.FaultFired) if f.fault["step"] == step])
        run.until(lambda: [saved for saved in run.events(ev.Saved) if saved.step >= step - 2])
        run.until_step(step - 1)
        newest = max(each.step for each in run.events(ev.Step) if each.snapshot)
        agents = [run.agent_pid(node) for node in ("node1", "node2")]
        run.until(lambda: all(sealed_steps(pid).count(newest) == 2 for pid in agents))
        for node in nodes:
            for slot in slots_of(run.agent_pid(node)):
                flip_a_bit(slot)

    damage_memory_at(6, ["node1"])
    os.kill(run.rank_pids()[0], signal.SIGKILL)

    damage_memory_at(12, ["node1", "node2"])
    flip_a_bit(checkpoints.path(10) / "rank-00001.safetensors")
    os.truncate(checkpoints.path(8) / "rank-00000.safetensors", 9000)
    (checkpoints.path(6) / "rank-00001.safetensors").unlink()
    listed = outlast("checkpoints", run.path, "--json", status=1).stdout
    assert listed.count('"valid": false') == 3
    os.kill(run.rank_pids()[0], signal.SIGKILL)
    run.finish()

    assert [source for source, _ in restores(run)] == ["memory", "memory", "disk"]
    assert restores(run)[-1] == ("disk", 4)
    assert all(each["steps_lost"] <= 1 for each in run.report()["incidents"][:2])
    for words in ("is damaged in memory", "fails its checksum", "has 9,000 bytes", "is missing"):
        assert words in run.output
    assert len(list((checkpoints.folder / "damaged").iterdir())) == 3
    assert_undisturbed(run, undisturbed)


def test_a_run_outlives_stops_a_dead_supervisor_and_a_disk_that_refuses(run, undisturbed):
    settings = [*EVERY_STEP, "checkpoint.every_steps=1000000"]
    command = ["toy", *settings, "cluster.nodes=2", ENDLESS]

    run.start(*command).until_step(3)
    assert (
        "already has a supervisor" in outlast("run", "toy", f"run.dir={run.path}", status=2).stderr
    )
    run.process.send_signal(signal.SIGINT)
    run.finish()
    assert (run.status()["state"], run.status()["step"]) == (
        "stopped",
        run.directory.checkpoints.steps()[-1],
    )

    # Its last steps are never heard of, and must still end up in the journal.
    resumed = run.start(*command).until_step(attempt=2).step
    run.until(lambda: sum(step.snapshot for step in run.events(ev.Step) if step.attempt == 2) >= 3)
    run.process.send_signal(signal.SIGSTOP)
    rank = psutil.Process(run.rank_pids()[0])
    busy = rank.cpu_times().user
    wait_for(lambda: rank.cpu_times().user > busy + 0.3)
    run.process.kill()
    wait_for(lambda: not run.processes())
    assert run.status()["state"] == "lost"

    run.start(*command, "checkpoint.every_steps=2").until_step(attempt=3)
    assert restores(run)[-1][1] > resumed + 1
    blocked = run.directory.checkpoints.folder / "pending"
    run.until(lambda: block(blocked))
    run.until(lambda: sum("could not be saved" in warning for warning in run.warnings()) >= 2)
    outlast("checkpoints", run.path)
    blocked.unlink()
    run.process.terminate()
    run.finish()
    assert_undisturbed(run, undisturbed)


def block(folder):
    """Puts a file in the folder's place, so that every write under it fails, as on a full disk.

    The folder is moved away whole: emptying it would damage a save that is just being committed.
    """
    with contextlib.suppress(FileNotFoundError):
        folder.rename(tempfile.mkdtemp(dir=folder.parents[2]))
    with contextlib.suppress(OSError), folder.open("x"):
        return True
    return False


def test_with_no_spare_it_shrinks_and_then_saves_just_in_time(run, undisturbed):
    settings = [*EVERY_STEP, "checkpoint.every_steps=1000000"]
    run.start("toy", *settings, "cluster.nodes=3", "cluster.min_nodes=2", ENDLESS)
    for attempt, node in ((1, "node1"), (2, "node0")):
        run.until(
            lambda a=attempt: sum(s.snapshot for s in run.events(ev.Step) if s.attempt == a) > 3
        )
        os.kill(run.agent_pid(node), signal.SIGKILL)
    run.finish(status=1)

    assert [each.action for each in run.events(ev.Incident)] == ["shrink", "stop"]
    shrunk, final = (saved.step for saved in run.events(ev.Saved))
    assert restores(run) == [("disk", shrunk)]
    assert final >= shrunk + 3 >= 6
    assert f"The last checkpoint is of step {final}" in run.output
    losses = run.losses()[:10]
    assert losses == pytest.approx(undisturbed(len(losses))[0], abs=1e-4)


def test_a_nan_is_replayed_never_saved_and_skipped_if_it_recurs(run, undisturbed):
    once, twice = {"kind": "nan", "step": 3, "rank": 1}, {"kind": "nan", "step": 6, "rank": 0}
    settings = ["cluster.nodes=2", "numerics.on_nan=skip", "checkpoint.keep_every_steps=1"]
    run.start("toy", *EVERY_STEP, *settings, "train.steps=8", faults(once, twice, twice)).finish()
    assert [(each.step, each.action) for each in run.events(ev.Incident)] == [
        (3, "replay"),
        (6, "replay"),
        (6, "skip_batch"),
    ]
    assert (run.losses()[:5], run.state(5)) == undisturbed(5)
    assert all(map(math.isfinite, run.losses()))
    assert [each.step for each in run.events(ev.Saved)] == list(range(1, 9))
    assert run.directory.checkpoints.open(8).snapshot(0).counters.samples == 9 * 12


def test_a_node_lost_during_a_milestones_write_or_the_last_one_costs_neither(run):
    slow = {"kind": "slow_disk", "step": 1, "node": "node0", "seconds": 900}
    settings = [*EVERY_STEP, "cluster.spares=1", "checkpoint.keep_steps=[2]"]
    stall = {"kind": "hang", "step": 30, "rank": 0}
    run.start("toy", *settings, "train.steps=31", "watchdog.hang_seconds=900", faults(slow, stall))
    run.until(lambda: len(run.events(ev.FaultFired)) == 2)
    run.until(lambda: max(sealed_steps(run.agent_pid("node1")), default=0) > 2)
    os.kill(run.agent_pid("node0"), signal.SIGKILL)
    run.finish()
    ((_, resumed),) = restores(run)
    assert f"Step {resumed} is pinned in its place" in run.output
    assert run.directory.checkpoints.is_pinned(resumed)

    run.start("toy", *settings, "train.steps=33", faults(slow | {"step": 32}))
    run.until_step(33)
    run.until(lambda: not psutil.pid_exists(run.rank_pids()[0]))
    os.kill(run.agent_pid("node0"), signal.SIGKILL)
    run.finish()
    assert run.events(ev.Incident)[-1].cause == "node_lost"
    assert run.directory.checkpoints.steps()[-1] == len(run.losses()) == 33
