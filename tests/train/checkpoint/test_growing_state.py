"""State that outgrows its slots comes back from a buddy, in a fork and after a rewind."""

import json
from itertools import accumulate
from pathlib import Path

import pytest

from outlast.run.journal import events as ev
from support.in_process import in_process
from support.runs import TINY, Run, faults

pytestmark = pytest.mark.slow

# A row is a tenth of a first snapshot, so slots are both enlarged and reused.
HISTORY = {"class_path": f"{Path(__file__).with_name('growing.py')}:History"}
HISTORY["args"] = {"width": 10_000}


def remembers_every_loss(run, losses):
    """`losses` are those of all steps from the first. Gives the steps that were checked."""
    steps, sums = run.steps(), [0, *accumulate(losses)]
    for step in steps:
        expected = pytest.approx(sums[step["step"] - 1], abs=1e-3)
        assert step["metrics"] == {"listed": expected, "stacked": expected}
    return [step["step"] for step in steps]


def test_it_survives_a_lost_node_a_fork_to_another_layout_and_a_rewind(run, tmp_path):
    cluster = "cluster={nodes: 2, spares: 1, ranks_per_node: 1}"
    saves = "checkpoint={every_steps: 10, memory_every_steps: 1}"
    lost = faults({"kind": "kill_node", "step": 8, "node": "node1"})
    settings = [*TINY, cluster, saves, "train.steps=12", "recovery.standby=false"]
    run.start("toy", *settings, lost, f"train.callbacks=[{json.dumps(HISTORY)}]").finish()
    restored = run.events(ev.Restored)[-1]
    assert restored.source == "memory" and restored.step >= 3
    losses = run.losses()
    assert remembers_every_loss(run, losses) == list(range(1, 13))

    alone = ["cluster.nodes=1", "cluster.spares=0"]
    with Run(tmp_path / "fork") as fork:
        in_process("fork", run.path, "--at", 10, "--output", fork.path, *alone)
        fork.start(fork.directory.settings).finish()
        assert remembers_every_loss(fork, losses)[-2:] == [11, 12]

    in_process("rewind", run.path, "--to", 10)
    run.start(run.directory.settings, *alone, "faults=[]").finish()
    assert remembers_every_loss(run, losses)[-1] == 12 and run.steps()[-1]["attempt"] == 3
    assert not [text for text in run.warnings() if "History" in text]
