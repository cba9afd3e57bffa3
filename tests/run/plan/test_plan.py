from dataclasses import replace

import pytest

from outlast.run.arithmetic import flops_per_token, parameters
from outlast.run.layout import Layout
from outlast.run.plan.cards import CARDS
from outlast.run.plan.fit import fit
from outlast.run.plan.memory import memory
from outlast.run.plan.ranking import rank_layouts
from outlast.run.plan.saving import checkpoints_kept
from outlast.run.plan.speed import step_time
from outlast.run.plan.stage import stages
from outlast.run.plan.summary import make_plan
from outlast.run.plan.traffic import traffic
from outlast.run.settings import load_settings

H100 = CARDS["h100"]


def stages_of(recipe, *overrides):
    settings = load_settings(recipe, overrides)
    return stages(settings, Layout.of(settings, settings.ranks))


def plan_of(recipe, *overrides, card=H100):
    return make_plan(load_settings(recipe, overrides), card, price=2, layouts=3)


@pytest.mark.parametrize("recipe", ["llama3-30b", "llama3-8b", "llama3-1b"])
def test_the_stages_add_up_to_the_model_and_its_flops(recipe):
    every = stages_of(recipe)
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
    assert {(c.layout.context, c.settings.train.micro_batch) for c in ranked} == {(1, 1)}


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
    assert estimate.cost == pytest.approx(2 * 132 * 8 * estimate.run_seconds / 3600)
