import asyncio
from types import SimpleNamespace

from outlast.launch.policy.rules import Situation, decide, may_grow
from outlast.launch.policy.verdict import PlannedRestart
from outlast.launch.supervisor.cluster import assign_nodes, best_spares_first
from outlast.launch.topology.formats import Topology
from outlast.run.settings import load_settings
from support.supervising import cluster_of

LEAVES = Topology("tree", {"left": ["a", "c", "e", "g"], "right": ["b", "d", "f"]}, "a test")


def services(*overrides):
    settings, said = load_settings("toy", overrides), []
    return SimpleNamespace(settings=settings, inform=said.append)


def test_nodes_are_placed_under_one_switch_where_they_fit():
    cluster = cluster_of(list("abcdefg"), topology=LEAVES)
    assert asyncio.run(
        assign_nodes(services("cluster.nodes=4"), cluster, cluster.nodes, 4)
    ) == list("aceg")


def test_the_spare_under_the_neighbours_switch_comes_first():
    settings = services("cluster.nodes=2").settings
    assert best_spares_first(settings, LEAVES, "bd", ["d"], "agf") == list("fag")


def test_a_shrunk_run_grows_only_by_whole_replicas():
    settings = services("cluster.nodes=4", "cluster.min_nodes=2", "parallel.pipeline=2").settings
    assert not may_grow(settings, "ab", "c")
    assert may_grow(settings, "ab", "cd")
    situation = Situation(0, 1, list("ab"), list("cd"), (), 0, [], 0)
    decision = decide(settings, PlannedRestart(""), situation)
    assert (decision.action, decision.active) == ("grow", list("abcd"))
