import random

import numpy as np
import pytest

from outlast.launch.health.pair_test import PairTrial
from outlast.launch.policy.slow_links import judge_links, next_round
from outlast.launch.policy.slowdowns import Stretch, Window, explain, is_slow
from outlast.run.breakdown.summary import MeasuredStep
from outlast.run.journal.parts import PARTS
from outlast.run.model.layout import Layout

NODES = ["a", "b", "c", "d"]
# Each node has one tensor-parallel pair, and the second stage has more to compute.
LAYOUT = Layout(tensor=2, pipeline=2, context=1, virtual_stages=1, data=2, micro_batches=8)
EVERY = slice(None)


def window(extra=0.0, storage=0.0, **grown):
    parts = np.full((8, len(PARTS)), 0.1, np.float32)
    parts[:, PARTS.index("forward")] = [7] * 4 + [8] * 4
    for part, ranks in grown.items():
        parts[ranks, PARTS.index(part)] += extra
    stretches = [Stretch(1, 3, 3 * (10 + extra), 3 * storage)] * 4
    return Window(stretches, [MeasuredStep(2, 10 + extra, parts)], LAYOUT)


@pytest.mark.parametrize(
    ("slowed", "cause", "node", "is_tested"),
    [
        (window(3, forward=[1], tensor_parallel=[0], bubble=slice(2, 8)), "rank", "a", False),
        (window(3, forward=[4, 5]), "rank", "c", False),
        (window(3, forward=[4, 7]), "compute", None, False),
        (window(3, forward=EVERY), "compute", None, False),
        (window(3, callbacks=[0]), "callbacks", None, False),
        (window(3, storage=3, data=[2], data_parallel=[0]), "storage", None, False),
        (window(3, data_parallel=[0, 2]), "link", None, True),
        (window(3, bubble=EVERY), "link", None, True),
        (window(3, tensor_parallel=[2, 3]), "link", "b", False),
        (window(3, tensor_parallel=EVERY), "link", None, True),
    ],
)
def test_the_breakdown_tells_a_rank_from_a_link_and_from_storage(slowed, cause, node, is_tested):
    why = explain(slowed, window().times(), NODES)
    assert (why.cause, why.node, why.needs_link_tests) == (cause, node, is_tested)


def test_a_lone_node_is_never_singled_out():
    assert explain(window(3, forward=[1]), window().times(), ["a"]).node is None


def test_a_scripts_links_are_tested_unless_it_waits_for_storage():
    best = Window([Stretch(1, 3, 30)] * 4).times()
    assert explain(Window([Stretch(1, 3, 60)] * 4), best, NODES).needs_link_tests
    assert explain(Window([Stretch(1, 3, 60, 25)] * 4), best, NODES).cause == "storage"


def test_a_slowdown_must_last_through_every_stretch():
    best, slow = 10, Stretch(1, 3, 300)
    assert is_slow(Window([slow] * 4), best, 1.1)
    assert not is_slow(Window([slow, slow, Stretch(1, 3, 31), slow]), best, 1.1)


def timed(count, shares, seed=0):
    """Tests nodes whose links have these shares of the full rate. None is a test not made."""
    draw, nodes, rounds = random.Random(seed), [f"n{number}" for number in range(count)], []

    def trial(first, second):
        both = [shares.get(node, 1.0) for node in (first, second)]
        if None in both:
            return PairTrial(first, second, None)
        return PairTrial(first, second, min(both) > 0, 4e10 * min(both) * draw.uniform(0.9, 1.1))

    while pairs := next_round(nodes, rounds):
        assert len({node for pair in pairs for node in pair}) == 2 * len(pairs)
        rounds.append([trial(*pair) for pair in pairs])
    return judge_links(nodes, rounds), len(rounds)


@pytest.mark.parametrize("share", [0.5, 0.01, 0])
@pytest.mark.parametrize("count", [3, 4, 5, 6, 7, 128, 2048])
def test_one_slow_node_is_found_in_a_few_rounds(count, share):
    for place in range(count) if count < 8 else [77]:
        found, rounds = timed(count, {f"n{place}": share}, place)
        assert found.node == f"n{place}"
        assert rounds <= (2 if count % 2 == 0 else 3)


@pytest.mark.parametrize(
    "shares",
    [
        {},
        {f"n{number}": 0.1 for number in range(128)},
        {f"n{number}": 0.1 for number in range(100)},
        {f"n{number}": 0.5 for number in range(16)},
        {"n3": 0.5, "n90": 0.5},
        {"n3": None},
        {f"n{number}": None for number in range(128)},
        {f"n{number}": 0 for number in range(128)},
    ],
    ids=["none", "all", "most", "a switch", "two", "one untested", "all untested", "all down"],
)
def test_what_several_nodes_show_blames_nobody(shares):
    assert timed(128, shares)[0].node is None


def test_a_node_far_below_the_other_slow_ones_is_singled_out():
    assert timed(128, {"n3": 0.5, "n90": 0.05})[0].node == "n90"


def test_the_node_with_most_to_do_is_not_blamed_when_all_compute_slower():
    def two_nodes(*factors):
        slowed = window(8 * (max(factors) - 1))
        slowed.measured[0].parts[:, PARTS.index("forward")] *= np.repeat(factors, 4)
        return explain(slowed, window().times(), ["a", "b"])

    assert (two_nodes(1.2, 1.2).cause, two_nodes(1.2, 1.2).node) == ("compute", None)
    assert (two_nodes(1, 1.2).node, two_nodes(1.5, 1).node) == ("b", "a")
