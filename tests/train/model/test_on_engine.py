"""The settings' rules and fp8 weights, against real Megatron and Transformer Engine."""

import json
import random

import pytest

from outlast.run.errors import UserError
from outlast.run.model.layout import Layout
from outlast.run.plan.stage import Stage
from outlast.run.settings import load_settings
from outlast.run.settings.kernels import broken_kernel_rules
from support import specs
from support.emulator import PROGRAMS, run_emulated

pytestmark = pytest.mark.slow

SMALL = [
    "model={layers: 1, hidden: 64, ffn: 64, heads: 4, kv_heads: 4}",
    "train={seq_len: 32, global_batch: 2, micro_batch: 1}",
    "train={precision: bf16, kernels: transformer_engine}",
]
FP8, FP32, TORCH = "train.precision=fp8", "train.precision=fp32", "train.kernels=torch"
MASK, CP = "train.mask_documents=true", "parallel.context=2 cluster.ranks_per_node=2"
# Each breaks one rule, or stops just short of that.
EDGES = [
    *(f"model.hidden={hidden}" for hidden in (48, 96)),
    *(f"train.seq_len={length}" for length in (1, 2)),
    *(f"{FP32} {other}" for other in (CP, MASK, "model.hidden=24")),
    *(f"{FP32} {TORCH} model.hidden={hidden}" for hidden in (24, 48)),
    *(f"{TORCH} model.hidden=48 {other}" for other in ("", MASK, CP)),
    *(f"{TORCH} model={{heads:1,kv_heads:1,hidden:{size}}}" for size in (258, 264)),
    *(f"{MASK} {CP} {other}" for other in ("", FP8, "train.recompute=full")),
    f"{MASK} model.layers=4 cluster.ranks_per_node=8 "
    "parallel={tensor:2,pipeline:2,context:2,virtual_stages:2}",
    *(f"{FP8} model.ffn={ffn}" for ffn in (72, 80)),
    *(f"{FP8} train.seq_len=24 train.micro_batch={size}" for size in (1, 2)),
    f"{FP8} model={{heads:1,kv_heads:1,hidden:24}}",
    *(f"{FP8} parallel.tensor=4 cluster.ranks_per_node=4 train.seq_len={n}" for n in (16, 32)),
    *(f"model.hidden=48 model.head_dim={size}" for size in (12, 16)),
    *(f"{FP8} model={{heads:1,kv_heads:1,head_dim:{size}}}" for size in (24, 32)),
    *(f"{FP8} model={{hidden:{hidden},head_dim:16}}" for hidden in (72, 80)),
]
QWEN3 = "model={family:qwen3,head_dim:32,kv_heads:2,layers:2}"
SPLIT = "parallel.tensor=2 parallel.pipeline=2 cluster.ranks_per_node=4"
FAMILIES = [
    *(f"{QWEN3} {other}" for other in ("", SPLIT, f"{FP8} {SPLIT}", MASK, CP, f"{TORCH} {SPLIT}")),
    f"{QWEN3} {SPLIT} parallel.sequence=false train.recompute=selective",
    f"{QWEN3} {SPLIT} model.family={specs.QWEN2}",
    f"{QWEN3} {SPLIT} {specs.family('Biased')}",
]
CHOICES = {
    "model.layers": [1, 2, 3, 5, 7],
    "model.hidden": [48, 64, 64, 96, 128],
    "model.ffn": [64, 64, 72],
    "model.tied_embeddings": [False, True],
    "train.seq_len": [24, 32, 32],
    "train.global_batch": [2, 3, 4, 6],
    "train.precision": ["fp32", "bf16", "fp8"],
    "train.gradient_precision": ["fp32", "bf16"],
    "train.kernels": ["transformer_engine", "transformer_engine", "torch"],
    "train.recompute": ["none", "selective", "full"],
    "parallel.tensor": [1, 2, 4],
    "parallel.pipeline": [1, 2, 3],
    "parallel.virtual_stages": [1, 2, 3],
    "parallel.context": [1, 1, 2],
    "parallel.sequence": [False, True],
    "parallel.overlap_data": [False, True],
    "parallel.gather_fp8": [False, True],
    "cluster.nodes": [1, 2, 3],
}
DRAWS = 24


def small(overrides):
    spaced = (each.replace(":", ": ") if "{" in each else each for each in overrides.split())
    return load_settings("toy", [*SMALL, *spaced])


def drawn(generator):
    """Settings that load, with a replica on each node, at any size that they may shrink to."""
    while True:
        values = {key: generator.choice(choices) for key, choices in CHOICES.items()}
        tensor, pipeline, context = (
            values[f"parallel.{kind}"] for kind in ("tensor", "pipeline", "context")
        )
        values |= {"cluster.ranks_per_node": tensor * pipeline * context, "cluster.min_nodes": 1}
        try:
            settings = small(" ".join(f"{key}={value}" for key, value in values.items()))
        except UserError:
            continue
        ranks = generator.randint(1, settings.cluster.nodes) * settings.cluster.ranks_per_node
        # The first rank of its tensor group, since the one process stays on the first GPU.
        return "step", settings, ranks, generator.randrange(0, ranks, tensor)


def as_first_rank(job, overrides):
    settings = small(overrides)
    return job, settings, settings.ranks, 0


@pytest.fixture(scope="module")
def results(engine, tmp_path_factory):
    """Each job with its result, by group. One process does all, as importing is the slow part."""
    generator = random.Random(1)
    two_replicas = f"{FP8} model.layers=2 cluster.nodes=2 parallel.bucket_size=10000"
    groups = {
        "edges": [as_first_rank("step", edge) for edge in EDGES],
        "families": [as_first_rank("step", family) for family in FAMILIES],
        "drawn": [drawn(generator) for _ in range(DRAWS)],
        "user buffers": [
            as_first_rank(
                "step",
                f"model={{heads:6,kv_heads:6,hidden:96,ffn:96}} train.seq_len=48 "
                f"parallel.tensor={size} cluster.ranks_per_node={size}",
            )
            for size in (2, 3)
        ],
        "snapshot": [as_first_rank("snapshot", FP8)],
        "restore": [
            as_first_rank("restore", f"{two_replicas} parallel.gather_fp8={gather}")
            for gather in (False, True)
        ],
    }
    asked, answers = (tmp_path_factory.mktemp("engine") / name for name in ("asked", "answers"))
    jobs = [job for group in groups.values() for job in group]
    asked.write_text(json.dumps([(a, b.model_dump(mode="json"), *rest) for a, b, *rest in jobs]))
    program = PROGRAMS / "settings_on_engine.py"
    run_emulated("--transformer-engine", "python", program, asked, answers)
    found = iter(json.loads(answers.read_text()))
    return {name: [(*job[1:], next(found)) for job in group] for name, group in groups.items()}


def test_a_change_of_betas_and_epsilon_reaches_the_fused_kernel(tmp_path):
    answer = tmp_path / "answer"
    run_emulated("--transformer-engine", "python", PROGRAMS / "changed_adam.py", answer)
    assert json.loads(answer.read_text()) == [[[0.9, 0.95, 1e-8, 1]], [[0.8, 0.99, 1e-5, 2]]]


def refusals(settings):
    return broken_kernel_rules(settings, settings.train.kernels)


@pytest.mark.parametrize("group", ["edges", "drawn"])
def test_the_rules_refuse_exactly_what_fails_in_a_rank(results, group):
    for settings, ranks, rank, result in results[group]:
        case = settings.model, settings.train, settings.parallel, ranks, rank
        assert bool(refusals(settings)) == bool(result["error"]), (refusals(settings), result, case)
    assert {bool(result["error"]) for *_, result in results[group]} == {False, True}


def test_qwen3_and_users_specs_step_with_the_parameters_that_plan_counts(results):
    for settings, ranks, _, result in results["families"]:
        assert result["error"] is None and not refusals(settings)
        assert result["parameters"] == Stage(settings, Layout.of(settings, ranks), 0).parameters


def test_megatron_builds_the_chunks_that_plan_counts(results):
    uneven = 0
    for settings, ranks, rank, result in results["drawn"]:
        if not result["error"]:
            layout = Layout.of(settings, ranks)
            stage = Stage(settings, layout, rank * layout.pipeline // ranks)
            assert tuple(result["chunks"]) == stage.chunks
            uneven += len(set(layout.chunk_layers(settings.model.layers))) > 1
    assert uneven


def test_user_buffers_are_refused_where_they_would_silently_leave_out_their_sums(results):
    (two, *_, with_two), (three, *_, with_three) = results["user buffers"]
    assert with_two["user_buffer_sums"] and not refusals(two)
    assert with_three["user_buffer_sums"] == 0 and refusals(three)


def test_fp8_weights_are_cast_from_exact_masters_and_gathered_as_they_are(results):
    (*_, plain), (settings, ranks, _, gathered) = results["restore"]
    assert gathered["fp8_shards"] and not plain["fp8_shards"]
    assert gathered["exact"] and gathered["cast_from_masters"]
    assert gathered["spare_bytes"] == 0
    assert gathered["waits_in_building"] == plain["waits_in_building"]
    planned = Stage(settings, Layout.of(settings, ranks), 0).gathered_bytes
    assert gathered["gathered_bytes"] == pytest.approx(planned, rel=0.01)
    assert gathered["gathered_bytes"] < 0.8 * plain["gathered_bytes"]


def test_fp8_keeps_nothing_that_a_snapshot_leaves_out(results):
    ((*_, found),) = results["snapshot"]
    assert set(found["extra_state"].values()) == {0}, "current scaling has no history of maxima"
    assert set(found["moments_are_stored"]) == {True}
    assert found["grew"]
