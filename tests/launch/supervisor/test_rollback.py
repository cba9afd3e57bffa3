"""The real supervisor meets a node that computes wrongly, with a kill at each moment of it."""

import json
import math
import random
from functools import partial

import pytest

from outlast.launch import history
from outlast.launch import protocol as wire
from outlast.launch.policy.corruption import break_tie, judge_check
from outlast.launch.policy.recovery import NodeSummary, RecoveryPolicy, incident_of
from outlast.report.ledger import Ledger
from outlast.report.publish.curves import Curves
from outlast.run import requests
from outlast.run.checkpoint.folder import SPOILED
from outlast.run.journal import events as ev
from outlast.run.journal.state import RunState
from outlast.run.settings import load_settings
from support.in_memory.agents import CHECK_SECONDS
from support.in_memory.invariants import check_invariants
from support.in_memory.world import Cue, World, step
from support.in_process import in_process

STEPS = 24


def world_of(folder, *overrides, nodes=3, spares=1, **options):
    """Checks come after every fifth step and checkpoints after every second, of which one stays."""
    settings = f"""
        cluster.nodes={nodes} cluster.spares={spares} train.steps={STEPS}
        numerics.replay_every_steps=5 checkpoint.every_steps=2 checkpoint.keep=1
    """
    return World(folder, *settings.split(), *overrides, **options)


def passed(number):
    return lambda seen: isinstance(seen, ev.Checked) and seen.step >= number


def mismatch(seen):
    return isinstance(seen, ev.Checked) and seen.outcome != "passed"


def corrupt_after_check(world, number, place=1, *then):
    world.plan(Cue(passed(number), partial(world.corrupt_node, place)), *then)


def excluded(world):
    return {each.node for each in world.events(ev.NodeExcluded)}


def ends_unspoiled(world):
    world.run_to_the_end()
    check_invariants(world)
    assert world.spoiled, "the fault never struck"
    assert world.spoiled_steps_in(STEPS) == []


def test_the_culprit_goes_and_the_run_returns_to_before_its_last_passed_check(tmp_path):
    world = world_of(tmp_path)
    corrupt_after_check(world, 10)
    ends_unspoiled(world)

    (incident,) = world.events(ev.Incident)
    assert (incident.cause, incident.action) == ("gpu_hardware", "swap")
    assert (incident.nodes, incident.evidence[0]) == (["job1-n1"], "job1-n1 differs")
    records, _ = history.read_records(tmp_path / "history")
    assert [(each.kind, each.node) for each in records] == [("exclude", "job1-n1")]
    (rewound,) = world.events(ev.Rewound)
    assert (rewound.step, rewound.spoiled_after) == (10, 10)
    aside = list(world.run.checkpoints.rewound.glob("*/step-*"))
    assert aside and all("after 10" in (each / SPOILED).read_text() for each in aside)
    assert world.run.checkpoints.steps() == [STEPS]

    ledger = Ledger.of(world.events())
    assert ledger.interruptions[0].steps_lost == 5
    assert (ledger.interventions, ledger.seconds["discarded"]) == ([], 0)
    assert ledger.seconds["recomputed"] == pytest.approx(1.0, rel=0.3)
    checks = len(world.events(ev.Checked))
    assert ledger.seconds["checking"] == pytest.approx(checks * CHECK_SECONDS, rel=0.2)


def test_retention_keeps_one_more_checkpoint_at_most(tmp_path):
    world, counts = world_of(tmp_path), []
    count = Cue(ev.Step, lambda: counts.append(len(world.run.checkpoints.steps())))
    world.plan(*[count] * (STEPS - 1))
    world.run_to_the_end()
    assert 2 <= max(counts) <= 3  # the third is there between a commit and its pruning
    assert world.run.checkpoints.steps() == [STEPS]


def test_no_curve_shows_a_spoiled_step(tmp_path):
    world = world_of(tmp_path)
    corrupt_after_check(world, 5)
    ends_unspoiled(world)
    curves, state, rows = Curves(), RunState(), []
    for event in world.events():
        state.apply(event)
        is_wrong = isinstance(event, ev.Step) and (event.step, event.attempt) in world.spoiled
        rows += curves.rows(event, state, {"loss": 9.0 if is_wrong else 1.0})
    points = [row for row in rows if len(row) > 1]
    assert points == [{"train/step": n, "train/loss": 1.0} for n in range(1, STEPS + 1)]


def test_a_snapshot_in_memory_spares_the_way_back_to_the_last_checkpoint(tmp_path):
    world = world_of(tmp_path, "numerics.replay_every_steps=1", "checkpoint.every_steps=100")
    corrupt_after_check(world, 10)
    ends_unspoiled(world)
    assert [each.step for each in world.events(ev.Rewound)] == [10]


def test_a_wrong_last_step_is_not_finished(tmp_path):
    world = world_of(tmp_path)
    world.plan(Cue(step(STEPS - 1), partial(world.corrupt_node, 0)))
    ends_unspoiled(world)
    assert [each.step for each in world.events(ev.Rewound)] == [20]
    assert [each.state for each in world.events(ev.Ended)] == ["finished"]
    assert [each.step for each in world.events(ev.Incident)] == [STEPS]


def last_checkpoint(world):
    return json.loads(in_process("checkpoints", world.run.root, "--json"))[-1]


def test_a_lost_nodes_last_steps_are_named_and_nothing_waits_for_them(tmp_path):
    world = world_of(tmp_path)
    world.plan(Cue(step(13), partial(world.lose_node, 1)))
    world.run_to_the_end()
    check_invariants(world)
    resumed, listed = world.events(ev.Restored)[-1].step, last_checkpoint(world)
    assert listed["unchecked"] == [{"first_step": 11, "last_step": resumed, "nodes": ["job1-n1"]}]
    assert not (listed["checked"] or listed["checked_by_peers"])
    assert world.run.checkpoints.steps() == [STEPS]
    assert RunState.of(world.events()).coverage.settled_step == STEPS


@pytest.mark.parametrize("how", ["swap", "eviction", "stop", "preemption"])
def test_a_node_that_leaves_as_planned_is_checked_first(tmp_path, how):
    world = world_of(tmp_path, job_seconds=math.inf)
    leave = {
        "swap": partial(world.ask_to_swap, 1),
        "eviction": partial(world.evict_node, 1),
        "stop": world.ask_to_stop,
        "preemption": world.send_sigterm,
    }
    world.plan(Cue(step(10), leave[how]))
    world.run_to_the_end()
    assert "job1-n1" not in world.events(ev.Launched)[-1].pids
    assert world.events(ev.Restored)[-1].step % 5, "an interval's check would have covered it"
    assert last_checkpoint(world)["checked"]


def test_a_failed_check_marks_what_a_rewind_has_set_aside(tmp_path):
    world = world_of(tmp_path, "checkpoint.keep=9")
    world.keeps_nodes = True
    corrupt_after_check(world, 10, 1, Cue(step(13), world.kill_supervisor))
    world.supervise()
    in_process("rewind", world.run.root, "--to", 8)
    ends_unspoiled(world)
    aside = world.run.checkpoints.rewound.glob("attempt-1/step-*")
    marked = {int(each.name.removeprefix("step-")): (each / SPOILED).exists() for each in aside}
    assert marked == {step: step > 10 for step in marked} and {10, 12} <= marked.keys()


def test_a_spare_that_is_wrong_from_the_start_costs_no_step(tmp_path):
    world = world_of(tmp_path, spares=2)
    world.plan(Cue(step(7), lambda: (world.corrupt_node(3), world.lose_node(0))))
    world.run_to_the_end()
    check_invariants(world)
    assert excluded(world) == {"job1-n0", "job1-n3"}
    assert (world.spoiled, world.events(ev.Rewound)) == (set(), [])


@pytest.mark.parametrize("place", [0, 1])
def test_a_spare_breaks_the_tie_of_two_replicas(tmp_path, place):
    world = world_of(tmp_path, nodes=2)
    corrupt_after_check(world, 10, place)
    ends_unspoiled(world)
    assert [each.action for each in world.events(ev.Incident)] == ["replay", "swap"]
    assert excluded(world) == {f"job1-n{place}"}


def test_a_tie_that_nothing_can_break_stops_the_run_and_other_nodes_undo_it(tmp_path):
    world = world_of(tmp_path, nodes=2, spares=0)
    corrupt_after_check(world, 10)
    ended = world.supervise().ended
    assert (
        ended.state == "failed" and "cannot tell which is wrong of job1-n0, job1-n1" in ended.reason
    )
    assert excluded(world) == set()
    listed = json.loads(in_process("checkpoints", world.run.root, "--json", status=1))
    marks = [(each["step"], each["checked"], each["for_rollback"]) for each in listed]
    assert marks == [(10, True, True), (15, False, False)]
    first, second = in_process("checkpoints", world.run.root, status=1).splitlines()
    assert first.endswith("checked, kept for a rollback") and "SPOILED" in second

    world.run_to_the_end()
    assert world.spoiled_steps_in(STEPS) == []


MOMENTS = {
    "check": lambda seen: seen == "checking",
    "verdict": mismatch,
    "halt": wire.Halted,
    "incident": ev.Incident,
    "exclusion": ev.NodeExcluded,
    "flush": wire.FlushSnapshots,
    "rewound": ev.Rewound,
    "warm-up": wire.WarmUp,
    "launch": ev.Launched,
}


@pytest.mark.parametrize("delay", [0, 0.01])
@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("nodes", [2, 3])
def test_no_kill_of_the_supervisor_resumes_from_spoiled_state(tmp_path, nodes, moment, delay):
    world = world_of(tmp_path, nodes=nodes)
    world.keeps_nodes = True
    reached = Cue(step(14), lambda: None)
    corrupt_after_check(world, 10, 1, reached, Cue(MOMENTS[moment], world.kill_supervisor, delay))
    ends_unspoiled(world)
    assert world.lives[0].ended is None
    assert excluded(world) == {"job1-n1"}
    assert min(each.step for each in world.events(ev.Rewound)) == 10


@pytest.mark.parametrize("moment", list(MOMENTS)[1:])
def test_a_next_job_without_the_culprit_goes_back_all_the_same(tmp_path, moment):
    world = world_of(tmp_path, job_seconds=math.inf)
    reached = Cue(step(14), lambda: None)
    corrupt_after_check(world, 10, 1, reached, Cue(MOMENTS[moment], world.kill_supervisor))
    ends_unspoiled(world)
    records, _ = history.read_records(tmp_path / "history")
    assert {(each.kind, each.node) for each in records} == {("exclude", "job1-n1")}
    failures = Ledger.of(world.events()).failures_by_cause()
    assert failures == {"gpu_hardware": 1, "crash": 1}


def test_spoiled_checkpoints_show_until_the_next_start(tmp_path):
    world = world_of(tmp_path)
    corrupt_after_check(world, 10, 1, Cue(mismatch, world.kill_supervisor))
    world.supervise()
    listed = json.loads(in_process("checkpoints", world.run.root, "--json", status=1))
    assert [each["spoiled"] for each in listed] == [False, True]


@pytest.mark.parametrize("seed", range(20))
def test_other_mishaps_around_the_rollback_leave_nothing_spoiled(tmp_path, seed):
    draw = random.Random(seed)
    world = world_of(tmp_path, nodes=draw.choice([2, 3]), spares=3, seed=seed)
    world.keeps_nodes = True
    mishaps = [
        partial(world.crash_rank, 0),
        partial(world.hang_rank, 1),
        partial(world.lose_node, 0),
        partial(world.fill_disk, 1.0),
        partial(world.ask, requests.Save()),
        world.ask_to_rewind,
        world.ask_to_stop,
        world.send_sigterm,
        world.kill_supervisor,
    ]
    moments = [ev.Step, *MOMENTS.values()]
    later = [Cue(draw.choice(moments), draw.choice(mishaps), draw.random() / 10) for _ in range(3)]
    world.plan(Cue(step(draw.randrange(1, 18)), partial(world.corrupt_node, 1)), *later)
    world.run_to_the_end()
    check_invariants(world)
    assert world.spoiled_steps_in(STEPS) == []


@pytest.mark.parametrize("seed", range(10))
def test_an_intermittent_fault_is_undone_back_to_the_last_check_that_it_passed(tmp_path, seed):
    world = world_of(tmp_path, "numerics.replay_every_steps=1", seed=seed)
    world.plan(Cue(step(2), partial(world.corrupt_node, 1, 0.3)))
    world.run_to_the_end()
    check_invariants(world)
    assert excluded(world) == {"job1-n1"}
    (caught,) = filter(mismatch, world.events(ev.Checked))
    assert all(made < caught.step for made in world.spoiled_steps_in(STEPS))


def test_mismatches_without_a_culprit_do_not_go_on_for_ever():
    policy = RecoveryPolicy(lambda: load_settings("toy", []), can_requeue=False)
    verdict = judge_check(ev.Checked(1, 9, "spike", "failed", 0, evidence=["no repeat"]), 1)
    actions = []
    for attempt in range(6):
        policy.note_attempt(progressed=True)
        decision = policy.decide(verdict, NodeSummary(["a"], []), now=0, step=10)
        policy.record(incident_of(verdict, decision, attempt=attempt, step=10, noticed=0))
        actions.append(decision.action)
    assert actions == [*["restart"] * 5, "stop"]


def test_without_a_spare_a_suspect_moves_to_another_stage():
    settings = load_settings("toy", ["cluster.nodes=4", "parallel.pipeline=2"])
    assert break_tie(settings, "ab", "abcd", [], []) == list("acbd")


def test_a_known_answer_that_every_node_gets_wrong_blames_none():
    def blamed(*nodes):
        return judge_check(ev.Checked(1, 9, "known_answer", "failed", 0, list(nodes)), 3).nodes

    assert (blamed("a"), blamed("a", "b", "c")) == (("a",), ())


def test_a_wrong_known_answer_just_after_a_right_one_is_heard(tmp_path):
    """Both events name the same step, since the wrong one comes before its own step's report."""
    world = world_of(tmp_path)

    def answer():
        agent = world.life.scheduler.agents[world.node(1)]
        world.corrupt_node(1, chance=0)
        agent.report(ev.Checked(1, 7, "known_answer", "passed", 0))
        agent.report(ev.Checked(1, 7, "known_answer", "failed", 0, [agent.node], 1, ["wrong"]))

    world.plan(Cue(step(7), answer))
    world.run_to_the_end()
    check_invariants(world)
    assert excluded(world) == {"job1-n1"}
