"""Resizes, stops, rewinds and requests when storage refuses the newest step."""

import asyncio
import functools
import math
import shutil
import time
from dataclasses import replace

import pytest

from outlast.launch import protocol as wire
from outlast.launch.policy.rules import Decision
from outlast.launch.supervisor import checkpoints as committing
from outlast.launch.supervisor import planned_restarts
from outlast.run import requests
from outlast.run.checkpoint.snapshot import is_intact
from outlast.run.errors import UserError
from outlast.run.journal import events as ev
from outlast.run.link.messages import Requested
from outlast.run.system.backoff import Backoff
from support.run_without_ranks import PLANNED, RunWithoutRanks
from support.run_without_ranks import storage as storage


def in_a_loop(test):
    @functools.wraps(test)
    def run(*arguments, **fixtures):
        asyncio.run(test(*arguments, **fixtures))

    return run


async def at_step_five(folder, storage, *overrides, nodes=2):
    """With a checkpoint of step 2."""
    live = RunWithoutRanks(folder / "run", storage, *overrides)
    await live.start(nodes)
    await live.train(2, save=True)
    await live.train(3)
    return live


def resumed(live):
    return live.state.restored.source, live.state.step, len(live.pool.active)


@in_a_loop
async def test_growth_waits_for_a_save_while_training_goes_on(tmp_path, storage, monkeypatch):
    monkeypatch.setattr(planned_restarts, "_SAVE_RETRIES", Backoff(0, 0))
    live = await at_step_five(tmp_path, storage)
    plan = live.supervisor._planner.plan
    storage.fill()
    await live.join("node2")
    await live.restart(plan(None))
    assert resumed(live) == ("memory", 5, 2)
    assert [each.action for each in live.events if isinstance(each, ev.Incident)] == ["restart"]

    assert (plan(None), plan(None)) == (None, None)
    assert live.connections.sent == [wire.TellRanks(Requested("save", 5))]
    storage.mend()
    await live.train(save=True)
    await live.restart(plan(None))
    assert resumed(live) == ("disk", 6, 3)
    await live.close()


@in_a_loop
async def test_a_shrink_waits_for_room(tmp_path, storage):
    live = await at_step_five(tmp_path, storage)
    storage.fill()
    await live.lose("node1")
    assert resumed(live) == ("disk", 5, 1)
    assert "step 5 is only in the nodes' memory" in live.notices()
    await live.close()


@in_a_loop
async def test_a_shrink_that_has_waited_in_vain_still_keeps_the_snapshots(tmp_path, storage):
    live = await at_step_five(tmp_path, storage, "watchdog.storage_seconds=0.05")
    live.mends_storage = False
    storage.fill()
    verdict = await live.lose("node1")
    assert (verdict.cause, verdict.final) == ("storage", False)
    assert "No space left" in verdict.evidence[0]
    storage.mend()
    await live.restart(verdict)
    assert resumed(live) == ("disk", 5, 1)
    await live.close()


@in_a_loop
async def test_with_snapshots_off_a_restart_waits_for_room(tmp_path, storage):
    live = await at_step_five(tmp_path, storage)
    live.launcher = replace(live.launcher, cluster=replace(live.launcher.cluster, snapshots=False))
    storage.fill()
    await live.restart()
    assert resumed(live) == ("disk", 5, 2)
    await live.close()


@in_a_loop
async def test_a_stop_waits_for_room(tmp_path, storage):
    live = await at_step_five(tmp_path, storage)
    storage.fill()
    assert (await live.stop()).state == "stopped"
    assert live.run.checkpoints.steps() == [2, 5]


@pytest.mark.parametrize("second_ctrl_c", [False, True])
@in_a_loop
async def test_a_stop_that_cannot_save_fails(tmp_path, storage, second_ctrl_c):
    seconds = 10_000 if second_ctrl_c else 0.05
    live = await at_step_five(tmp_path, storage, f"watchdog.storage_seconds={seconds}")
    live.shutdown.request(at_once=second_ctrl_c)
    live.mends_storage = False
    storage.fill()
    ended = await live.stop()
    assert ended.state == "failed"
    assert "step 5 could not be saved" in ended.reason


@pytest.mark.parametrize(("grace", "state"), [(600, "stopped"), (math.inf, "failed")])
@in_a_loop
async def test_a_job_that_is_being_ended_waits_only_if_it_has_a_grace_time(
    tmp_path, storage, monkeypatch, grace, state
):
    monkeypatch.setattr(committing, "_ENDING_JOB_SECONDS", 0)
    live = await at_step_five(tmp_path, storage)
    live.shutdown.note_job_ending(time.monotonic() + grace)
    storage.fill()
    assert (await live.stop()).state == state


@in_a_loop
async def test_a_hand_over_waits_for_room(tmp_path, storage):
    live = await at_step_five(tmp_path, storage)
    storage.fill()
    await live.halt()
    ended = await live.supervisor._give_up(PLANNED, Decision("requeue", reason="too few nodes"))
    assert (ended.state, ended.reason, live.run.checkpoints.steps()) == (
        "queued",
        "too few nodes",
        [2, 5],
    )
    await live.close()


@pytest.mark.parametrize("broken", ["node0", "node1", "node2"])
@in_a_loop
async def test_buddies_write_for_a_node_whose_own_writes_fail(tmp_path, storage, broken):
    live = await at_step_five(tmp_path, storage, "watchdog.storage_seconds=30", nodes=3)
    (tmp_path / "file").touch()
    live.connections.replicators[broken]._checkpoints = type(live.run.checkpoints)(
        tmp_path / "file"
    )
    assert (await live.stop()).state == "stopped"
    assert live.run.checkpoints.steps() == [2, 5]


@in_a_loop
async def test_snapshots_that_are_damaged_in_memory_are_not_waited_for(tmp_path, storage):
    live = await at_step_five(tmp_path, storage)
    for replicator in live.connections.replicators.values():
        slot = replicator.buffers.find(wire.SnapshotKey(5, 1, 2, 0))
        slot.memory[-50] ^= 1
        assert not is_intact(slot.memory)
    await live.restart()
    assert resumed(live) == ("memory", 4, 2)
    assert "Waiting" not in live.notices()
    await live.close()


@in_a_loop
async def test_orphaned_agents_wait_for_room(tmp_path, storage, monkeypatch):
    async def make_room(seconds):
        if seconds:
            storage.mend()

    live = await at_step_five(tmp_path, storage)
    await live.halt()
    live.connections.on_message = lambda node, message: None
    storage.fill()
    monkeypatch.setattr(asyncio, "sleep", make_room)
    await live.connections.replicators["node0"].flush_unasked([0], seconds=60)
    assert live.run.checkpoints.is_complete(1, 5)
    await live.close()


@in_a_loop
async def test_a_rewind_that_would_drop_the_newest_step_is_refused(tmp_path, storage):
    live = await at_step_five(tmp_path, storage)
    name = requests.leave(live.run, requests.Rewind(2))
    storage.fill()
    await live.restart()
    assert not live.state.answers[name].granted
    assert "step 5 could not be saved" in live.state.answers[name].text
    assert resumed(live) == ("memory", 5, 2)
    await live.close()


@in_a_loop
async def test_a_stop_during_a_change_that_waits_for_the_journal_saves(tmp_path, storage):
    live = await at_step_five(tmp_path, storage)
    requests.leave(live.run, requests.Change({"optimizer.lr": 1}))
    live.shutdown.request()
    live.journal.sync = lambda seconds=None: False
    with pytest.raises(UserError, match="cannot be written"):
        await live.restart()
    assert live.run.checkpoints.steps() == [2, 5]
    del live.journal.sync
    await live.close()


@in_a_loop
async def test_a_save_is_answered_only_by_a_save_after_a_fall_back(tmp_path, storage):
    live = await at_step_five(tmp_path, storage)
    await live.stop()
    (live.run.checkpoints.path(5) / "manifest.json").write_text("damaged")
    await (live := RunWithoutRanks(live.run.root, storage)).start()
    await live.train()
    name = requests.leave(live.run, requests.Save())
    await live.handler.poll()
    assert name not in live.state.answers
    assert live.connections.sent == [wire.TellRanks(Requested("save", 3))]
    await live.train(save=True)
    await live.handler.poll()
    assert live.state.answers[name].granted
    assert (live.state.saved_step, live.run.checkpoints.steps()) == (4, [2, 4])
    assert live.state.answers[name].text == "saved step 4", "`outlast save` prints it"
    await live.close()


@in_a_loop
async def test_a_listing_error_leaves_a_rewinds_target_protected(tmp_path, storage):
    live = await at_step_five(tmp_path, storage, "checkpoint.keep=1")
    requests.leave(live.run, requests.Rewind(2))
    await live.handler.poll()
    storage.fail("listdir", "scandir", part="requests")
    await live.handler.poll()
    await live.train(save=True)
    assert (live.handler.rewind_waits, live.run.checkpoints.steps()) == (True, [2, 6])
    await live.close()


@in_a_loop
async def test_the_next_save_stands_in_for_a_milestone_that_the_disk_refused(tmp_path, storage):
    live = await at_step_five(tmp_path, storage, "checkpoint={keep: 1, keep_steps: [6]}")
    storage.fill()
    await live.train(2)
    storage.mend()
    for _ in range(3):
        await live.train(save=True)
    assert live.run.checkpoints.steps() == [8, 10]
    assert live.run.checkpoints.is_pinned(8)
    assert "step 6 was lost before it reached the disk. Step 8 is pinned" in live.notices()
    await live.close()


@in_a_loop
async def test_a_live_run_whose_checkpoints_have_gone_does_not_start_over(tmp_path, storage):
    live = await at_step_five(tmp_path, storage)
    shutil.rmtree(live.run.checkpoints.folder)
    for _ in range(2):  # the ranks find it gone, and then the supervisor knows
        for replicator in live.connections.replicators.values():
            replicator.buffers.keep_only(None, ())
        verdict = await live.restart()
    assert (verdict.cause, verdict.final) == ("storage", True)
    assert f"outlast rewind {live.run.root} --to 0" in verdict.evidence[0]
    assert "step 2 has vanished" in live.notices()
    assert live.state.attempt == 2
    await live.close()


@in_a_loop
async def test_a_rewind_waits_for_a_milestones_job_and_no_other_starts(tmp_path, storage):
    job = '[sh, -c, \'until [ -e "$0/go" ]; do sleep 0.02; done; cat "$2/manifest.json"\']'
    milestones = f"checkpoint={{milestone_every_steps: 4, milestone_command: {job}}}"
    live = await at_step_five(tmp_path, storage, milestones)
    run = live.run

    async def until(condition):
        async with asyncio.timeout(60):
            while not condition():
                await live.handler.poll()

    try:
        await until(lambda: run.checkpoints.holder(4))
        name = requests.leave(run, requests.Rewind(2))
        await live.handler.poll()
        assert live.handler.needed_restart() is None
        await live.train(3)
        await live.restart()
        assert (name in live.state.answers, run.checkpoints.steps()) == (False, [2, 4, 8])
        assert "the rewind waits, since the checkpoint of step 4 is being read" in live.notices()
    finally:
        (run.root / "go").touch()
    await until(live.handler.needed_restart)
    await live.restart()
    assert (resumed(live), run.checkpoints.steps()) == (("disk", 2, 2), [2])
    assert '"step":4' in run.milestone_log(4).read_text()
    assert run.milestone_log(4).stat().st_mode & 0o077 == 0
    assert not run.milestone_log(8).exists()
    await live.close()
