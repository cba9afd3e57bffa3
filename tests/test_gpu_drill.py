"""The `gpu-drill` recipe: its plan in full, and the drill itself, cut down, on emulated GPUs."""

import json

import pytest

from outlast.launch.slurm.batch_script import sbatch_options
from outlast.launch.slurm.resizing import NodeRange
from outlast.report.ledger.recovered_losses import STEPS_WITH_TOLERANCE, TOLERANCE
from outlast.run.data import check_data
from outlast.run.settings import load_settings
from support.emulator import emulated
from support.in_process import outlast
from support.runs import faults

SMALL = [
    "model={layers: 4, hidden: 64, ffn: 192, heads: 4, kv_heads: 2, vocab: 264}",
    "train={seq_len: 32, global_batch: 2, kernels: torch}",
    "optimizer={lr: 3e-3, warmup_steps: 5}",
    "parallel={tensor: 1, virtual_stages: 2}",
    "cluster.ranks_per_node=1",
    "checkpoint.memory_every_steps=4",
]
LOSE_THE_MOMENTS = """
import emulated_gpu.sitecustomize  # which this file hides
from outlast.run.checkpoint.snapshot import Snapshot

def open_forgetfully(self, buffer, header=None, original=Snapshot.__init__):
    original(self, buffer, header)
    if header is None:  # it is opened to be read
        self.part = lambda part: Snapshot.part(self, part) * (part == "master")

Snapshot.__init__ = open_forgetfully
"""


@pytest.mark.slow
def test_its_plan_is_a_few_minutes_of_the_30bs_step_on_the_packaged_text(tmp_path):
    drill, whole = (
        json.loads(outlast("plan", recipe, "--json").stdout)
        for recipe in ("gpu-drill", "llama3-30b")
    )
    settings = load_settings("gpu-drill", [f"run.dir={tmp_path}"])
    assert drill["fits"] and check_data(settings)
    assert drill["estimate"]["mfu"] == pytest.approx(whole["estimate"]["mfu"], abs=0.02)
    assert 120 < drill["estimate"]["run_seconds"] < 300
    assert settings.user_buffers and settings.parallel == load_settings("llama3-30b").parallel


def test_its_job_has_the_spare_and_each_fault_has_steps_to_do_again(tmp_path):
    settings = load_settings("gpu-drill")
    options = sbatch_options(settings, tmp_path, str(NodeRange.of(settings)))
    assert {"--nodes=3", "--time=00:30:00"} <= set(options)
    kill, hang, lost = settings.faults
    assert (kill.kind, hang.kind, lost.kind) == ("kill", "hang", "kill_node")
    assert kill.rank // 8 != hang.rank // 8, "a second strike would use up the spare"
    for fault in settings.faults:
        snapshots, redone = divmod(fault.step - 1, settings.checkpoint.memory_every_steps)
        assert snapshots > 0 and redone >= STEPS_WITH_TOLERANCE
    assert settings.checkpoint.every_steps >= settings.train.steps, "or the disk would serve"


@pytest.mark.slow
def test_cut_down_it_ends_with_its_mfu_its_phases_and_a_pass(run, tmp_path):
    rehearsed = faults(
        {"kind": "kill", "step": 8, "rank": 1},
        {"kind": "hang", "step": 12, "rank": 0},
        {"kind": "kill_node", "step": 16, "node": "node1"},
    )
    settings = [*SMALL, "train.steps=16", "watchdog.hang_seconds=8", rehearsed]
    run.start("gpu-drill", *settings, f"cluster.history={tmp_path}/history", prefix=emulated())
    report = run.finish().report()
    assert [each["action"] for each in report["incidents"]] == ["restart", "restart", "swap"]
    assert report["recovered_losses"]["verdict"] == "passed"
    for recovery in report["recovered_losses"]["recoveries"]:
        assert (recovery["source"], recovery["tolerance"]) == ("memory", TOLERANCE)
        assert recovery["steps_compared"] >= 3
    assert [each["phases"]["compiling"] > 0 for each in report["starts"]] == [True] * 4
    for stage in report["breakdown"]["stages"]:
        assert stage["forward"] and stage["backward"] and stage["bubble"]
        assert sum(stage.values()) == pytest.approx(report["breakdown"]["step_seconds"], rel=0.05)
    ending = run.output.rpartition("finished: ")[2]
    for wanted in ("MFU", "on Emulated GPU", "communicators", "passed: after 3 of 3 recoveries"):
        assert wanted in ending
    assert run.directory.checkpoints.steps() == [16]
    assert list(tmp_path.glob("history/*")) == []


@pytest.mark.slow
def test_a_recovery_that_loses_the_moments_fails_it(run, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(LOSE_THE_MOMENTS)
    alone = ["parallel={pipeline: 1, virtual_stages: 1}", "cluster={nodes: 1, spares: 0}"]
    settings = [*SMALL, *alone, "train.steps=8", faults({"kind": "kill", "step": 8, "rank": 0})]
    patched = [*emulated(), "sh", "-c", 'PYTHONPATH="$0:$PYTHONPATH" exec "$@"', tmp_path]
    run.start("gpu-drill", *settings, prefix=patched)
    output = run.finish(status=1).output
    assert "warning: the recovered losses differ" in output
    assert "THE DRILL FAILED" in output.splitlines()[-1]
    report = json.loads(outlast("report", run.path, "--json", status=1).stdout)
    (recovery,) = report["recovered_losses"]["recoveries"]
    assert recovery["mismatch"]["step"] == 6, "step 5 had the right weights and data"
    assert recovery["largest_difference"] > 10 * recovery["tolerance"] > 0
