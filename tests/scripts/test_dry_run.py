"""The plan against true steps of the Trainer on fake tensors, for a small model."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SCRIPTS = Path(__file__).parents[2] / "scripts/checks"
SMALL = (
    "model.layers=4 model.hidden=512 model.ffn=1792 model.heads=8 model.kv_heads=4 "
    "model.vocab=8192 train.seq_len=1024 train.global_batch=4 train.micro_batch=1 "
    "train.precision=bf16"
)
CASES = {
    "one rank, tied": "model.tied_embeddings=true train.micro_batch=4",
    "fp32": "train.precision=fp32 cluster.nodes=4 parallel.overlap_data=false",
    "interleaved": "cluster.nodes=4 parallel.tensor=2 parallel.pipeline=2 "
    "parallel.virtual_stages=2 train.global_batch=3",
    "uneven, bf16 gradients": "cluster.nodes=4 parallel.pipeline=2 parallel.virtual_stages=2 "
    "model.layers=5 train.gradient_precision=bf16 model.tied_embeddings=true",
    "the update is the peak": "train.gradient_precision=bf16 train.seq_len=64 train.micro_batch=4",
    "tied across stages": "cluster.nodes=4 parallel.pipeline=4 model.tied_embeddings=true",
    "no sequence parallelism": "cluster.nodes=16 parallel.tensor=4 parallel.sequence=false",
    "context": "cluster.nodes=8 parallel.tensor=2 parallel.context=2 train.micro_batch=2",
    "qwen3": "cluster.nodes=2 parallel.tensor=2 model.qk_norm=true model.head_dim=128",
    "masked": "cluster.nodes=2 train.mask_documents=true train.micro_batch=2",
    "selective": "cluster.nodes=4 parallel.tensor=2 train.recompute=selective train.micro_batch=2",
    "full": "cluster.nodes=4 parallel.tensor=2 parallel.context=2 train.recompute=full "
    "train.micro_batch=4 model.vocab=512",
}
# One process for many, as Megatron's import takes longer than the steps do.
EVERY_CASE = """
import dataclasses, gc, json, os, sys
gc.disable()
from dry_run.step import DryRunner, planned, unfused_stages

runner, results = DryRunner(), {}
for name, overrides in json.loads(sys.argv[1]).items():
    stages = unfused_stages("toy", overrides.split())
    results[name] = [
        [dataclasses.asdict(figures) for figures in (planned(stage), runner.step(stage))]
        for stage in stages
    ]
print(json.dumps(results), flush=True)
os._exit(0)  # unloading torch takes seconds
"""


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=SCRIPTS, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def results():
    """In two processes at once, beside the script."""
    cases = [(name, f"{SMALL} {overrides}") for name, overrides in CASES.items()]
    with ThreadPoolExecutor() as pool:
        script = pool.submit(python, "-m", "dry_run", "toy", "--json", "train.global_batch=4")
        halves = [json.dumps(dict(cases[start::2])) for start in (0, 1)]
        first, second = pool.map(lambda half: python("-c", EVERY_CASE, half), halves)
    return first | second | {"script": script.result()}


@pytest.mark.parametrize("case", CASES)
def test_the_plan_matches_a_true_step_on_every_stage(results, case):
    for plan, run in results[case]:
        assert plan["parameters"] == run["parameters"]
        assert plan["matmul_flops"] == run["matmul_flops"]
        assert plan["peak_memory_bytes"] == pytest.approx(run["peak_memory_bytes"], rel=0.1)
        large = {kind: sent for kind, sent in run["bytes_sent"].items() if sent > 10_000}
        assert plan["bytes_sent"] == pytest.approx(large, rel=0.01)


def test_the_script_prints_one_json_document(results):
    (result,) = results["script"]
    assert result["agree"]
    assert result["dry_run"]["parameters"] == 230_976
