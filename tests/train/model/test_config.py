"""Transformer Engine needs a GPU, so here its settings meet only Megatron's own validation."""

import support.one_rank  # noqa: F401  # isort: skip

import sys
from types import ModuleType

import pytest
from megatron.core.models.common.embeddings import rope_utils
from megatron.core.pipeline_parallel.schedules import get_schedule_table

from outlast.run.errors import UserError
from outlast.run.model.layout import Layout
from outlast.run.plan.memory import layers_in_flight
from outlast.run.plan.stage import stages
from outlast.run.runtime.environment import collective_timeout, training_environment
from outlast.run.settings import load_settings
from outlast.train.model.config import data_parallel_config, optimizer_config, transformer_config
from outlast.train.model.kernels import choose_kernels


@pytest.fixture
def engine(monkeypatch):
    """All that the validation asks of Transformer Engine is that it has a fused RoPE."""
    monkeypatch.setattr(rope_utils, "fused_apply_rotary_pos_emb", object())
    for name in ("transformer_engine", "transformer_engine.pytorch"):
        monkeypatch.setitem(sys.modules, name, ModuleType(name))


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
@pytest.mark.parametrize(
    ("recipe", "option"),
    [
        ("llama3-30b", "train.recompute=none"),
        ("llama3-30b", "train.recompute=selective"),
        ("llama3-30b", "train.recompute=full"),
        ("llama3-30b", "train.deterministic=true"),
        ("llama3-30b", "train.mask_documents=true"),
        ("llama3-30b", "parallel.context=2"),
        ("llama3-30b-16-nodes", "train.recompute=none"),
    ],
)
def test_megatron_accepts_the_30b_recipe_and_rewrites_none_of_it(engine, recipe, option, precision):
    settings = load_settings(recipe, [option, f"train.precision={precision}"])
    kernels = choose_kernels(settings, "cuda")
    config = transformer_config(settings, Layout.of(settings, settings.ranks), kernels)
    ddp, optimizer = data_parallel_config(settings), optimizer_config(settings)
    ddp.finalize()
    assert ddp.pad_buckets_for_high_nccl_busbw
    assert config.transformer_impl == "transformer_engine"
    assert config.apply_rope_fusion and config.bias_activation_fusion
    assert config.gradient_accumulation_fusion and config.sequence_parallel
    assert config.tp_comm_overlap != settings.train.deterministic
    assert (config.fp8, config.fp8_recipe == "tensorwise") == (
        ("hybrid", True) if precision == "fp8" else (None, False)
    )
    assert ddp.overlap_grad_reduce and ddp.overlap_param_gather and optimizer.overlap_param_gather
    environment = training_environment(settings, "cuda")
    assert environment["CUDA_DEVICE_MAX_CONNECTIONS"] == "1"
    assert int(environment["UB_TIMEOUT"]) > collective_timeout(settings)
    # Megatron's attention refuses to be deterministic without it.
    assert (environment.get("NVTE_ALLOW_NONDETERMINISTIC_ALGO") == "0") == config.deterministic_mode


@pytest.mark.parametrize(
    ("precision", "device", "expected"),
    [("bf16", "cuda", "transformer_engine"), ("fp32", "cuda", "torch"), ("bf16", "cpu", "torch")],
)
def test_auto_takes_transformer_engine_where_it_is_faster(engine, precision, device, expected):
    settings = load_settings("toy", [f"train.precision={precision}"])
    assert choose_kernels(settings, device) == expected


@pytest.mark.parametrize("asked", ["train.kernels=transformer_engine", "train.precision=fp8"])
def test_asking_for_missing_kernels_is_an_error(asked):
    with pytest.raises(UserError, match=f"{asked} needs Transformer Engine"):
        choose_kernels(load_settings("toy", [asked]), "cuda")


def test_the_fp8_recipe_with_bf16_gradients_reaches_all_three_configurations(engine):
    settings = load_settings("llama3-30b-fp8", ["train.gradient_precision=bf16"])
    config = transformer_config(settings, Layout.of(settings, settings.ranks), "transformer_engine")
    ddp, optimizer = data_parallel_config(settings), optimizer_config(settings)
    assert config.fp8_param and ddp.fp8_param_gather and not ddp.grad_reduce_in_fp32
    assert config.fp8_recipe == optimizer.fp8_recipe == "tensorwise"
    default = data_parallel_config(load_settings("llama3-30b"))
    assert default.grad_reduce_in_fp32 and not default.fp8_param_gather


@pytest.mark.parametrize(("layers", "micro_batches"), [(13, 3), (17, 7), (22, 22), (23, 31)])
def test_plan_counts_the_layers_in_flight_as_megatron_orders_them(layers, micro_batches):
    overrides = [f"model.layers={layers}", f"train.global_batch={4 * micro_batches}"]
    overrides += ["parallel={pipeline: 3, virtual_stages: 4}", "cluster.nodes=3"]
    settings = load_settings("toy", overrides)
    layout = Layout.of(settings, settings.ranks)
    group = layout.interleave_group
    order = [chunk for _, chunk in get_schedule_table(micro_batches, 4, group)]
    for stage in stages(settings, layout):
        warm_up = 2 * (2 - stage.index) + 3 * group
        alive = [
            sum(stage.chunks[chunk] for chunk in order[: done + 1])
            - sum(stage.chunks[3 - chunk] for chunk in order[: max(done - warm_up, 0)])
            for done in range(len(order))
        ]
        assert layers_in_flight(stage) == max(alive)
