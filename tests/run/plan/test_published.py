"""`plan` against the steps that NVIDIA measured on H100s (dgxc-benchmarking v25.04.02)."""

import pytest

from outlast.run.plan.cards import CARDS
from outlast.run.plan.summary import make_plan
from outlast.run.settings import load_settings

SHAPES = {
    "8B": "layers: 32, hidden: 4096, ffn: 14336, heads: 32",
    "70B": "layers: 80, hidden: 8192, ffn: 28672, heads: 64",
    "405B": "layers: 126, hidden: 16384, ffn: 53248, heads: 128",
}


@pytest.mark.parametrize(
    ("size", "precision", "nodes", "layout", "batch", "seconds"),
    [
        ("8B", "bf16", 1, (1, 1, 2, 1), 128, 12.27),
        ("70B", "bf16", 8, (4, 4, 2, 5), 128, 14.66),
        ("405B", "bf16", 128, (8, 8, 2, 8), 512, 19.84),
        ("8B", "fp8", 1, (1, 1, 2, 1), 128, 9.33),
        ("70B", "fp8", 8, (4, 8, 1, 5), 128, 9.86),
    ],
)
def test_a_published_step_fits_and_is_within_five_per_cent(
    size, precision, nodes, layout, batch, seconds
):
    names = ("tensor", "pipeline", "context", "virtual_stages")
    overrides = [
        f"model={{{SHAPES[size]}}}",
        *(f"parallel.{name}={value}" for name, value in zip(names, layout, strict=True)),
        f"parallel.gather_fp8={precision == 'fp8'}",
        f"train={{global_batch: {batch}, precision: {precision}, gradient_precision: bf16}}",
        f"cluster={{nodes: {nodes}, min_nodes: null}}",
    ]
    plan = make_plan(load_settings("llama3-30b", overrides), CARDS["h100"], price=2, layouts=1)
    assert plan.fits
    assert plan.estimate.step_seconds == pytest.approx(seconds, rel=0.05)
    low, high = plan.estimate.mfu_range
    assert low < plan.estimate.mfu * plan.estimate.step_seconds / seconds < high


def test_the_fast_recipe_has_the_first_split_and_needs_its_bf16_gradients():
    def planned(*overrides):
        settings = load_settings("llama3-30b-fast", overrides)
        return make_plan(settings, CARDS["h100"], price=2, layouts=1)

    plan = planned()
    ours, first = plan.layout, plan.layouts[0].layout
    assert plan.fits
    assert (ours.tensor, ours.pipeline, ours.context) == (
        first.tensor,
        first.pipeline,
        first.context,
    )
    assert not planned("train.gradient_precision=fp32").fits
