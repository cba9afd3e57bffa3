"""How many spare jobs to ask for, and when a node goes back."""

import pytest

from outlast.launch.policy.replenishing import (
    MOST_WAITING,
    ReplenishPolicy,
    needs_replacement,
    should_release,
)
from outlast.run.settings import load_settings


@pytest.fixture
def policy():
    return ReplenishPolicy(load_settings("toy", ["cluster.nodes=2", "cluster.spares=30"]))


@pytest.mark.parametrize(
    ("usable", "coming", "to_submit", "surplus"),
    [(32, 0, 0, 0), (29, 0, 3, 0), (29, 2, 1, 0), (31, 3, 0, 2), (2, 1, MOST_WAITING - 1, 0)],
)
def test_it_asks_for_what_is_missing_and_no_more(policy, usable, coming, to_submit, surplus):
    assert policy.jobs_to_submit(usable=usable, coming=coming, now=0) == to_submit
    assert policy.surplus(usable=usable, coming=coming) == surplus


def test_failures_in_a_row_slow_it_to_a_try_an_hour_and_are_then_forgotten(policy):
    now, pauses = 0.0, []
    for _ in range(10):
        for _ in range(3):  # jobs that were submitted together
            policy.note_failure(now)
        assert policy.jobs_to_submit(usable=31, coming=0, now=policy.retry_at - 1) == 0
        pauses.append(policy.retry_at - now)
        now = policy.retry_at
        assert policy.jobs_to_submit(usable=31, coming=0, now=now) == 1
    assert pauses == [15, 30, 60, 120, 240, 480, 960, 1920, 3600, 3600]
    policy.note_failure(now + 4000)
    assert policy.retry_at == now + 4015


def test_a_job_is_replaced_two_hours_before_its_limit_or_half_way_to_it():
    assert [needs_replacement(left, 86_400) for left in (7300, 7100)] == [False, True]
    assert [needs_replacement(left, 3600) for left in (1900, 1700)] == [False, True]


def test_a_node_that_may_return_is_kept_for_an_hour_or_while_it_is_needed():
    assert should_release(may_return=False, is_needed=True, seconds_out=0)
    assert not should_release(may_return=True, is_needed=False, seconds_out=3500)
    assert should_release(may_return=True, is_needed=False, seconds_out=3700)
    assert not should_release(may_return=True, is_needed=True, seconds_out=1e6)
