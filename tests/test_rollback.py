"""Real ranks, one of whose nodes computes wrongly, and kills in the check and in the rollback."""

import sys

import pytest

from outlast.run.checkpoint.folder import SPOILED
from outlast.run.journal import events as ev
from support.runs import TINY, Run, faults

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


def test_a_run_ends_with_the_undisturbed_weights_through_kills_in_both(tmp_path):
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
    with Run(tmp_path / "run") as run, Run(tmp_path / "undisturbed") as undisturbed:
        run.start("toy", *settings)
        run.until(lambda: [each for each in run.events(ev.Checked) if each.outcome == "failed"])
        run.process.kill()
        run.process.wait()
        run.start("toy", *settings).finish()
        undisturbed.start("toy", *TRAINING, "cluster.ranks_per_node=2").finish()

        assert run.state() == undisturbed.state()
        assert run.losses() == undisturbed.losses()
        assert {each.node for each in run.events(ev.NodeExcluded)} == {"node1"}
        assert [each.spoiled_after for each in run.events(ev.Rewound)] == [6]
        (milestone,) = run.directory.checkpoints.rewound.glob("*/step-*08")
        assert (milestone / SPOILED).read_text() in (milestone / "milestone-8.log").read_text()
        assert ev.Scored in map(type, run.events())
        scores = run.report()["scores"].get("attempt", [])  # the second job may be too late
        assert [8, 1] not in scores
