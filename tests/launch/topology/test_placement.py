import pytest

from outlast.launch.topology.flows import node_flows
from outlast.launch.topology.formats import Topology
from outlast.launch.topology.placement import place, rank_spares
from outlast.run.errors import UserError
from outlast.run.model.layout import Layout
from outlast.run.plan.stage import stages
from outlast.run.plan.traffic import bytes_sent
from support.placement import brute_force, cluster, crossing, settings_for, small_case


def test_flows_follow_megatrons_order_and_add_up_to_the_plans_bytes():
    settings = settings_for(24, per_node=1, tensor=2, context=2, pipeline=3)
    flows = node_flows(settings, 24)
    peers = {kind: {b for a, b in links if a == 0} for kind, links in flows.items()}
    assert peers == {"tensor": {1}, "context": {2}, "data": {2, 6}, "pipeline": {8}}
    sent = [bytes_sent(stage) for stage in stages(settings, Layout.of(settings, 24))]
    for kind, links in flows.items():
        assert links.total() == 8 * sum(stage[kind] for stage in sent)


def test_an_interleaved_pipeline_wraps_round():
    links = node_flows(settings_for(3, tensor=8, pipeline=3, virtual_stages=5), 3)["pipeline"]
    assert links[0, 1] == links[1, 2] == links[0, 2] * 5 // 4


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 40))]
)
def test_near_brute_force_and_never_worse_than_slurm(seed):
    settings, topology, nodes = small_case(seed)
    count = settings.cluster.nodes
    placed = place(settings, topology, nodes, count)
    assert len(placed.active) == count
    assert sorted(placed.active + placed.spares) == sorted(nodes)
    off_nvlink, sent = crossing(settings, topology, placed.active)
    least = brute_force(settings, topology)
    assert off_nvlink == least[0]
    assert sent == placed.crossing_bytes <= 1.1 * least[1]
    assert placed.slurm_crossing_bytes == crossing(settings, topology, nodes[:count])[1]
    assert sent <= placed.slurm_crossing_bytes


@pytest.mark.parametrize(("batch", "together"), [(2, [0, 1]), (8192, [0, 2])])
def test_the_heavier_group_stays_on_a_leaf(batch, together):
    topology, nodes = cluster("abba")
    active = place(settings_for(4, batch=batch, tensor=8, pipeline=2), topology, nodes, 4).active
    assert [index for index, node in enumerate(active) if node in ("n0", "n3")] in (
        together,
        sorted({0, 1, 2, 3} - set(together)),
    )


def test_the_stray_node_is_the_spare_and_a_tie_keeps_slurms_order():
    placed = place(settings_for(3), *cluster("abaa"), 3)
    assert (placed.active, placed.spares) == (["n0", "n2", "n3"], ["n1"])
    assert "3 nodes and 1 spare: an estimated 0 B per step crosses leaf switches" in str(placed)
    topology, nodes = cluster("abbb")
    assert place(settings_for(4), topology, nodes, 4).active == nodes


def test_tensor_groups_stay_inside_racks_of_odd_sizes():
    settings = settings_for(128, per_node=4, tensor=8, pipeline=2)
    topology, nodes = cluster([node // 17 for node in range(136)], "block")
    placed = place(settings, topology, nodes, 128)
    racks = [topology.group_names()[node] for node in placed.active]
    assert racks[::2] == racks[1::2]
    assert placed.notice is None


@pytest.mark.parametrize(("kind", "advice"), [("block", "--segment=2"), ("tree", "tensor=4")])
def test_a_notice_where_tensor_parallelism_must_leave_nvlink(kind, advice):
    placed = place(settings_for(4, per_node=4, tensor=8), *cluster("aaab", kind), 4)
    assert "not NVLink" in placed.notice
    assert advice in placed.notice


def test_name_order_without_a_topology():
    placed = place(settings_for(2), Topology("flat", {}, ""), ["n10", "n9", "n2"], 2)
    assert (placed.active, placed.spares, placed.crossing_bytes) == (["n2", "n9"], ["n10"], None)


@pytest.mark.parametrize(("nodes", "message"), [(["n0"], "needs 2"), (["n0", "n0"], "twice")])
def test_bad_allocations(nodes, message):
    with pytest.raises(UserError, match=message):
        place(settings_for(2), cluster("aa")[0], nodes, 2)


@pytest.mark.parametrize("seed", range(20))
def test_spares_are_ranked_by_the_traffic_after_the_swap(seed):
    settings, topology, nodes = small_case(seed)
    active = nodes[: settings.cluster.nodes]
    spares = [f"spare-{name}" for name in topology.groups]
    for name, hosts in topology.groups.items():
        hosts.append(f"spare-{name}")
    for gone in active:

        def after(spare, gone=gone):
            return crossing(settings, topology, [spare if n == gone else n for n in active])

        assert rank_spares(settings, topology, active, gone, spares) == sorted(spares, key=after)
