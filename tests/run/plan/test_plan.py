from dataclasses import replace

import pytest

from outlast.run.model.arithmetic import flops_per_token, parameters
from outlast.run.model.layout import Layout
from outlast.run.plan.cards import CARDS
from outlast.run.plan.fit import fit
from outlast.run.plan.memory import memory
from outlast.run.plan.ranking import rank_layouts
from outlast.run.plan.saving import checkpoints_kept
from outlast.run.plan.speed import step_time
from outlast.run.plan.stage import distinct_stages, stages
from outlast.run.plan.summary import make_plan
from outlast.run.plan.traffic import traffic
from outlast.run.settings import load_settings

H100 = CARDS["h100"]
LLAMA_405B = [
    "llama3-30b",
    "model={layers: 126, hidden: 16384, ffn: 53248, heads: 128}",
    "parallel={tensor: 8, pipeline: 8, context: 2, virtual_stages: 8}",
    "train={global_batch: 512, gradient_precision: bf16}",
    "cluster.min_nodes=128",
]


def stages_of(recipe, *overrides):
    settings = load_settings(recipe, overrides)
    return stages(settings, Layout.of(settings, settings.ranks))


def plan_of(recipe, *overrides, card=H100):
    return make_plan(load_settings(recipe, overrides), card, price=2, layouts=3)


@pytest.mark.parametrize("recipe", [["llama3-30b"], ["llama3-8b"], ["llama3-1b"], LLAMA_405B])
def test_the_stages_add_up_to_the_model_and_its_flops(recipe):
    every = stages_of(*recipe)
    settings, layout = every[0].settings, every[0].layout
    model = settings.model
    copied_norms = (layout.tensor - 1) * (2 * model.layers + 1) * model.hidden
    held = layout.tensor * sum(stage.parameters for stage in every)
    assert held - copied_norms == parameters(model)
    flops = sum(s.matmul_flops_per_step + layout.micro_batches * s.attention_flops for s in every)
    expected = flops_per_token(model, settings.train.seq_len) * settings.tokens_per_step
    assert flops * layout.ranks // layout.pipeline == expected


def test_the_peak_is_that_of_the_fullest_stage():
    every = stages_of("llama3-30b", "parallel.pipeline=4", "cluster.min_nodes=128")
    assert fit(every[0].settings, H100).peak_bytes == max(memory(stage).total for stage in every)


def test_nvidias_405b_fits_with_its_first_and_last_chunk_one_layer_shorter():
    first = stages_of(*LLAMA_405B)[0]
    assert first.layout.chunk_layers(126) == (1, *[2] * 62, 1)
    assert fit(first.settings, H100).fits
    assert not fit(stages_of(*LLAMA_405B, "train.gradient_precision=fp32")[0].settings, H100).fits


@pytest.mark.parametrize(("pipeline", "chunks"), [(2, 1), (2, 5), (4, 1), (4, 3), (8, 2)])
def test_any_number_of_layers_is_shared_evenly_and_the_fullest_stage_found(pipeline, chunks):
    base = load_settings(
        "llama3-30b", [f"parallel={{pipeline: {pipeline}, virtual_stages: {chunks}}}"]
    )
    layout, count = Layout.of(base, base.ranks), pipeline * chunks
    for layers in range(count, 2 * count + 1):
        settings = base.model_copy(
            update={"model": base.model.model_copy(update={"layers": layers})}
        )
        every, split = stages(settings, layout), layout.chunk_layers(layers)
        assert sum(split) == layers and split[-1] == min(split) >= max(max(split) - 1, 1)
        assert max(stage.layers for stage in every) <= every[-1].layers + 1
        fullest = max(memory(stage).total for stage in distinct_stages(settings, layout))
        assert fullest == max(memory(stage).total for stage in every)


def test_a_stage_with_a_layer_more_sets_the_pace():
    def forward(layers):
        first = stages_of(*LLAMA_405B, f"model.layers={layers}")[0]
        return step_time(first.settings, first.layout, H100).forward

    assert forward(121) == forward(127) < forward(128)


def test_bf16_gradients_and_fp8_weights_save_memory_and_traffic():
    def planned(recipe, *overrides):
        stage = stages_of(recipe, *overrides)[0]
        return memory(stage), traffic(stage, H100)["data"].bytes

    (fp32, sent), (bf16, less) = (
        planned("llama3-30b", f"train.gradient_precision={kind}") for kind in ("fp32", "bf16")
    )
    assert (2 * bf16.gradients, 6 * less) == (fp32.gradients, 4 * sent)
    copied, as_bf16 = planned("llama3-30b-fp8", "parallel.gather_fp8=false")
    gathered, as_fp8 = planned("llama3-30b-fp8")
    assert gathered.weights == fp32.weights < copied.weights
    assert as_fp8 < as_bf16 == sent


def test_a_layout_must_fit_after_shrinking_too():
    whole = load_settings("llama3-30b", ["cluster.min_nodes=128"])
    room = fit(whole, H100)
    snug = replace(H100, memory_bytes=room.peak_bytes + room.reserve_bytes)
    assert fit(whole, snug).fits
    # One node fewer means nine micro-batches, which are interleaved in threes instead of twos.
    shrinking = fit(load_settings("llama3-30b", ["cluster.min_nodes=127"]), snug)
    assert not shrinking.fits
    assert (shrinking.peak_bytes, shrinking.worst_nodes) == (room.peak_bytes, 127)


def test_traffic_takes_the_network_only_where_a_group_leaves_the_node():
    def links(*overrides):
        sent = traffic(stages_of("llama3-30b", *overrides)[0], H100)
        return {kind: one.link for kind, one in sent.items()}

    assert links() == {"tensor": "node", "data": "network", "pipeline": "network"}
    assert links("parallel.context=2")["context"] == "node"
    assert links("parallel.context=4")["context"] == "network"
    assert links("cluster.ranks_per_node=2")["tensor"] == "network"


@pytest.mark.parametrize(
    "slower",
    [
        "train.recompute=selective",
        "parallel.virtual_stages=1",
        "parallel.overlap_data=false",
        "parallel.overlap_tensor=false",
    ],
)
def test_giving_up_an_optimisation_costs_time(slower):
    def seconds(*overrides):
        stage = stages_of("llama3-30b", *overrides)[0]
        return step_time(stage.settings, stage.layout, H100).total

    assert seconds(slower) > seconds()


@pytest.mark.parametrize(
    "arguments",
    [
        ("llama3-30b",),
        ("llama3-30b", "train.global_batch=256"),
        ("llama3-8b", "model.vocab=128258"),
        ("toy", "cluster.nodes=4", "train.seq_len=6", "train.precision=bf16"),
    ],
)
def test_every_ranked_layout_loads_and_fits_and_the_fastest_is_first(arguments):
    recipe, *overrides = arguments
    ranked = rank_layouts(load_settings(recipe, overrides), H100, count=100)
    assert len(ranked) > 1
    for candidate in ranked:
        loaded = load_settings(recipe, [*overrides, *candidate.overrides])
        assert loaded == candidate.settings
        assert fit(loaded, H100).fits
    seconds = [round(candidate.step_seconds, 9) for candidate in ranked]
    assert seconds == sorted(seconds)


def test_a_smaller_card_is_offered_recomputation():
    plan = plan_of("llama3-1b", "train.seq_len=32768", card=CARDS["a100-40gb"])
    assert not plan.fits
    assert plan.layouts[0].recompute != "none"


def test_masking_is_offered_only_what_transformer_engine_takes():
    ranked = rank_layouts(load_settings("llama3-30b", ["train.mask_documents=true"]), H100, 100)
    assert {c.settings.train.micro_batch for c in ranked} == {1}
    assert {c.layout.context for c in ranked} > {1}


def test_ranking_offers_uneven_pipelines_and_no_user_buffers_across_nodes():
    overrides = ["cluster.ranks_per_node=4", "cluster.min_nodes=128", "model.layers=30"]
    layouts = [c.layout for c in rank_layouts(load_settings("llama3-30b", overrides), H100, 100)]
    assert any(30 % layout.pipeline for layout in layouts)
    assert max(layout.tensor for layout in layouts) == 4


def test_snapshots_of_the_30b_cost_under_a_fifth_of_a_percent_at_a_third_of_a_day():
    saving = plan_of("llama3-30b", "recovery.mttf_hours=7.92").estimate.saving
    assert saving.mttf_seconds == pytest.approx(0.33 * 86_400)
    assert 0 < saving.snapshot_overhead < 0.002
    assert 1 <= saving.memory_every_steps < saving.disk_every_steps


def test_set_intervals_are_planned_as_set():
    overrides = ["checkpoint.memory_every_steps=0", "checkpoint.every_steps=77"]
    saving = plan_of("llama3-30b", *overrides).estimate.saving
    assert (saving.memory_every_steps, saving.disk_every_steps) == (0, 77)


def test_milestones_count_once():
    overrides = ["checkpoint.keep_every_steps=100", "checkpoint.keep_steps=[50, 100, 999]"]
    assert checkpoints_kept(load_settings("toy", overrides)) == 3 + len([50, 100, 200])


def test_spares_are_paid_for():
    estimate = plan_of("llama3-30b").estimate
    assert estimate.cost == pytest.approx(2 * 129 * 8 * estimate.run_seconds / 3600)
