"""A device that computes wrongly is excluded, and the run ends as if it had never been there."""

import pytest

from outlast.run.journal import events as ev
from support.emulator import emulated
from support.in_turn import train_in_turn
from support.runs import TINY, Run, faults

pytestmark = pytest.mark.slow

COMMON = [*TINY, "train.steps=14", "checkpoint.every_steps=4", "recovery.standby=false"]
CHECKED = "numerics.replay_every_steps=4"
# The nodes, the ranks on each, the layout, and the two ranks that go wrong.
LAYOUTS = {
    "DP 2": (2, 1, [], (1, 0)),
    "DP 4": (2, 2, ["train.precision=bf16"], (0, 3)),
    "TP 2, PP 2": (4, 1, ["parallel={tensor: 2, pipeline: 2}"], (1, 2)),
}


def corrupt(step, rank, error):
    return {"kind": "corrupt", "step": step, "rank": rank, "error": error}


def verdicts(run):
    checks = (check for check in run.events(ev.Checked) if check.outcome != "passed")
    return [(check.trigger, check.step, check.outcome, check.nodes) for check in checks]


def excluded(run):
    return [event.node for event in run.events(ev.NodeExcluded)]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    layouts = {name: (nodes * each, more) for name, (nodes, each, more, _) in LAYOUTS.items()}
    runs = {name: Run(folder / str(number)) for number, name in enumerate(layouts)}
    plan = [
        (ranks, [*COMMON, *more, f"run.dir={runs[name].path}", "numerics.replay_every_steps=0"])
        for name, (ranks, more) in layouts.items()
    ]
    train_in_turn(plan, folder)
    return runs


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_flipped_bit_and_a_small_error_are_each_undone(run, undisturbed, layout):
    nodes, each, more, (first, second) = LAYOUTS[layout]
    cluster = f"cluster={{nodes: {nodes}, ranks_per_node: {each}, spares: 2}}"
    wrong = faults(corrupt(6, first, "bit"), corrupt(13, second, "small"))
    run.start("toy", *COMMON, CHECKED, *more, cluster, wrong).finish()
    bad = [f"node{rank // each}" for rank in (first, second)]
    assert verdicts(run) == [("interval", 8, "failed", bad[:1]), ("end", 14, "failed", bad[1:])]
    assert excluded(run) == bad
    incidents = [(each.cause, each.rank) for each in run.events(ev.Incident)]
    assert incidents == [("gpu_hardware", first), ("gpu_hardware", second)]
    assert run.losses() == undisturbed[layout].losses()
    assert run.state() == undisturbed[layout].state()


def test_on_the_emulated_gpu_a_spike_is_put_down_to_the_hardware_before_it_is_applied(
    run, tmp_path
):
    common = [*COMMON, "cluster={nodes: 2, ranks_per_node: 1}"]
    wrong = faults(corrupt(11, 1, "large"))
    run.start("toy", *common, CHECKED, "cluster.spares=1", wrong, prefix=emulated()).finish()
    assert {each.device for each in run.events(ev.Restored)} == {"Emulated GPU"}
    assert verdicts(run) == [("spike", 10, "failed", ["node1"])]
    assert max(step.step for step in run.events(ev.Step) if step.attempt == 1) == 10
    assert excluded(run) == ["node1"]
    with Run(tmp_path / "plain") as plain:
        plain.start("toy", *common, "numerics.replay_every_steps=0", prefix=emulated()).finish()
    assert run.state() == plain.state()


def test_a_lone_device_is_judged_by_a_spare(run):
    wrong = faults(corrupt(6, 0, "bit"), corrupt(10, 0, "bit"))
    run.start("toy", *COMMON, CHECKED, "cluster.spares=1", wrong).finish(status=1)
    assert verdicts(run) == [
        ("interval", 8, "undecided", ["node0"]),
        ("start", 8, "failed", ["node0"]),
        # By now node0's early answers vote too.
        ("interval", 12, "failed", ["node1"]),
    ]
    assert not run.events(ev.Checked)[0].by_peers
