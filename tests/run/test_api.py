import math

import pytest

from outlast.run.api import Tracker


@pytest.mark.parametrize("name", ["tokens_per_step", "flops_per_token"])
@pytest.mark.parametrize("count", [-1, 10**19, math.nan])
def test_a_count_that_the_journal_would_not_hold_is_named(name, count):
    with pytest.raises(ValueError, match=f"{name}={count}: should be from 0"):
        Tracker(**{name: count})
