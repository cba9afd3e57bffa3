import pytest

from outlast.launch.slurm.resizing import NodeRange, is_adjustable
from outlast.run.settings import load_settings

THE_30B = NodeRange(120, 132)


@pytest.mark.parametrize(
    ("options", "nodes", "adjustable"),
    [
        ("", "120-132", True),
        ("--segment=8", "120-128", True),
        ("--segment=16", "128", False),
        ("--segment=18", "126", False),
        ("--gpus=1056", "120-132", False),
        ("--nodes=132", "120-132", False),
    ],
)
def test_the_range_holds_whole_segments_and_leaves_a_chosen_size_alone(options, nodes, adjustable):
    settings = load_settings("llama3-30b", ["cluster.spares=4", f"slurm.options=[{options}]"])
    assert (str(NodeRange.of(settings)), is_adjustable(settings)) == (nodes, adjustable)


@pytest.mark.parametrize("room", range(118, 135))
def test_the_largest_count_that_fits_is_found(room):
    assert THE_30B.largest(lambda count: count <= room) == min(max(room, 120), 132)


@pytest.mark.parametrize(
    ("asked", "reason", "idle", "exact", "count"),
    [
        (132, "AssocGrpGRES", 500, False, 128),
        (128, "QOSMaxGRESPerUser", None, True, 124),
        (121, "MaxGRESPerAccount", 0, True, 120),
        (132, "QOSGrpCpuLimit", 500, False, 128),
        (132, "", 500, False, 128),
        (132, "QOSMaxGRESPerNode", 500, False, 132),
        (132, "QOSMaxJobsPerUserLimit", 500, False, 132),
        (132, "Resources", 125, False, 132),
        (132, "Resources", 131, True, 131),
        (132, "Resources", 119, True, 132),
        (132, "Resources", 140, True, 128),
        (132, "Resources", None, True, 128),
        (132, "JobHeldUser", 131, True, 132),
        (132, "Dependency", 131, True, 132),
        (132, "ReqNodeNotAvail, Reserved for maintenance", 140, True, 132),
    ],
)
def test_a_waiting_job_gives_up_nodes_only_if_that_may_start_it(asked, reason, idle, exact, count):
    assert THE_30B.fewer(asked, reason, idle, exact) == count


def test_it_gives_up_whole_segments():
    nodes = NodeRange(112, 128, segment=8)
    assert [nodes.fewer(128, "Resources", idle, True) for idle in (127, 119, None)] == [
        120,
        112,
        120,
    ]


def test_under_a_quota_it_gives_up_its_spares_before_any_node_that_trains():
    sizes = "cluster.nodes=16", "cluster.spares=2", "cluster.min_nodes=4", "train.global_batch=64"
    nodes = NodeRange.of(load_settings("toy", sizes))
    assert [nodes.fewer(asked, "AssocGrpGRES", 500, False) for asked in (18, 16)] == [16, 11]
