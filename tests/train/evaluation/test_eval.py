"""`outlast eval` and validation in training, against transformers on the export."""

import json
import os
import shutil
import subprocess
import sys
from itertools import chain, pairwise
from pathlib import Path

import pytest

from outlast.run import requests
from outlast.run.saving.readers import commands_reading
from support.cluster import start_cluster
from support.emulator import run_emulated
from support.engine import engine  # noqa: F401
from support.in_process import in_process
from support.pretrained import write_tokenizer
from support.runs import OUTLAST, Run, outlast, wait_for
from support.shards import documents, numbered, prepared

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]
LENGTH, STEP, END = 32, 24, 256
# Leaving out the 22 tokens of the last sequence would move this loss by far more than is allowed.
VALIDATION = [*numbered("web", 23), "Quite UNLIKE the rest?!"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("eval")
    prepared(folder / "web", numbered("web", 600))
    prepared(folder / "val", VALIDATION)
    prepared(folder / "short", ["web7 x"])
    return folder


@pytest.fixture(scope="module")
def trained(folder):
    """Its blend changes at step 10, to one that does not name the validation set."""
    with Run(folder / "run") as run:
        run.path.mkdir()
        requests.leave(run.directory, requests.Change({"data.paths": [str(folder / "web")]}, 10))
        data = f"data={{paths: [1, {folder}/web, 0, {folder}/val], validation_sequences: 2}}"
        train = f"train={{steps: {STEP}, seq_len: {LENGTH}, global_batch: 8}}"
        yield run.start("toy", data, train, "data.validate_every_steps=8").finish()


def windows(texts):
    tokens = list(chain.from_iterable(texts))
    return [tokens[first : first + LENGTH + 1] for first in range(0, len(tokens) - 1, LENGTH)]


def by_document(window):
    """The token that ends a document is still the one that predicts the next one's first."""
    cuts = [0, *(at + 1 for at, token in enumerate(window[:-2]) if token == END), len(window) - 1]
    return [window[start : stop + 1] for start, stop in pairwise(cuts)]


def transformers_losses(exports, sets):
    packages = subprocess.check_output([ROOT / "scripts/trainers-env"], text=True).strip()
    command = [sys.executable, Path(__file__).with_name("transformers_loss.py"), sets, *exports]
    return json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": packages}))


@pytest.fixture(scope="module")
def theirs(trained, folder):
    """Gives a function that checks some losses against those of transformers."""
    sets = {name: windows(documents(folder / name)) for name in ("val", "short")}
    sets["web"] = windows(documents(folder / "web")[-6:])
    sets["masked"] = [piece for window in sets["val"] for piece in by_document(window)]
    assert len(sets["val"][-1]) == 23
    (folder / "sets.json").write_text(json.dumps(sets))
    for dtype in ("fp32", "bf16"):
        in_process("export", trained.path, "--output", folder / dtype, "--dtype", dtype)
    losses, rounded = transformers_losses([folder / "fp32", folder / "bf16"], folder / "sets.json")
    losses |= {f"{name} in bf16": loss for name, loss in rounded.items()}
    assert abs(losses["val in bf16"] - losses["val"]) > 1e-5
    assert abs(losses["masked"] - losses["val"]) > 1e-4

    def agree_with(ours, **names):
        expected = {name: losses[theirs] for name, theirs in names.items()}
        print({name: f"{abs(ours[name] - loss):.1e}" for name, loss in expected.items()})
        assert ours == pytest.approx(expected, abs=2e-6)

    return agree_with


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_training_reads_the_validation_set_whole_in_every_blend(trained, theirs):
    validation = trained.report()["validation"]
    assert [step for step, _ in validation["val"]] == [8, 16, STEP]
    theirs({"val": validation["val"][-1][1]}, val="val")


def test_a_run_is_evaluated_on_all_that_it_holds_out_and_is_left_as_it_was(trained, theirs, folder):
    before = contents(trained.path)
    command = [OUTLAST, "eval", trained.path, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        wait_for(lambda: commands_reading(trained.directory) or process.poll() is not None)
        assert [reader.step for reader in commands_reading(trained.directory)] == [STEP]
        result = json.load(process.stdout)
    assert (process.returncode, result["step"]) == (0, STEP)
    assert result["tokens"]["val"] == sum(map(len, documents(folder / "val"))) - 1
    theirs(result["losses"], web="web", val="val")
    assert contents(trained.path) == before


def test_the_lm_eval_example_hands_back_what_lm_eval_has_written(trained, tmp_path):
    """lm-eval is too large to install here, so this replays what its release 0.4.13 wrote."""
    results = Path(__file__).with_name("lm_eval_results.json")
    (replay := tmp_path / "lm_eval").write_text(
        '#!/bin/sh -e\ntest -f "${4#pretrained=}/config.json"\ntest "$7 $8" = "--tasks words"\n'
        f'mkdir -p "$6/model"\ncp "{results}" "$6/model/results_1.json"\n'
    )
    replay.chmod(0o755)
    given = [trained.path, str(STEP), trained.directory.checkpoints.path(STEP)]
    variables = {"LM_EVAL": str(replay), "PATH": f"{Path(OUTLAST).parent}:{os.environ['PATH']}"}
    example = ROOT / "examples/lm_eval_milestone.sh"
    subprocess.run([example, "--tasks", "words", *given], env=os.environ | variables, check=True)
    assert trained.report()["scores"] == {"words/acc": [[STEP, 1]], "words/acc_norm": [[STEP, 1]]}


def test_a_copied_checkpoint_in_tensor_and_pipeline_parallelism(trained, theirs, tmp_path):
    """It is made to say that its run trained in bf16, so the default export has those weights."""
    copy = shutil.copytree(trained.directory.checkpoints.path(STEP), tmp_path / "copy")
    described = json.loads((copy / "run.json").read_text())
    described["settings"]["train"]["precision"] = "bf16"
    del described["checksum"]
    (copy / "run.json").write_text(json.dumps(described))
    done = outlast("eval", copy, "--json", "parallel={tensor: 2, pipeline: 2, virtual_stages: 2}")
    assert "TP 2, PP 2, 2 virtual stages, DP 1" in done.stderr
    theirs(json.loads(done.stdout)["losses"], web="web in bf16", val="val in bf16")


def test_masked_documents_in_context_and_data_parallelism(trained, theirs, folder):
    layout = ["parallel.context=2", "cluster.ranks_per_node=4", "train.mask_documents=true"]
    data = ["--data", folder / "val.bin", folder / "short", folder / "val.idx"]
    done = outlast("eval", trained.path, *data, *layout, "--json")
    assert "CP 2, DP 2" in done.stderr
    theirs(json.loads(done.stdout)["losses"], val="masked", short="short")


def test_on_the_emulated_gpus_that_are_idle(trained, theirs):
    busy = 'echo 77 >"$NVML_STAND_IN/gpu0.pid"; exec outlast eval "$0" --json'
    done = run_emulated("--gpus", 3, "sh", "-c", busy, trained.path)
    assert "GPU 0 is in use, and left out" in done.stderr
    assert "on 2 GPUs (DP 2)" in done.stderr
    theirs(json.loads(done.stdout)["losses"], web="web", val="val")


def test_transformer_engine_runs_on_the_emulated_gpu(trained, engine):  # noqa: F811
    """Its kernels compute nothing there, so the losses mean nothing."""
    options = ["train={precision: bf16, kernels: transformer_engine}", "parallel.tensor=2"]
    command = ["outlast", "eval", trained.path, "--json", *options]
    done = run_emulated("--transformer-engine", "--gpus", 2, *command)
    assert json.loads(done.stdout)["losses"].keys() == {"web", "val"}


def test_across_the_nodes_of_a_slurm_allocation(trained, theirs, folder):
    with start_cluster(nodes=2) as cluster:
        shutil.copytree(trained.directory.checkpoints.path(STEP), cluster.work / "copy")
        prepared(cluster.work / "val", VALIDATION)
        command = [OUTLAST, "eval", "copy", "--data", "val", "--json", "parallel.pipeline=2"]
        said = cluster.login("srun", "--nodes=2", "--ntasks-per-node=1", *command)
    theirs(json.loads(said)["losses"], val="val")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--data", "other"], "which is not the model's tokenizer"),
        (["--data", "nowhere"], "--data: nothing matches"),
        (["--step", 5], f"It has {STEP}"),
        (["model.layers=2"], "cannot be set for an evaluation"),
    ],
)
def test_bad_input_is_refused_before_any_rank_starts(
    trained, tmp_path, monkeypatch, arguments, cause
):
    monkeypatch.chdir(tmp_path)
    prepared(tmp_path / "other", ["some text"], str(write_tokenizer(tmp_path / "words")))
    assert cause in in_process("eval", trained.path, *arguments, status=2)
    assert commands_reading(trained.directory) == []
