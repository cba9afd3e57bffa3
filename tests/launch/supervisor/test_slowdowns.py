"""The real supervisor in virtual time, with links, devices and storage that become slow."""

import dataclasses
import math
import random
from functools import partial

import pytest

from outlast.launch import history
from outlast.launch import protocol as wire
from outlast.launch.hooks import Notifier
from outlast.launch.supervisor import startup
from outlast.report.ledger import Ledger
from outlast.report.page import render_page
from outlast.report.summary.figures import build_report
from outlast.report.summary.text import summary_text
from outlast.run import requests
from outlast.run.journal import events as ev
from outlast.run.link import messages as link
from support.in_memory.invariants import check_invariants
from support.in_memory.speeds import PAIR_TEST_SECONDS, Speeds
from support.in_memory.world import Cue, World, step

# A step takes 0.2 s, so the best is known by this one.
WARM = step(40)
SETTINGS = [
    *("cluster.nodes=4", "cluster.spares=1", "train.steps=160", "checkpoint.every_steps=100"),
    *("watchdog.straggler_seconds=4", "watchdog.hang_seconds=10"),
    *("checkpoint.memory_every_steps=20", "recovery.revive_seconds=1000"),
]


@pytest.fixture
def new_world(tmp_path, monkeypatch):
    """Its nodes count as machines of their own, since only those have links to test."""
    info = startup.ClusterInfo
    monkeypatch.setattr(
        startup, "ClusterInfo", lambda **given: dataclasses.replace(info(**given), real_nodes=True)
    )

    def new(*overrides, **options):
        world = World(tmp_path / "world", *SETTINGS, *overrides, **options)
        world.speeds = Speeds(world)
        return world

    return new


def sets(world, name, value):
    return partial(setattr, world.speeds, name, value)


def finish(world, *cues):
    world.plan(*cues)
    world.run_to_the_end()
    check_invariants(world)


def story(world):
    return [(each.action, each.suspect) for each in world.events(ev.Incident)]


def findings(world):
    return [(each.cause, each.node) for each in world.events(ev.Slowdown)]


def records(world):
    found, _ = history.read_records(world.run.root.parent / "history")
    return [(each.kind, each.node) for each in found]


def steps(world):
    return [each.step for each in world.events(ev.Step)]


@pytest.mark.parametrize("nodes", [2, 3, 4, 12])
def test_a_slow_link_is_named_and_swapped_with_no_step_lost(new_world, nodes):
    world = new_world(f"cluster.nodes={nodes}")
    finish(world, Cue(WARM, partial(world.speeds.slow_link, 1, 8)))
    assert story(world) == [("swap", "job1-n1")]
    assert findings(world) == [("link", None), ("link", "job1-n1"), ("over", None)]
    assert records(world) == [("suspect", "job1-n1")]
    assert steps(world) == list(range(1, 161))
    ledger = Ledger.of(world.events())
    report = " ".join(summary_text(ledger).split())
    assert "data-parallel transfers take" in report
    assert "job1-n1 reaches at most" in report
    assert "job1-n1 reaches at most" in render_page({"": ledger}, {"": build_report(ledger)})


def test_the_time_of_link_tests_is_a_phase_of_its_own_and_not_blamed_on_imports(new_world):
    world = new_world("recovery.standby=false")
    finish(world, Cue(WARM, partial(world.speeds.slow_link, 1, 8)))
    ledger = Ledger.of(world.events())
    start = ledger.starts[1]
    start.record_phases(ev.Starting(2, {}))
    assert start.phases["testing"] == pytest.approx(2 * PAIR_TEST_SECONDS, abs=0.5)
    assert sum(filter(None, start.phases.values())) == pytest.approx(start.seconds)
    advice = " ".join(summary_text(ledger).split())
    assert "Testing nodes and links took" in advice and "imports" not in advice
    assert "start (s) testing launch" in advice


def test_a_slow_fabric_blames_nobody_and_is_tested_again_only_if_it_gets_worse(new_world):
    world = new_world("train.steps=330")
    worse = Cue(step(260), sets(world, "fabric", 24))
    finish(world, Cue(WARM, sets(world, "fabric", 8)), worse)
    first, second = world.events(ev.Incident)
    assert first.step < 100 < 260 < second.step
    assert story(world) == [("restart", None)] * 2
    assert "single out none" in first.evidence[-1]
    assert records(world) == []


def test_one_stall_in_a_rarely_measured_step_of_a_slowdown_blames_no_node(new_world):
    world = new_world("train.steps=300")
    world.speeds.measured_every, world.speeds.stalls = 23, {23 * 4: 1, 23 * 9: 2}
    finish(world, Cue(step(60), sets(world, "data_seconds", 0.2)))
    assert (findings(world), story(world)) == ([("storage", None)], [])


def test_a_slowdown_that_comes_and_goes_is_tested_ever_more_seldom(new_world):
    world = new_world("train.steps=520")
    turns = [Cue(step(n), sets(world, "fabric", 8 if n % 120 == 40 else 1)) for n in
             (40, 100, 160, 220, 280, 340, 400, 460)]  # fmt: skip
    finish(world, *turns)
    assert findings(world).count(("over", None)) == 4
    assert 1 <= len(story(world)) <= 2


def test_two_slow_links_are_named_and_neither_is_blamed(new_world):
    world = new_world("cluster.nodes=6", "cluster.spares=2")
    world.plan(Cue(WARM, partial(world.speeds.slow_link, 2, 8)))
    finish(world, Cue(WARM, partial(world.speeds.slow_link, 1, 8)))
    assert story(world) == [("restart", None)]
    assert "job1-n[1-2] reach" in world.events(ev.Slowdown)[-1].evidence[-1]
    assert records(world) == []


def test_slow_storage_is_reported_and_stops_nothing(new_world, tmp_path):
    told = tmp_path / "told"
    world = new_world(f"recovery.notify_command=[sh, -c, 'echo \"$0\" >> {told}']")
    finish(world, Cue(WARM, sets(world, "data_seconds", 0.5)))
    assert (findings(world), story(world), records(world)) == ([("storage", None)], [], [])
    notifier = Notifier(world.settings)
    notifier.observe(world.events(ev.Slowdown)[0])
    notifier.close()
    assert "waits for data and saves take 0.5 s a step" in told.read_text()


def test_a_slow_device_is_swapped_without_a_test(new_world):
    world = new_world()
    finish(world, Cue(WARM, partial(world.speeds.slow_device, 2, 2)))
    assert findings(world) == [("rank", "job1-n2"), ("over", None)]
    assert story(world) == [("swap", "job1-n2")]
    assert not any("in pairs" in each.text for each in world.events(ev.Notice))


@pytest.mark.parametrize(("until", "swaps"), [(214, []), (290, [("swap", "job1-n2")])])
def test_a_node_answers_only_for_what_was_lost_while_it_stood_out(new_world, until, swaps):
    """Slow storage has long cost more than a restart when one device slows, briefly or for good."""
    world = new_world("train.steps=300", "watchdog.node_seconds=30", "watchdog.startup_seconds=60")
    world.delay = lambda usual: 6 * usual  # so that a restart takes seconds
    world.plan(Cue(WARM, sets(world, "data_seconds", 0.03)))
    world.plan(Cue(step(200), partial(world.speeds.slow_device, 2, 1.3)))
    finish(world, Cue(step(until), world.speeds.devices.clear))
    assert findings(world)[:2] == [("storage", None), ("rank", "job1-n2")]
    assert story(world) == swaps


@pytest.mark.parametrize(
    ("setting", "times"),
    [("cluster.spares=0", 8), ("train.steps=160", 2.2), ("train.steps=85", 8)],
    ids=["no spare", "it has cost less than a test", "the run is nearly over"],
)
def test_a_run_is_not_stopped_for_a_test_that_cannot_pay(new_world, setting, times):
    world = new_world(setting)
    finish(world, Cue(WARM, partial(world.speeds.slow_link, 1, times)))
    assert (findings(world), story(world)) == ([("link", None)], [])


def test_a_larger_batch_a_shrink_new_code_and_a_brief_stall_are_no_slowdown(new_world):
    world = new_world("cluster.spares=0", "cluster.min_nodes=1", "train.steps=220", freezes=True)
    world.slowdown = lambda ranks: 4 / ranks * (2 if world.asked else 1)
    finish(
        world,
        Cue(WARM, sets(world, "fabric", 20)),
        Cue(step(43), sets(world, "fabric", 1)),
        Cue(step(70), sets(world, "batch", 2)),
        Cue(step(110), partial(world.lose_node, 3)),
        Cue(step(160), world.ask_to_restart),
    )
    assert world.events(ev.Restarted)
    assert len({each.work for each in world.events(ev.BestSteps)}) == 4
    assert findings(world) == []


def test_steps_that_are_profiled_are_no_slowdown(new_world):
    world = new_world()

    def trace(number):
        agent = world.life.scheduler.agents[world.node(0)]
        event = link.JournalEvent(ev.Traced(number, 0))
        agent.tell(wire.RankMessage(1, 0, event))

    world.plan(*(Cue(step(n), partial(trace, n + 1), 0.05) for n in range(40, 80)))
    finish(world, Cue(WARM, sets(world, "fabric", 8)), Cue(step(80), sets(world, "fabric", 1)))
    assert findings(world) == []


def test_a_run_that_is_slow_from_the_start_of_its_next_job_is_noticed(new_world):
    world = new_world()
    world.speeds.links["job2-n3"] = 8
    world.speeds.ever_slow.add("job2-n3")
    finish(world, Cue(WARM, world.ask_to_stop))
    assert story(world) == [("swap", "job2-n3")]


def test_a_stop_does_not_wait_for_the_tests(new_world):
    world = new_world()
    throttle = Cue(WARM, partial(world.speeds.slow_link, 1, 8))
    world.plan(throttle, Cue(wire.RunPairTest, world.press_ctrl_c))
    assert world.supervise().ended.state == "stopped"
    began = next(each for each in world.events(ev.Notice) if "in pairs" in each.text)
    assert world.events()[-1].t - began.t < PAIR_TEST_SECONDS
    assert world.run.checkpoints.steps()[-1] == steps(world)[-1]


@pytest.mark.parametrize("seed", range(24))
def test_whatever_befalls_the_tests_no_state_is_lost_and_no_sound_node_is_blamed(new_world, seed):
    draw = random.Random(seed)
    world = new_world("train.steps=120", seed=seed, job_seconds=draw.choice([None, math.inf]))
    place = draw.randrange(5)
    mishaps = [
        partial(world.lose_node, place),
        partial(world.lose_node, place, silently=True),
        partial(world.evict_node, place),
        partial(world.crash_rank, place),
        partial(world.ask_to_swap, place),
        partial(world.ask, requests.Save()),
        world.send_sigterm,
        world.kill_supervisor,
    ]
    is_stop = lambda seen: isinstance(getattr(seen, "message", None), link.Stop)  # noqa: E731
    moment = [is_stop, wire.RunPairTest, wire.PairTestResult][seed // len(mishaps)]
    mishap = Cue(moment, mishaps[seed % len(mishaps)], draw.choice([0, 0.1, 2]))
    finish(world, Cue(WARM, partial(world.speeds.slow_link, 1, 10)), mishap)
    assert {node for _, node in findings(world)} <= {None, "job1-n1"}
    assert not any(world._chains), "the mishap never came"
