import math
from types import SimpleNamespace

import pytest

from outlast.run.api import Tracker
from outlast.run.errors import UserError


@pytest.mark.parametrize("name", ["tokens_per_step", "flops_per_token"])
@pytest.mark.parametrize("count", [-1, 10**19, math.nan])
def test_a_count_that_the_journal_would_not_hold_is_named(name, count):
    with pytest.raises(ValueError, match=f"{name}={count}: should be from 0"):
        Tracker(**{name: count})


def test_without_outlast_it_touches_nothing():
    tracker = Tracker(state={"model": SimpleNamespace(state_dict=None, load_state_dict=None)})
    assert (tracker.is_supervised, tracker.restore()) == (False, 0)
    with tracker.pause():
        assert tracker.step(1, math.nan, metrics={"accuracy": 1}) is None


@pytest.mark.parametrize(
    ("state", "said"),
    [({"seen": 3}, r"state\['seen'\] has the type int"), ([object()], "a dict by name")],
)
def test_what_has_no_state_dict_is_named_even_without_outlast(state, said):
    with pytest.raises(UserError, match=said):
        Tracker(state=state)
