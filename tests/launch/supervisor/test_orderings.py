"""The real supervisor, through many orderings of failures, saves, requests and stops.

OUTLAST_TEST_SEEDS=5000 tries more of them, and OUTLAST_TEST_SEEDS=4321:4322 another one.
"""

import math
import os
import random
import shutil
from functools import partial

import pytest

from outlast.launch import protocol as wire
from outlast.launch.policy.moving import QueueForecast
from outlast.run import requests
from outlast.run.journal import events as ev
from outlast.run.link import messages as link
from support.in_memory.invariants import check_invariants
from support.in_memory.spare_jobs import Site
from support.in_memory.world import STEPS, Cue, World, step

SEEDS = range(*map(int, os.environ.get("OUTLAST_TEST_SEEDS", "100").split(":")))
SEEDS_THAT_FOUND_FAULTS = [456, 977, 1968]
CLUSTERS = [
    "cluster.nodes=1 cluster.spares=1",
    "cluster.nodes=2 cluster.spares=1",
    "cluster.nodes=2 cluster.spares=2 cluster.ranks_per_node=2",
    "cluster.nodes=3 cluster.spares=1 cluster.min_nodes=2",
    "cluster.nodes=3 cluster.min_nodes=1 recovery.revive_seconds=0.5",
    "cluster.nodes=2 cluster.spares=1 checkpoint.memory_every_steps=0",
]
# The moments of a recovery, a save and a stop, at which one mishap may follow another.
DELICATE_MOMENTS = [
    wire.Halt,
    wire.Halted,
    wire.FlushSnapshots,
    wire.ShardWritten,
    wire.WarmUp,
    wire.FetchSnapshots,
    wire.SnapshotsFetched,
    wire.Launch,
    wire.TellRanks,
    ev.Incident,
    ev.Restored,
    ev.Answered,
]


def random_mishap(world, draw):
    place = draw.randrange(12)
    return draw.choice(
        [
            partial(world.crash_rank, place),
            partial(world.hang_rank, place),
            partial(world.lose_node, place),
            partial(world.lose_node, place, silently=True),
            partial(world.evict_node, place),
            partial(world.fill_disk, draw.uniform(0.1, 5), draw.choice([None, place])),
            partial(world.ask, requests.Save()),
            partial(world.ask, requests.Change({"optimizer.lr": draw.uniform(1e-4, 1e-3)})),
            partial(world.ask, requests.Change({"train.steps": STEPS + draw.randint(1, 3)})),
            partial(world.ask_to_swap, place),
            world.preempt_spare_job,
            world.ask_to_rewind,
            world.ask_to_stop,
            world.send_sigterm,
            world.kill_supervisor,
        ]
    )


def random_world(folder, seed):
    """Gives a cluster with a few mishaps at random steps, each with more in its wake."""
    draw = random.Random(f"schedule {seed}")
    job_seconds = draw.choice([None, None, math.inf, 6.0])
    overrides = [*draw.choice(CLUSTERS).split(), f"slurm.queue_ahead={seed % 2 == 1}"]
    site = draw.choice([None, Site(wait_seconds=0.2), Site(wait_seconds=0.2)])
    world = World(folder, *overrides, seed=seed, job_seconds=job_seconds, site=site)
    for _ in range(draw.randint(1, 3)):
        first = Cue(step(draw.randint(1, STEPS)), random_mishap(world, draw), draw.uniform(0, 0.2))
        later = [
            Cue(moment, random_mishap(world, draw), draw.choice([0, draw.uniform(0, 0.1)]))
            for moment in draw.choices(DELICATE_MOMENTS, k=draw.randint(0, 2))
        ]
        world.plan(first, *later)
    return world


@pytest.mark.parametrize("seed", sorted({*SEEDS, *SEEDS_THAT_FOUND_FAULTS}))
def test_the_invariants_hold_in_a_random_ordering(tmp_path, seed):
    world = random_world(tmp_path, seed)
    world.run_to_the_end()
    check_invariants(world)


def test_the_same_seed_gives_the_same_journal(tmp_path):
    def journal(seed):
        world = random_world(tmp_path / "world", seed)
        world.run_to_the_end()
        events = world.events()
        shutil.rmtree(tmp_path / "world")
        return events

    assert journal(1) == journal(1) != journal(2)


def restores(world):
    return [(each.step, each.source) for each in world.events(ev.Restored)]


def incidents(world):
    return [(each.cause, each.action, each.planned) for each in world.events(ev.Incident)]


def is_stop(seen):
    return isinstance(seen, wire.TellRanks) and isinstance(seen.message, link.Stop)


def test_a_spare_that_is_lost_as_it_takes_over_is_replaced_by_the_next(tmp_path):
    world = World(tmp_path, "cluster.nodes=2", "cluster.spares=2")
    world.plan(
        Cue(step(9), partial(world.lose_node, 1), delay=0.15),
        Cue(wire.FetchSnapshots, partial(world.lose_node, 2)),
    )
    world.run_to_the_end()
    check_invariants(world)
    assert incidents(world) == [("node_lost", "swap", False)] * 2
    assert [step for step, _ in restores(world)] == [0, 9]


def test_a_shrinking_run_waits_for_a_full_disk_to_take_the_buddys_copy(tmp_path):
    world = World(tmp_path, "cluster.nodes=2", "cluster.min_nodes=1")
    world.plan(
        Cue(step(9), partial(world.lose_node, 1), delay=0.15),
        Cue(wire.Halt, partial(world.fill_disk, 10.0)),
    )
    world.run_to_the_end()
    check_invariants(world)
    assert incidents(world) == [("node_lost", "shrink", False)]
    assert restores(world) == [(0, "start"), (9, "disk")]


def shrinking_world(folder, *overrides, seed=0):
    """Gives a run that loses one of its two nodes early on, and so slows to a third."""
    usual = "cluster.nodes=2 cluster.min_nodes=1 train.steps=36 recovery.revive_seconds=1000"
    quick = "slurm.poll_seconds=0.1 slurm.full_size_seconds=0.1 slurm.replenish=false"
    world = World(folder, *f"{usual} {quick}".split(), *overrides, seed=seed, job_seconds=math.inf)
    world.slowdown = lambda ranks: 3.0 if ranks == 1 else 1.0
    world.plan(Cue(step(4), partial(world.lose_node, 1)))
    return world


def full_size_job(world, state, delay=0.0):
    return Cue(ev.MoveQueued, partial(world.turn_full_size_job, state), delay)


SHRANK, MOVED = ("node_lost", "shrink", False), ("none", "requeue", True)


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 4])
def test_the_invariants_hold_whatever_befalls_a_move(tmp_path, seed):
    draw = random.Random(f"move {seed}")
    world = shrinking_world(tmp_path, f"slurm.queue_ahead={seed % 2 == 1}", seed=seed)
    world.plan(full_size_job(world, "started", 0.3))
    moment = draw.choice([ev.MoveQueued, wire.Halt, wire.ShardWritten, ev.Incident])
    first = [] if moment is ev.MoveQueued else [Cue(ev.MoveQueued, lambda: None)]
    mishap = draw.choice(
        [
            partial(world.crash_rank, 0),
            partial(world.fill_disk, draw.uniform(0.1, 5)),
            partial(world.ask, requests.Save()),
            partial(world.turn_full_size_job, "ended"),
            world.ask_to_rewind,
            world.ask_to_stop,
            world.send_sigterm,
            world.kill_supervisor,
        ]
    )
    world.plan(*first, Cue(moment, mishap, draw.choice([0, draw.uniform(0, 0.5)])))
    world.run_to_the_end()
    check_invariants(world)
    assert world.events(ev.MoveQueued)


def test_a_shrunken_run_trains_until_its_full_size_job_starts_and_loses_no_step(tmp_path):
    world = shrinking_world(tmp_path)
    world.plan(full_size_job(world, "started", delay=2.0))
    world.run_to_the_end()
    check_invariants(world)
    assert incidents(world) == [SHRANK, MOVED]
    (queued,), steps = world.events(ev.MoveQueued), world.events(ev.Step)
    shrunken = [each for each in steps if each.attempt == 2]
    assert sum(each.t > queued.t for each in shrunken) >= 2
    assert restores(world)[-1] == (shrunken[-1].step, "disk")


def test_a_run_that_is_no_slower_for_shrinking_stays(tmp_path):
    world = shrinking_world(tmp_path)
    world.slowdown = lambda ranks: 3.0 * ranks
    world.run_to_the_end()
    assert world.events(ev.MoveQueued) == []


def test_the_full_size_job_is_withdrawn_when_the_node_comes_back(tmp_path):
    world = shrinking_world(tmp_path, "recovery.revive_seconds=5")
    world.run_to_the_end()
    check_invariants(world)
    assert incidents(world) == [SHRANK, ("none", "grow", True)]
    assert [len(world.events(kind)) for kind in (ev.MoveQueued, ev.MoveWithdrawn)] == [1, 1]


@pytest.mark.parametrize("state", ["cancelled", "over_quota"])
def test_a_job_that_is_cancelled_or_over_quota_is_not_queued_again(tmp_path, state):
    world = shrinking_world(tmp_path)
    world.plan(full_size_job(world, state))
    assert world.supervise().ended.state == "finished"
    assert [len(world.events(kind)) for kind in (ev.MoveQueued, ev.MoveWithdrawn)] == [1, 1]


def test_a_run_that_cannot_save_keeps_its_job_and_lets_the_other_go(tmp_path):
    world = shrinking_world(tmp_path, "checkpoint.every_steps=100")
    world.plan(full_size_job(world, "started"))
    world.plan(Cue(ev.MoveQueued, partial(world.fill_disk, 6.0)))
    world.run_to_the_end()
    check_invariants(world)
    assert incidents(world)[:2] == [SHRANK, ("none", "restart", True)]
    assert restores(world)[2][1] == "memory" and world.events(ev.MoveWithdrawn)


@pytest.mark.parametrize(("wait", "moves"), [(0.1, True), (60.0, False), (None, False)])
def test_a_run_gives_up_its_nodes_first_only_for_a_short_wait(tmp_path, wait, moves):
    world = shrinking_world(tmp_path)
    world.plan(Cue(ev.Launched, partial(world.expect_wait, QueueForecast(False, wait))))
    world.run_to_the_end()
    check_invariants(world)
    assert incidents(world) == [SHRANK, MOVED][: 1 + moves]
    limits = [each.wait_limit for each in world.events(ev.MoveQueued)]
    assert limits == [pytest.approx(0.3)] * moves


def test_a_stop_in_a_preempted_job_saves_and_lets_no_job_follow(tmp_path):
    world = World(tmp_path, "cluster.nodes=2", job_seconds=math.inf)
    world.plan(
        Cue(step(7), partial(world.fill_disk, 2.0)),
        Cue(step(8), world.send_sigterm),
        Cue(wire.FlushSnapshots, world.ask_to_stop),
    )
    life = world.supervise()
    assert (life.ended.state, life.ended.asked) == ("stopped", True)
    assert len(world.events(ev.Leaving)) == 1 and life.scheduler.job.successor is None
    assert world.run.checkpoints.steps()[-1] == world.events(ev.Step)[-1].step > 8


def test_a_rank_that_crashes_as_it_is_asked_to_stop_costs_no_step(tmp_path):
    world = World(tmp_path, "cluster.nodes=2")
    world.plan(Cue(step(8), world.ask_to_stop), Cue(is_stop, partial(world.crash_rank, 0)))
    assert world.supervise().ended.asked
    assert incidents(world) == [("crash", "restart", False)]
    assert world.run.checkpoints.steps()[-1] == world.events(ev.Step)[-1].step >= 8


def test_a_rank_whose_peer_is_halted_first_for_a_stop_has_not_failed(tmp_path):
    def lose_peer():
        agent = world.life.scheduler.agents[world.node(1)]
        agent.ranks.lose_connection(agent)

    world = World(tmp_path, "cluster.nodes=2")
    world.plan(
        Cue(step(3), world.press_ctrl_c),
        Cue(ev.Notice, world.press_ctrl_c),
        Cue(wire.Halt, lose_peer),
    )
    assert world.supervise().ended.asked
    assert (incidents(world), world.errors) == ([], [])
    assert world.run.checkpoints.steps() == [3]


def test_a_job_that_ends_in_a_recovery_passes_the_run_on_though_its_last_save_fails(tmp_path):
    world = World(tmp_path, "cluster.nodes=2", job_seconds=math.inf)
    world.plan(
        Cue(step(9), partial(world.crash_rank, 0), delay=0.15),
        Cue(wire.Halt, partial(world.fill_disk, math.inf)),
        Cue(ev.Incident, world.send_sigterm),
    )
    life = world.supervise()
    assert restores(world) == [(0, "start")]
    assert (life.ended.state, life.scheduler.job.successor) == ("queued", "2")
    assert world.run.checkpoints.steps() == [6]


def test_a_rewind_is_made_once_if_the_supervisor_is_killed_before_its_answer(tmp_path):
    world = World(tmp_path, "cluster.nodes=2")
    world.plan(
        Cue(step(13), partial(world.ask, requests.Rewind(6))),
        Cue(ev.Rewound, world.kill_supervisor),
    )
    world.run_to_the_end()
    check_invariants(world)
    assert [each.step for each in world.events(ev.Rewound)] == [6]
    assert restores(world) == [(0, "start"), (6, "disk")]
    assert requests.waiting(world.run) == []


def test_a_stop_fails_if_storage_never_takes_the_last_step(tmp_path):
    world = World(tmp_path, "cluster.nodes=2", "watchdog.storage_seconds=10")
    world.plan(Cue(ev.Saved, partial(world.fill_disk, math.inf)), Cue(step(9), world.ask_to_stop))
    ended = world.supervise().ended
    assert (ended.state, ended.asked) == ("failed", False)
    assert ended.t - world.events(ev.Step)[-1].t > 10
    assert world.run.checkpoints.steps() == [6]


def adjusting(world, values):
    return partial(world.ask, requests.Adjust(values))


@pytest.mark.parametrize(
    ("key", "mishap"),
    [
        ("watchdog.node_seconds", partial(World.lose_node, place=1, silently=True)),
        ("watchdog.hang_seconds", partial(World.hang_rank, place=1)),
    ],
)
@pytest.mark.parametrize("in_the_next_job", [False, True])
def test_a_new_limit_decides_when_a_silence_is_noticed(tmp_path, key, mishap, in_the_next_job):
    other = ({"watchdog.node_seconds", "watchdog.hang_seconds"} - {key}).pop()
    world = World(tmp_path, "cluster.nodes=2", "cluster.spares=1", f"{other}=20")
    between = [Cue(ev.Answered, world.ask_to_stop)] if in_the_next_job else []
    world.plan(
        Cue(step(1), adjusting(world, {key: 9})), *between, Cue(step(12), partial(mishap, world))
    )
    world.run_to_the_end()
    check_invariants(world)
    (incident,) = world.events(ev.Incident)
    stepped = [each.t for each in world.events(ev.Step) if each.t < incident.noticed]
    assert 8 < incident.t - stepped[-1] < 12
    assert len(world.lives) == 1 + in_the_next_job


@pytest.mark.parametrize("seed", range(30))
def test_the_invariants_hold_when_operational_requests_come_amid_mishaps(tmp_path, seed):
    world, draw = random_world(tmp_path, seed), random.Random(f"operations {seed}")
    asked = [
        requests.DumpStacks(),
        requests.Adjust({"checkpoint.keep": 1, "checkpoint.every_steps": 2}),
        requests.Adjust({"checkpoint.memory_every_steps": draw.choice([0, 2])}),
        requests.Adjust({"watchdog.storage_seconds": 60}),
    ]
    for request in asked:
        moment = draw.choice([step(draw.randint(1, STEPS)), draw.choice(DELICATE_MOMENTS)])
        world.plan(Cue(moment, partial(world.ask, request), draw.uniform(0, 0.1)))
    world.run_to_the_end()
    check_invariants(world)
