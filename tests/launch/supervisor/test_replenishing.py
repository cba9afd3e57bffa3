"""The real supervisor with spare jobs, on a virtual clock."""

import itertools
import math
from functools import partial

import pytest

from outlast.launch import history
from outlast.launch.scheduler import SchedulerBusy
from outlast.run.errors import UserError
from outlast.run.journal import events as ev
from support.in_memory.invariants import check_invariants
from support.in_memory.spare_jobs import Site
from support.in_memory.world import Cue, World, step

ONE_SPARE = "cluster.nodes=2", "cluster.spares=1"
SHRINKS = "cluster.nodes=2", "cluster.min_nodes=1", "slurm.options=[--nodes=2]"


def world_of(folder, site, *overrides, steps=60):
    settings = f"train.steps={steps}", "checkpoint.every_steps=1000", "slurm.poll_seconds=1"
    return World(folder, *settings, *overrides, job_seconds=math.inf, site=site)


def finish(world):
    assert world.supervise().ended.state == "finished"
    check_invariants(world)


def incidents(world):
    return [(each.action, each.planned) for each in world.events(ev.Incident)]


def nodes(world, kind):
    return [each.node for each in world.events(kind)]


def joined(node):
    return lambda seen: isinstance(seen, ev.NodeJoined) and seen.node == node


def test_a_node_that_is_swapped_out_goes_back_and_never_returns(tmp_path):
    world = world_of(tmp_path, Site(free_nodes=[]), *ONE_SPARE)
    world.plan(Cue(step(3), partial(world.ask_to_swap, 1)))
    finish(world)
    order = [type(each) for each in world.events(ev.Incident | ev.Restored | ev.NodeReleased)]
    assert order == [ev.Restored, ev.Incident, ev.Restored, ev.NodeReleased]
    assert world.life.scheduler.job.nodes == [world.node(0), world.node(2)]
    assert (len(world.events(ev.SpareJobSubmitted)), nodes(world, ev.SpareJobStarted)) == (1, [])
    (excluded,) = world.events(ev.NodeExcluded)
    assert excluded.reason.endswith(f"asked for {world.node(1)} to be swapped")


def test_the_batch_host_is_replaced_but_not_given_back(tmp_path):
    world = world_of(tmp_path, Site(), *ONE_SPARE)
    world.plan(Cue(step(3), partial(world.ask_to_swap, 0)))
    finish(world)
    assert (nodes(world, ev.NodeJoined)[-1], nodes(world, ev.NodeReleased)) == ("extra0", [])


@pytest.mark.parametrize(("wait_seconds", "started"), [(0.1, ["extra0"]), (1000, [])])
def test_a_spare_job_is_cancelled_when_the_lost_node_comes_back(tmp_path, wait_seconds, started):
    site = Site(wait_seconds=wait_seconds)
    world = world_of(tmp_path, site, *ONE_SPARE, "recovery.revive_seconds=4")
    world.plan(Cue(step(3), partial(world.lose_node, 2)))
    finish(world)
    assert nodes(world, ev.SpareJobStarted) == nodes(world, ev.NodeReleased) == started
    assert len(world.events(ev.SpareJobEnded)) == len(world.events(ev.SpareJobSubmitted)) == 1
    assert nodes(world, ev.NodeExcluded) == nodes(world, ev.NodeReadmitted) == [world.node(2)]


def test_an_unfit_node_is_sent_back_and_the_next_job_comes_later_and_avoids_it(tmp_path):
    world = world_of(tmp_path, Site(small_nodes={"extra0"}), *SHRINKS, steps=150)
    world.plan(Cue(step(3), partial(world.lose_node, 1)))
    finish(world)
    assert nodes(world, ev.SpareJobStarted) == ["extra0", "extra1"]
    assert "extra0" not in nodes(world, ev.NodeJoined)
    assert list(world.events(ev.Launched)[-1].pids) == [world.node(0), "extra1"]
    first, second = world.life.scheduler.spare_jobs.submitted_at
    assert second - first > 15


def test_a_spare_jobs_time_limit_is_a_planned_swap_onto_a_node_that_was_asked_for_before(tmp_path):
    site = Site(limit_seconds=12)
    world = world_of(tmp_path, site, *SHRINKS, "slurm.save_seconds=3", steps=100)
    world.plan(Cue(step(3), partial(world.lose_node, 1)))
    finish(world)
    assert incidents(world)[:3] == [("shrink", False), ("grow", True), ("swap", True)]
    assert world.events(ev.Incident)[2].suspect == "extra0"
    records, _ = history.read_records(tmp_path / "history")
    assert not any(each.node.startswith("extra") for each in records)


def test_a_preempted_node_may_come_again_in_a_later_job(tmp_path):
    world = world_of(tmp_path, Site(free_nodes=["extra0"]), *SHRINKS, steps=150)
    world.plan(
        Cue(step(3), partial(world.lose_node, 1)),
        Cue(step(30), partial(world.preempt_spare_job, "extra0")),
    )
    finish(world)
    assert incidents(world) == [("shrink", False), ("grow", True), ("shrink", True), ("grow", True)]
    assert nodes(world, ev.NodeReadmitted) == ["extra0"]


def test_a_run_that_cannot_do_without_a_preempted_node_saves_and_leaves_its_job(tmp_path):
    world = world_of(tmp_path, Site(free_nodes=["extra0"]), *ONE_SPARE)
    world.plan(
        Cue(step(3), partial(world.lose_node, 1)),
        Cue(joined("extra0"), partial(world.lose_node, 2), delay=0.5),
        Cue(step(40), partial(world.preempt_spare_job, "extra0")),
    )
    assert world.supervise().ended.state == "queued"
    assert incidents(world) == [("swap", False), ("swap", False), ("requeue", True)]
    assert world.run.checkpoints.steps()[-1] == world.events(ev.Step)[-1].step


@pytest.mark.parametrize("site", [Site(refusal=UserError("no")), Site(obstacle="no")])
def test_a_site_that_refuses_is_reported_once_and_the_run_keeps_its_nodes(tmp_path, site):
    world = world_of(tmp_path, site, *ONE_SPARE, steps=300)
    world.plan(Cue(step(3), partial(world.ask_to_swap, 1)))
    finish(world)
    assert [each.reason for each in world.events(ev.SpareJobsRefused)] == ["no"]
    assert [each.level for each in world.events(ev.Notice)].count("warning") == 1
    assert nodes(world, ev.NodeReleased) == []
    tries = world.life.scheduler.spare_jobs.submitted_at
    pauses = [later - earlier for earlier, later in itertools.pairwise(tries)]
    assert pauses == ([] if site.obstacle else pytest.approx([15, 30], abs=1.5))


def test_a_job_whose_submission_got_no_answer_is_found_and_not_submitted_again(tmp_path):
    site = Site(wait_seconds=30, loses_answers=SchedulerBusy("timed out"))
    world = world_of(tmp_path, site, *ONE_SPARE, steps=300)
    world.plan(Cue(step(3), partial(world.lose_node, 2)))
    finish(world)
    assert len(world.life.scheduler.spare_jobs.submitted_at) == 1
    assert nodes(world, ev.NodeJoined)[-1] == "extra0"


def test_an_agent_of_no_spare_job_is_turned_away(tmp_path):
    world = world_of(tmp_path, Site(), *ONE_SPARE)
    world.plan(Cue(step(3), lambda: world.life.scheduler.revive("stranger")))
    finish(world)
    assert "stranger" not in nodes(world, ev.NodeJoined)


def test_spare_jobs_that_end_together_cost_one_restart(tmp_path):
    size = "cluster.nodes=3", "cluster.min_nodes=1", "slurm.options=[--nodes=3]"
    world = world_of(tmp_path, Site(free_nodes=["extra0", "extra1"]), *size)
    world.plan(
        Cue(step(3), partial(world.lose_node, 1)),
        Cue(step(15), partial(world.lose_node, 2)),
        Cue(step(40), lambda: [world.preempt_spare_job(node) for node in ("extra0", "extra1")]),
    )
    finish(world)
    swaps = [each for each in world.events(ev.Incident) if each.planned and each.nodes]
    assert [(each.action, each.nodes) for each in swaps] == [("shrink", ["extra0", "extra1"])]


@pytest.mark.parametrize(("held_by", "warnings"), [("QOSMaxJobsPerUserLimit", 1), (None, 0)])
def test_a_limit_that_keeps_spare_jobs_waiting_is_reported_once(tmp_path, held_by, warnings):
    world = world_of(tmp_path, Site(free_nodes=[], held_by=held_by), *ONE_SPARE)
    world.plan(Cue(step(3), partial(world.ask_to_swap, 1)))
    finish(world)
    assert [each.level for each in world.events(ev.Notice)].count("warning") == warnings


@pytest.mark.parametrize("is_suspended", [True, False])
def test_a_silent_node_is_blamed_unless_its_spare_job_was_suspended(tmp_path, is_suspended):
    world = world_of(tmp_path, Site(free_nodes=["extra0"]), *SHRINKS, "slurm.poll_seconds=60")

    def freeze():
        spare_jobs = world.life.scheduler.spare_jobs
        spare_jobs.jobs[spare_jobs.job_on("extra0")].is_ending = is_suspended
        world.lose_node(2, silently=True)

    world.plan(Cue(step(3), partial(world.lose_node, 1)), Cue(step(30), freeze))
    assert world.supervise().ended.state == "finished"
    records, _ = history.read_records(tmp_path / "history")
    blamed = history.Exclusions.of(records, world.clock.time()).nodes
    assert ("extra0" in blamed) != is_suspended
