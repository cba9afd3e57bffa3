import random
from fractions import Fraction

import numpy as np
import pytest

from outlast.run.data.order import Blend, permute


@pytest.mark.parametrize("seed", range(20))
def test_a_blend_takes_each_source_in_turn_and_keeps_to_its_share(seed):
    rng = random.Random(seed)
    weights = [rng.choice([0, 1, rng.randint(1, 1000)]) for _ in range(rng.randint(0, 7))] + [3]
    rng.shuffle(weights)
    blend = Blend([Fraction(weight, 7) for weight in weights])
    taken = [0] * len(weights)
    for index in range(500):
        assert blend.positions(index) == taken
        for count, weight in zip(taken, weights, strict=True):
            assert abs(count - index * weight / sum(weights)) <= 1.5
        source, position = blend.locate(index)
        assert weights[source] > 0
        assert position == taken[source]
        taken[source] += 1


def test_positions_are_exact_far_into_a_run():
    blend = Blend([Fraction("0.67"), Fraction("0.15"), Fraction("0.18")])
    assert blend.positions(244_000_000) == [163_480_000, 36_600_000, 43_920_000]


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000])
def test_permute_is_a_permutation(size):
    assert sorted(permute(index, size, 5) for index in range(size)) == list(range(size))


def test_permute_mixes_and_depends_on_the_seed():
    config = [[permute(index, 244_000_000, seed) for index in range(2000)] for seed in (1, 2)]
    correlations = np.corrcoef([range(2000), *config])
    assert abs(correlations - np.eye(3)).max() < 0.08
    assert np.histogram(config[0], 10, (0, 244_000_000))[0].min() > 150
