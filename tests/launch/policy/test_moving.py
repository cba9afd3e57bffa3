import math
import random
from dataclasses import replace

import pytest

from outlast.launch.policy.moving import (
    Move,
    Prospects,
    QueueForecast,
    is_worth_taking,
    plan_move,
)
from outlast.run.journal import events as ev
from outlast.run.journal.state import RunState
from outlast.run.model.layout import slowdown
from outlast.run.settings import load_settings
from support.journals import running

# It loses a quarter of its steps, and has 40,000 s to go at this size.
SHRUNKEN = Prospects(step=4, full_step=3, handover=300, steps_left=10_000, job_left=math.inf)
BESIDE = QueueForecast(can_start_beside=True)


def plan(forecast=BESIDE, **changes):
    return plan_move(replace(SHRUNKEN, **changes), forecast, least_wait=100)


def test_a_run_moves_once_being_short_has_lost_it_a_hand_over():
    assert plan() == Move(after=1200)


def test_no_estimate_keeps_a_job_that_waits_beside_the_run_out_of_the_queue():
    assert plan(QueueForecast(True, wait=3e7)) == plan()


@pytest.mark.parametrize(
    "changes", [{"steps_left": 300}, {"job_left": 1200}, {"full_step": 4}, {"full_step": 5}]
)
def test_a_run_stays_if_it_would_not_make_more_steps(changes):
    assert plan(**changes) is None


def test_a_run_gives_up_its_nodes_only_if_it_gains_at_the_limit_of_its_wait():
    assert plan(QueueForecast(False, wait=600)) == Move(after=6400, wait_limit=1300)
    assert plan(QueueForecast(False, wait=4800)) is None  # it would gain if the estimate held
    assert plan(QueueForecast(False, wait=None)) is None


def test_a_job_that_has_started_is_taken_unless_the_run_is_nearly_done():
    assert is_worth_taking(replace(SHRUNKEN, job_left=10))
    assert not is_worth_taking(replace(SHRUNKEN, steps_left=300))


@pytest.mark.parametrize("seed", range(20))
def test_moves_that_always_fail_are_few_and_cost_less_than_being_short(seed):
    draw = random.Random(seed)
    forecast = QueueForecast(False, wait=draw.uniform(0, 3600))
    prospects = replace(SHRUNKEN, full_step=draw.uniform(1, 3.9), steps_left=10**6)
    trained = idle = 0.0
    while (move := plan_move(prospects, forecast, 120)) and trained + move.after < 30 * 86_400:
        trained += move.after
        idle += prospects.handover + move.wait_limit
        prospects = replace(prospects, failed_moves=prospects.failed_moves + 1)
    assert 1 <= prospects.failed_moves <= 7
    assert idle <= trained * prospects.loss * (1 + 1e-9)


def test_the_30b_is_an_eighth_slower_at_any_size_down_to_its_least():
    settings = load_settings("llama3-30b")
    assert [slowdown(settings, 8 * nodes) for nodes in (128, 127, 120)] == [1, 1.125, 1.125]


def test_the_costs_of_moving_are_measured_from_the_journal():
    story = running().train(1, 30).train(9, 2).end(after=3)
    state = RunState.of(story.events)
    first_step = next(event for event in story.events if isinstance(event, ev.Step))
    assert list(state.pace.step_by_nodes.values()) == [2]  # without the first step's warm-up
    assert (state.pace.startup, state.pace.ending) == (first_step.t - story.events[0].t, 3)
    state.apply(ev.MoveQueued("7"))
    assert state.pace.failed_moves == 1
    state.apply(ev.Step(1, 11, 1.0, 2))
    assert state.pace.failed_moves == 0  # the run is at full size
