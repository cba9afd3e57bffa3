"""`outlast tune` with real ranks. A user's callback makes chosen layouts fail in chosen ways."""

import json
import re
import shlex
import signal
from pathlib import Path
from statistics import median

import pytest

from outlast.launch.tuning.trials import TrialRunner
from outlast.run.journal import events as ev
from outlast.run.tuning.record import WARM_UP_STEPS, TuningFolder
from support.cluster import start_cluster
from support.emulator import emulated, run_emulated
from support.in_process import in_process, outlast
from support.runs import OUTLAST, TINY, Run
from support.tuning import failed, timed

TROUBLE = '''
import os, threading, torch
from outlast.train.api import Callback

class Trouble(Callback):
    """`fates` says what goes wrong under each "tensor x pipeline"."""

    def __init__(self, fates):
        self.fates = fates

    def before_update(self, step, shards):
        parallel, last = step.settings.parallel, step.settings.ranks - 1
        fate = self.fates.get(f"{parallel.tensor}x{parallel.pipeline}")
        if step.number != 2 or torch.distributed.get_rank() != last:
            return
        if fate == "die":
            os.kill(os.getpid(), 9)
        if fate == "hang":
            threading.Event().wait()
        if fate == "allocate":
            torch.empty(2**46, device=shards[0].weight.device)
        if fate == "miscalculate":
            for shard in shards:
                shard.gradient.mul_(2)
'''
SHORT = [*TINY, "--steps=2", "--choices=none"]


def trouble(folder, fates):
    (folder / "trouble.py").write_text(TROUBLE)
    entry = {"class_path": f"{folder}/trouble.py:Trouble", "args": {"fates": fates}}
    return f"train.callbacks={json.dumps([entry])}"


def outcomes(result):
    return {row["layout"]: row["outcome"] for row in result["candidates"]}


@pytest.mark.slow
def test_four_ranks_pass_over_every_kind_of_failure_and_resume_after_an_interruption(tmp_path):
    fates = {"2x1": "die", "1x2": "hang", "2x2": "allocate", "1x4": "miscalculate"}
    folder, history = TuningFolder(tmp_path / "run-tune"), tmp_path / "history"
    arguments = [
        *("tune", "toy", *SHORT, f"run.dir={tmp_path / 'run'}", trouble(tmp_path, fates)),
        *("model.layers=4", "cluster.nodes=2", "cluster.ranks_per_node=2", "train.device=cpu"),
        *(f"cluster.history={history}", "watchdog.hang_seconds=10", "wandb.mode=offline"),
        *("checkpoint.keep_every_steps=1", "--layouts=5"),
    ]
    with Run(tmp_path / "run") as tuning:
        tuning.spawn([OUTLAST, *arguments])
        tuning.until(lambda: (folder.root / "trials/0002/ranks.log").exists())
        assert "is already tuning" in in_process(*arguments, status=2)
        tuning.process.send_signal(signal.SIGTERM)
        assert "The same command resumes" in tuning.finish(status=1).output
        first = folder.read().trials
        assert [trial.outcome for trial in first] == ["timed"]
        said = tuning.spawn([OUTLAST, *arguments]).finish().output

    trials = folder.read().trials
    assert len(trials) == 5 and trials[:1] == first
    assert "Passed over TP 2, DP 2: died: rank 3 was ended by a signal" in said
    assert said.endswith(folder.fastest.read_text())
    result = json.loads(outlast(*arguments, "--json").stdout)
    assert outcomes(result) == {
        "DP 4": "timed",
        "TP 2, DP 2": "died",
        "PP 2, DP 2": "hung",
        "TP 2, PP 2, DP 1": "out_of_memory",
        "PP 4, DP 1": "loss_differs",
    }
    assert "gradient norm of step 2" in result["candidates"][-1]["problem"]
    assert result["fastest"] == {} and folder.read().trials == trials
    assert not tuning.path.exists() and not history.exists()
    assert not {"checkpoints", "journal", "wandb"} & {path.name for path in folder.root.rglob("*")}


@pytest.mark.slow
def test_on_the_emulated_gpu_the_yaml_trains_as_its_trial_did(tmp_path):
    folder = TuningFolder(tmp_path / "run-tune")
    settings = [f"run.dir={tmp_path / 'run'}", "cluster.ranks_per_node=2", "wandb.mode=disabled"]
    settings += ["train.steps=6", "recovery.standby=false", trouble(tmp_path, {"1x1": "allocate"})]
    done = run_emulated(
        "--gpus", 2, "outlast", "tune", "toy", *SHORT, *settings, "--layouts=2", "--json"
    )
    result = json.loads(done.stdout)
    assert result["device"] == "Emulated GPU"
    assert outcomes(result) == {"DP 2": "out_of_memory", "TP 2, DP 1": "timed"}
    assert result["fastest"] == {"parallel.tensor": 2}
    assert result["candidates"][0]["memory_bytes"] > 0

    with Run(tmp_path / "run") as run:
        run.spawn([*emulated("--gpus", 2), "outlast", "run", folder.fastest]).finish()
    steps, trial = run.events(ev.Step), folder.read().trials[-1]
    assert run.events(ev.Launched)[0].layout == "TP 2, DP 1"
    assert [step.loss for step in steps[:5]] == [step.loss for step in trial.steps]
    seconds = median(step.seconds for step in steps[WARM_UP_STEPS:])
    for source, expected in {run.path: seconds, folder.root: trial.seconds}.items():
        plan = json.loads(outlast("plan", folder.fastest, "--rates-from", source, "--json").stdout)
        found = plan["estimate"]
        assert (found["source"], found["step_seconds"]) == ("measured", expected)


@pytest.mark.slow
def test_a_slurm_job_times_layouts_across_nodes_and_blames_none_for_a_death():
    with start_cluster(nodes=2) as cluster:
        # Stands in for Apptainer: `exec --nv --bind=… --pwd=… IMAGE COMMAND…`.
        apptainer, image = cluster.work / "apptainer", cluster.work / "my image.sif"
        apptainer.write_text('#!/bin/sh\necho "$3" >>"$5"\nshift 5\nexec "$@"\n')
        apptainer.chmod(0o755)
        image.touch()
        cluster.environment["PATH"] += f":{cluster.work}"
        command = [
            *(OUTLAST, "tune", "toy", *SHORT, "--layouts=2", "cluster.nodes=2", "train.device=cpu"),
            *(trouble(cluster.work, {"2x1": "die"}), "slurm.setup=[touch was-set-up]", "--submit"),
            f"slurm.image={image}",
        ]
        job, log = re.match(r"Submitted job (\d+). .* to (.*)", cluster.login(*command)).groups()
        assert f"job {job} is already tuning" in cluster.login(*command, status=2)
        (cluster.work / "trouble.py").unlink()  # the job has its own copy
        cluster.until_empty()
        assert cluster.job(job, "State") == "COMPLETED", Path(log).read_text()
        folder = TuningFolder(cluster.work / "runs/toy-tune")
        record = folder.read()
        assert [trial.outcome for trial in record.trials] == ["timed", "died"]
        assert "rank 1 was ended by a signal" in record.trials[1].problem
        assert len(list(Path(record.trials[0].logs).glob("*.log"))) == 3  # srun's, and each node's
        assert Path(log).read_text().endswith(folder.fastest.read_text())
        assert (cluster.work / "was-set-up").exists()
        assert len(image.read_text().splitlines()) == 6  # on each node: a probe and two trials
        assert not cluster.history.exists() and not (cluster.work / "runs/toy").exists()
        assert cluster.login("sinfo", "-h", "-o%T") == "idle"


@pytest.mark.slow
def test_a_node_that_dies_is_no_candidates_failure():
    with start_cluster(nodes=2) as cluster:
        command = [OUTLAST, "tune", "toy", *SHORT, "cluster.nodes=2", "train.device=cpu"]
        said = cluster.login(*command, "watchdog.startup_seconds=90", "--submit")
        job, log = re.match(r"Submitted job (\d+). .* to (.*)", said).groups()
        folder = TuningFolder(cluster.work / "runs/toy-tune")
        other = "n2" if cluster.until(lambda: batch_host(cluster, job)) == "n1" else "n1"
        cluster.until((folder.root / f"trials/0002/{other}.log").exists)
        cluster.do("kill", other)
        cluster.until(lambda: "The same command resumes" in Path(log).read_text())
        assert other in Path(log).read_text().splitlines()[-1]
        assert folder.read() is None


def batch_host(cluster, job):
    return cluster.job(job, "State") == "RUNNING" and cluster.job(job, "BatchHost")


@pytest.mark.parametrize("retry", [False, True])
def test_retry_repeats_only_what_has_failed(tmp_path, monkeypatch, retry):
    started = []

    def run(self, changes, folder):
        started.append(changes)
        return (
            failed(changes) if changes and len(started) == 2 else timed(changes, 1 + len(changes))
        )

    monkeypatch.setattr(TrialRunner, "run", run)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    arguments = ["tune", "toy", *SHORT, f"run.dir={tmp_path / 'run'}", "train.device=cpu"]
    arguments += ["cluster.ranks_per_node=2", "--layouts=2", "--json"]
    in_process(*arguments)
    present, other = started
    in_process(*arguments, *["--retry"] * retry)
    assert started == [present, other, *[other] * retry]
    last = TuningFolder(tmp_path / "run-tune").read().trials[-1]
    assert (last.changes, last.outcome) == (other, "timed" if retry else "died")


def test_a_dry_run_prints_the_job_and_writes_nothing(tmp_path):
    output = tmp_path / "it's; $(here)"
    settings = ["cluster.nodes=2", "cluster.spares=1", "slurm.account=lab", "slurm.setup=[ml cuda]"]
    script = outlast("tune", "toy", *settings, "--output", output, "--steps=5", "--dry-run").stdout
    lines = script.splitlines()
    assert {"#SBATCH --nodes=2", "#SBATCH --account=lab", "ml cuda"} <= set(lines)
    assert {f"--output={output}", "--steps=5"} <= set(shlex.split(lines[-1]))
    assert list(tmp_path.iterdir()) == []


def test_bad_input_is_refused_before_anything_is_written(tmp_path):
    def refusal(*arguments):
        return in_process("tune", "toy", f"run.dir={tmp_path}/run", *arguments, status=2)

    (mine := tmp_path / "fastest.yaml").write_text("mine")
    assert "--choices bucket: should be among" in refusal("--choices=bucket")
    assert "is in the run's folder" in refusal("--output", tmp_path / "run/tune")
    assert "not a tuning's" in refusal("--output", tmp_path)
    assert "nowhere" in refusal(f"data.paths={tmp_path}/nowhere")
    assert str(mine) in refusal("--output", mine)
    assert list(tmp_path.iterdir()) == [mine] and mine.read_text() == "mine"
