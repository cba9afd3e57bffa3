import math
import random
from dataclasses import replace

import pytest

from outlast.launch.simulation.costs import NAMES, Costs, measure_costs
from outlast.launch.simulation.faults import DAY, Fault, random_faults, silent_faults
from outlast.launch.simulation.replay import Scenario, replay
from outlast.launch.simulation.training import TrainingPeriod
from outlast.report.ledger import Ledger
from outlast.report.summary.figures import build_report
from outlast.run.journal import events as ev
from outlast.run.saving.intervals import Intervals
from outlast.run.settings import load_settings
from support.journals import running

FREE = replace(Costs(**dict.fromkeys(NAMES, 0.0)), step=1.0)
# Meta's example: 2,000 nodes, 6.5 failures per 1,000 node-days, 5 minutes to restart.
MTTF, RESTART = DAY * 1000 / 6.5 / 2000, 300
# A job of a fixed size, with no spare jobs, keeps to its own nodes.
OWN_NODES = "slurm.replenish=false slurm.options=[--nodes=4]"
MOVING = "slurm.options=[] cluster.min_nodes=2"


def simulate(faults, overrides="", seconds=1000, **costs):
    base = (
        f"cluster.nodes=4 checkpoint.every_steps=100 checkpoint.memory_every_steps=10 {OWN_NODES}"
    )
    settings = load_settings("toy", f"{base} {overrides}".split())
    faults = [Fault(*fault) for fault in faults]
    return build_report(
        Ledger.of(replay(Scenario(settings, replace(FREE, **costs), faults, seconds)))
    )


def outcomes(found):
    return [(each["action"], each["steps_lost"]) for each in found["incidents"]]


def metas_example(interval, gap):
    times = [0.0]
    for _ in range(4000):
        times.append(times[-1] + gap())
    overrides = f"checkpoint.every_steps={interval} checkpoint.memory_every_steps=0"
    faults = [(at, "node0", "crash") for at in times[1:]]
    overrides += " recovery.max_restarts=99"
    return simulate(faults, overrides, times[-1], restart=RESTART, startup=RESTART)["ettr"]


@pytest.mark.parametrize(("interval", "ettr"), [(3600, 0.684), (300, 0.932)])
def test_metas_formula_on_its_own_terms(interval, ettr):
    """It takes each failure to come after the restart, and anywhere in an interval alike."""
    draw, whole = random.Random(0), (MTTF - RESTART) / interval - 0.5

    def gap():
        return RESTART + interval * (math.floor(whole + draw.random()) + draw.random())

    assert metas_example(interval, gap) == pytest.approx(ettr, abs=0.004)


@pytest.mark.parametrize(("interval", "ettr"), [(3600, 0.720), (300, 0.934)])
def test_the_exact_formula_for_failures_at_random(interval, ettr):
    exact = interval / (MTTF * math.exp(RESTART / MTTF) * math.expm1(interval / MTTF))
    assert exact == pytest.approx(ettr, abs=0.001)
    draw = random.Random(0)
    found = metas_example(interval, lambda: draw.expovariate(1 / MTTF))
    assert found == pytest.approx(exact, abs=0.007)


def test_the_closed_form_of_a_period_is_that_of_counting_steps():
    draw = random.Random(0)
    for _ in range(40):
        memory, disk, evaluate = draw.randrange(5), draw.randint(1, 9), draw.randrange(7)
        costs = replace(FREE, data=0.25, snapshot=draw.choice([0.5, 8]), evaluation=4)
        period = TrainingPeriod(
            100, after := draw.randrange(20), 2, Intervals(memory, disk), evaluate, costs
        )
        now = 100
        for step in range(after + 1, after + 30):
            now += 2.25
            assert period.end_of(step) == now
            assert (period.step_at(now - 0.01), period.step_at(now)) == (step - 1, step)
            now += costs.snapshot * any(n and step % n == 0 for n in (memory, disk))
            now += 4 * bool(evaluate and step % evaluate == 0)


def test_the_policy_swaps_then_shrinks_then_gives_the_job_up():
    faults = [(at + 0.5, f"node{n}", "gpu_hardware") for n, at in enumerate([125, 302, 700])]
    found = simulate(faults, "cluster.spares=1 cluster.min_nodes=3", restart=20, queue=50)
    assert outcomes(found) == [("swap", 5), ("shrink", 7), ("requeue", 9)]
    seconds = found["seconds"]
    assert (seconds["restart"], seconds["queued"]) == (40, 50)
    assert seconds["recomputed"] == 5 + 7 + 9 * 2  # three nodes need two micro-batches each


def test_a_second_strike_excludes():
    found = simulate([(100, "node1", "crash"), (200, "node1", "hang")], "cluster.spares=1")
    assert [each["nodes"] for each in found["incidents"]] == [[], ["node1"]]


@pytest.mark.parametrize(("other", "lost"), [("node1", 55), ("node2", 5)])
def test_losing_a_node_and_its_buddy_goes_back_to_the_disk(other, lost):
    faults = [(155.5, "node0", "node_lost"), (155.5, other, "node_lost")]
    assert outcomes(simulate(faults, "cluster.spares=2")) == [("swap", lost)]


@pytest.mark.parametrize(("cause", "lost"), [("node_lost", 12), ("gpu_hardware", 2)])
def test_a_copy_on_its_way_is_lost_only_with_its_node(cause, lost):
    found = simulate([(152.5, "node0", cause)], "cluster.spares=1", buddy=3)
    assert outcomes(found) == [("swap", lost)]


def test_a_spare_that_fails_interrupts_nothing_but_is_gone():
    faults = [(50, "node4", "gpu_hardware"), (200, "node0", "gpu_hardware")]
    assert outcomes(simulate(faults, "cluster.spares=1")) == [("requeue", 0)]


def test_a_shrunken_run_grows_when_its_node_is_repaired():
    found = simulate([(100, "node0", "node_lost")], "cluster.min_nodes=2", repair=200)
    assert [each["planned"] for each in found["incidents"]] == [False, True]
    assert (found["ranks"], found["steps"]) == (4, 100 + 100 + 700)


def test_a_used_spare_is_replaced_and_its_successor_fails_in_turn():
    faults = [(at, "node1", "gpu_hardware") for at in (100, 300)]
    faults += [(500, "node4", "gpu_hardware"), (700, "node1", "gpu_hardware")]
    found = simulate(faults, "cluster.spares=1 slurm.replenish=true", queue=50, startup=10)
    assert [(each["action"], each["nodes"]) for each in found["incidents"]] == [
        ("swap", [node]) for node in ("node1", "node4", "new2")
    ]
    # Each of four nodes is given back at once, and the next is paid for once its job has started.
    assert found["gpu_hours"]["paid"] * 3600 == pytest.approx(5 * 1000 - 4 * 50)


@pytest.mark.parametrize(
    ("node", "cause", "kept"),
    [("node1", "gpu_hardware", 0), ("node1", "node_lost", 3660), ("node0", "gpu_hardware", 9900)],
)
def test_a_lost_node_is_waited_for_and_the_batch_host_is_never_given_back(node, cause, kept):
    found = simulate([(100, node, cause)], "cluster.spares=1 slurm.replenish=true", 10_000)
    assert found["gpu_hours"]["paid"] * 3600 == pytest.approx(5 * 10_000 + kept)


def test_a_shrunken_run_grows_onto_a_spare_job():
    faults = [(100, "node1", "gpu_hardware")]
    found = simulate(faults, "cluster.min_nodes=2 slurm.replenish=true", queue=200)
    assert outcomes(found) == [("shrink", 0), ("grow", 0)]
    assert (found["ranks"], found["steps"]) == (4, 100 + 100 + 700)


def test_with_no_node_to_come_a_run_moves_and_trains_while_the_job_waits():
    found = simulate([(110, "node1", "gpu_hardware")], MOVING, startup=10, queue=300)
    assert outcomes(found) == [("shrink", 0), ("requeue", 0)]
    # At half speed, it has lost a start-up's 10 s after 20 s. Then the job waits for 300 s.
    assert found["incidents"][1]["noticed_at"] == 110 + 20 + 300
    assert (found["seconds"]["queued"], found["steps"]) == (0, 100 + 160 + 560)


def test_a_run_does_not_move_once_it_is_whole_again_or_nearly_done():
    costs = {"startup": 10, "queue": 300}
    found = simulate([(110, "node1", "gpu_hardware")], MOVING, repair=200, **costs)
    assert outcomes(found) == [("shrink", 0), ("grow", 0)]
    assert outcomes(simulate([(670, "node1", "gpu_hardware")], MOVING, **costs)) == [("shrink", 0)]


def test_time_limits_cost_a_save_a_wait_and_a_start_but_no_step():
    found = simulate([], time_limit=300, startup=10, ending=5, queue=50)
    assert outcomes(found) == [("requeue", 0)] * 2
    spent = {name: seconds for name, seconds in found["seconds"].items() if seconds}
    assert spent == {"productive": 855, "queued": 100, "startup": 30, "saving": 15}


def test_a_run_that_makes_no_progress_waits_for_a_person():
    faults = [(at, f"node{n}", "crash") for n, at in enumerate([50, 55, 60])]
    found = simulate(faults, "recovery.max_restarts=1", restart=20, operator=400)
    assert (outcomes(found)[-1][0], found["seconds"]["down"]) == ("stop", 400)


def test_a_run_that_keeps_failing_on_a_node_that_it_cannot_spare_goes_on_in_another_job():
    faults = [(at, "node0", "crash") for at in (50, 55, 60)]
    found = simulate(faults, "recovery.max_restarts=1", restart=20, operator=400, queue=50)
    assert outcomes(found)[-1][0] == "requeue"
    assert (found["seconds"]["down"], found["seconds"]["queued"]) == (0, 50)


@pytest.mark.parametrize("seed", range(30))
def test_any_costs_give_a_sound_journal(seed):
    draw = random.Random(seed)
    costs = Costs(**{name: draw.choice([0, 1, 9]) * draw.random() for name in NAMES})
    costs = replace(costs, step=0.5, time_limit=draw.choice([0, 300]), repair=costs.repair * 50)
    overrides = f"cluster.nodes=4 cluster.spares={seed % 3} cluster.min_nodes={2 + seed % 2 * 2}"
    settings = load_settings(
        "toy",
        [*overrides.split(), f"slurm.replenish={seed % 4 > 0}", "data.validate_every_steps=7"],
    )
    faults = [
        replace(each, is_silent=each.cause == "gpu_hardware" and draw.random() < 0.3)
        for each in random_faults(6, 200, 3000, seed)
    ]
    events = list(replay(Scenario(settings, costs, faults, 3000)))
    times = [event.t for event in events]
    assert times == sorted(times)
    ledger = Ledger.of(events)
    assert build_report(ledger) == build_report(Ledger.of(events, with_coverage=False))
    assert ledger.wall_seconds == pytest.approx(times[-1])
    assert 2999.99 <= times[-1] < 3100
    assert sum(step.span for step in ledger.kept_steps) == ledger.steps.head > 0
    for event in events:
        if isinstance(event, ev.Launched):
            assert len(event.pids) == event.ranks


def test_random_faults_come_at_their_rate_whatever_the_spares():
    faults = random_faults(100, 1000, 50_000, seed=1)
    assert len(faults) == pytest.approx(5000, rel=0.04)
    assert [f for f in random_faults(101, 1000, 50_000, seed=1) if f.node != "node100"] == faults


def test_costs_are_measured_from_a_journal():
    story = running().train(1, 3).train(9, 2, data=0.5, save=0.25).fail(7, "hang")
    story.launch(4).restore(10, 1).train(2, 2, data=0.5).fail(1)
    story.launch(4).restore(0, 6, "disk").train(1, 2.5).end(after=3)
    costs = {name: seconds for name, (seconds, _) in measure_costs(story.events, "run").items()}
    assert costs.items() >= {"step": 2, "data": 0.5, "startup": 11, "restart": 5.5}.items()
    assert costs.items() >= {"notice": 1, "notice_hang": 7, "load": 5, "ending": 3}.items()
    assert "notice_silence" not in costs


@pytest.mark.parametrize(("planned", "noticing"), [(False, 107), (True, None)])
def test_link_tests_are_no_part_of_a_measured_restart(planned, noticing):
    story = running().train(1, 3).train(9, 2).fail(7, "interconnect", planned=planned)
    story.events[-1].t = story.now = story.now + 100
    story.events[-1].testing_seconds = 100
    costs = measure_costs(story.launch(4).restore(10, 1).train(2, 2).events, "run")
    assert (costs["restart"][0], costs.get("notice_hang", [None])[0]) == (5, noticing)


def test_checks_take_their_share_and_auto_keeps_it_under_half_a_percent():
    fixed = simulate([], "numerics.replay_every_steps=9", check=1)
    assert fixed["seconds"]["checking"] == pytest.approx(100, abs=1)
    auto = simulate([], seconds=100_000, check=1)
    assert 0.0035 < auto["seconds"]["checking"] / 100_000 < 0.005


def test_silent_corruption_goes_back_to_the_checkpoint_before_the_last_passed_check():
    """Steps 280 and 320 are checked, so the checkpoint of step 300 is spoiled."""
    silent = (290.5, "node1", "gpu_hardware", None, None, True)
    found = simulate([silent], "cluster.spares=1 numerics.replay_every_steps=40")
    assert outcomes(found) == [("swap", 120)]
    assert (found["seconds"]["recomputed"], found["rewinds"]) == (120, [])


def test_silent_corruption_comes_once_in_79_days_on_1024_gpus():
    assert len(silent_faults(128, 8, 79_000 * DAY, seed=1)) == pytest.approx(1000, rel=0.1)
