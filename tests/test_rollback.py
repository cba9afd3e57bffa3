"""Real ranks, one of whose nodes computes wrongly, and kills in the check and in the rollback."""

import json
import sys

import pytest

from outlast.run.checkpoint.folder import SPOILED
from outlast.run.journal import events as ev
from support.runs import SCRIPTS, TINY, Run, faults

pytestmark = pytest.mark.slow

TRAINING = [*TINY, "train.steps=16", "train.device=cpu", "recovery.standby=false"]
# The job scores its step, and that of the spoiled milestone is still running at the rollback.
JOB = """
import os, subprocess, sys, time
run, step, _ = sys.argv[1:]
attempt = os.environ["OUTLAST_MILESTONE_ATTEMPT"]
outlast = os.path.join(os.path.dirname(sys.executable), "outlast")
subprocess.run([outlast, "score", run, "--step", step, "attempt=" + attempt])
time.sleep(500 if attempt == "1" else 0)
"""


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    with Run(tmp_path_factory.mktemp("undisturbed") / "run") as run:
        return run.start("toy", *TRAINING, "cluster.ranks_per_node=2").finish()


def test_a_run_ends_with_the_undisturbed_weights_through_kills_in_both(tmp_path, undisturbed):
    (job := tmp_path / "job.py").write_text(JOB)
    settings = [
        *TRAINING,
        *("cluster.nodes=2", "cluster.spares=1", "numerics.replay_every_steps=6"),
        *("checkpoint.every_steps=2", "checkpoint.keep=1", "checkpoint.keep_steps=[8]"),
        f"checkpoint.milestone_command=[{sys.executable},{job}]",
        faults(
            {"kind": "corrupt", "step": 7, "rank": 1},
            {"kind": "slow", "step": 9, "rank": 0, "seconds": 0.5},
            {"kind": "kill", "step": 12, "rank": 0, "during": "check"},
        ),
    ]
    with Run(tmp_path / "run") as run:
        run.start("toy", *settings)
        run.until(lambda: [each for each in run.events(ev.Checked) if each.outcome == "failed"])
        run.process.kill()
        run.process.wait()
        run.start("toy", *settings).finish()

        assert run.state() == undisturbed.state()
        assert run.losses() == undisturbed.losses()
        assert {each.node for each in run.events(ev.NodeExcluded)} == {"node1"}
        assert [each.spoiled_after for each in run.events(ev.Rewound)] == [6]
        (milestone,) = run.directory.checkpoints.rewound.glob("*/step-*08")
        assert (milestone / SPOILED).read_text() in (milestone / "milestone-8.log").read_text()
        assert ev.Scored in map(type, run.events())
        scores = run.report()["scores"].get("attempt", [])  # the second job may be too late
        assert [8, 1] not in scores


def test_a_spare_breaks_a_tie_and_a_wrong_known_answer_is_undone(run, undisturbed):
    broken = {"node": "node1", "step": 7}, {"node": "node0", "step": 13, "matmul": True}
    path = f"{SCRIPTS / 'faulty_node.py'}:FaultyNode"
    callbacks = [{"class_path": path, "args": {"run": str(run.path), **each}} for each in broken]
    run.start(
        "toy",
        *TRAINING,
        "cluster={nodes: 2, spares: 2}",
        "numerics={replay_every_steps: 6, matmul_every_steps: 15}",
        "checkpoint.every_steps=4",
        f"train.callbacks={json.dumps(callbacks)}",
    ).finish()
    mismatches = [each for each in run.events(ev.Checked) if each.outcome != "passed"]
    assert [(each.trigger, each.outcome, each.nodes) for each in mismatches] == [
        ("interval", "undecided", ["node0", "node1"]),
        ("start", "failed", ["node1"]),
        ("known_answer", "failed", ["node0"]),
    ]
    assert [each.node for each in run.events(ev.NodeExcluded)] == ["node1", "node0"]
    assert [each.spoiled_after for each in run.events(ev.Rewound)] == [6, 12]
    assert run.state() == undisturbed.state()
