import random
from collections import Counter

from outlast.launch.policy.snapshots import choose_buddies, complete_sets
from outlast.launch.protocol import SnapshotKey


def test_the_newest_step_that_every_rank_can_get_comes_first():
    held = {
        "a": [SnapshotKey(5, 1, 2, 0), SnapshotKey(4, 1, 2, 0), SnapshotKey(4, 1, 2, 1)],
        "b": [SnapshotKey(3, 1, 2, 1)],
    }
    assert [each.step for each in complete_sets(held)] == [4]


def test_attempts_are_never_mixed():
    assert complete_sets({"a": [SnapshotKey(5, 1, 2, 0)], "b": [SnapshotKey(5, 2, 2, 1)]}) == []


def test_buddies_cross_switches_as_often_as_is_possible():
    dice = random.Random(2)
    for _ in range(200):
        switches = {f"n{index}": dice.choice("xyz") for index in range(dice.randint(2, 12))}
        buddies = choose_buddies(list(switches), [], switches)
        assert sorted(buddies.values()) == sorted(switches)
        assert all(node != buddy for node, buddy in buddies.items())
        largest = max(Counter(switches.values()).values())
        unavoidable = max(0, 2 * largest - len(switches))
        assert sum(switches[a] == switches[b] for a, b in buddies.items()) == unavoidable


def test_a_lone_node_uses_a_spare():
    switches = {"a": "x", "near": "x", "far": "y"}
    assert choose_buddies(["a"], ["near", "far"], switches) == {"a": "far"}
    assert choose_buddies(["a"], [], switches) == {}
