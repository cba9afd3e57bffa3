"""The GPU recipes on the emulated GPU, with real Transformer Engine and fewer layers."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from outlast.run.settings import load_settings
from support.emulator import run_emulated
from support.runs import PATIENCE

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
# The others are the toy's, for any device.
GPU_RECIPES = sorted(
    path.stem
    for path in (ROOT / "configs").glob("*.yaml")
    if load_settings(path.stem).train.device == "cuda"
)
CHECKED_IN_FULL = ["llama3-30b", "llama3-30b-fp8"]
SHORT_30B = ["model.layers=10", "train.global_batch=512"]


def check_stage(*arguments, status=0):
    command = [ROOT / "scripts/check-stage", *arguments]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert ended.returncode == status, ended.stdout + ended.stderr
    return ended


def staged(mode, program, folder, *arguments, **variables):
    """Gives what that program of staged.py returned, and what it printed."""
    result, script = folder / "result.json", Path(__file__).with_name("staged.py")
    environment = os.environ | {"PYTHONPATH": str(ROOT / "scripts/checks")} | variables
    # torch sets it in a process that has imported its compiler, and a run would obey it.
    environment.pop("TORCHINDUCTOR_CACHE_DIR", None)
    ended = run_emulated(mode, "python", script, program, result, *arguments, env=environment)
    return json.loads(result.read_text()), ended.stdout


@pytest.mark.parametrize(
    "case", [*CHECKED_IN_FULL, "llama3-30b train.gradient_precision=bf16 model.layers=13"]
)
def test_the_30b_meets_every_check_in_its_first_and_last_stage(engine, case):
    recipe, *overrides = case.split()
    stages = json.loads(check_stage(recipe, *SHORT_30B, *overrides, "--json").stdout)
    assert [(each["stage"], each["rank"]) for each in stages] == [(0, 0), (1, 512)]
    for each in stages:
        assert (each["device"], each["kernels"]) == ("emulated", "transformer_engine")
        assert sorted(each["communicators"]) == [2, 2, 2, 4, 128, 1024]
        assert each["waits"] == each["compiles"] == each["launches_with_gil"] == []
        assert [check["passed"] for check in each["checks"]] == [True] * 5


def test_every_other_gpu_recipe_steps_its_first_and_last_stage(engine, tmp_path):
    assert {*CHECKED_IN_FULL, "llama3-150m", "gpu-drill"} < set(GPU_RECIPES)
    cases = []
    # The longest context stands for the other stages, which differ from it only in sizes.
    alike = {name for name in GPU_RECIPES if "-long-" in name or "-cool-" in name}
    alike.remove("llama3-30b-long-128k")
    for recipe in sorted(set(GPU_RECIPES) - set(CHECKED_IN_FULL) - alike):
        settings = load_settings(recipe)
        parallel, replicas = settings.parallel, settings.ranks // settings.parallel.replica_ranks
        shorter = [
            f"model.layers={parallel.pipeline * parallel.virtual_stages}",
            f"train.global_batch={2 * replicas * settings.train.micro_batch}",
        ]
        cases += [(recipe, shorter, stage) for stage in sorted({0, parallel.pipeline - 1})]
    # Inductor would take longer over each recipe's loss than all the steps do.
    arguments = "in_turn", tmp_path, tmp_path, json.dumps(cases)
    results, _ = staged("--transformer-engine", *arguments, TORCHDYNAMO_DISABLE="1")
    for case, each in zip(cases, results, strict=True):
        assert each["kernels"] == "transformer_engine" and each["launches"] > 100, case
        assert each["waits"] == each["disturbed"] == [] and not each["late_communicators"], case


def test_each_check_can_fail(engine, tmp_path):
    arguments = "spoiled", tmp_path, "llama3-30b", *SHORT_30B, "--stage=1", "--json"
    status, printed = staged(
        "--transformer-engine", *arguments, TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER="1"
    )
    (stage,) = json.loads(printed)
    assert status == 1 and [check["passed"] for check in stage["checks"]] == [False] * 5
    assert stage["communicators"].count(1024) == 2 and stage["communicators"].count(4) == 2
    # Dynamo's tracing, Inductor's loss, Megatron's SwiGLU in Triton, and NVRTC's norm.
    for late in ("torch.compile", "triton_", "_fwd_kernel", "rmsnorm"):
        assert any(late in name for name in stage["compiles"]), stage["compiles"]


def test_the_torch_path_compiles_only_in_the_warm_up_and_a_spare_builds_nothing(tmp_path):
    layout = "parallel={tensor: 2, pipeline: 2, virtual_stages: 2}"
    toy = "toy", layout, "cluster={nodes: 2, ranks_per_node: 4}", f"run.dir={tmp_path}/run"
    options = *toy, "train.precision=bf16", "train.kernels=torch"

    def on_a_new_node(name):
        (node := tmp_path / name).mkdir()
        return staged("--dry", "on_a_node", node, "1", *options, TMPDIR=str(node))[0]

    first, spare = on_a_new_node("first"), on_a_new_node("spare")
    assert first["graphs_built"] > 0 and first["compilers"]
    assert (spare["graphs_built"], spare["compilers"]) == (0, [])
    for each in (first, spare):
        assert each["kernels"] == "torch" and each["launches"] > 100
        assert each["waits"] == each["compiles"] == each["launches_with_gil"] == []
        assert each["disturbed"] == [] and not each["late_communicators"]


@pytest.mark.parametrize(
    ("argument", "message"), [("--stage=2", "stages are 0 to 1"), ("model.layer=2", "model.layer")]
)
def test_bad_usage_is_named(argument, message):
    assert message in check_stage("llama3-30b", argument, status=2).stderr
