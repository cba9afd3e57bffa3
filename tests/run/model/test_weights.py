import random

import numpy as np
import pytest

from outlast.run.model.arithmetic import datasheet_peak, flops_per_token, parameters
from outlast.run.model.layout import Layout
from outlast.run.model.weights import Region
from outlast.run.plan.stage import stages
from outlast.run.settings import load_settings


def test_a_flat_range_is_three_rectangles_at_most_in_order():
    dice = random.Random(3)
    for _ in range(300):
        whole = Region("w", 5, 7, dice.randint(1, 6), dice.randint(1, 6))
        numbers = np.arange(whole.size).reshape(whole.rows, whole.columns)
        start, stop = sorted(dice.randint(-3, whole.size + 3) for _ in range(2))
        pieces = whole.flat_range(start, stop)
        found = [n for piece in pieces for n in numbers[piece.inside(whole)].flat]
        assert len(pieces) <= 3
        assert found == list(range(max(start, 0), min(stop, whole.size)))


def test_the_30b_has_the_published_arithmetic():
    model = load_settings("llama3-30b").model
    assert parameters(model) == pytest.approx(30.64e9, abs=0.005e9)
    assert flops_per_token(model, 8192) == pytest.approx(197.2e9, abs=0.05e9)


def test_a_peak_is_never_guessed():
    assert datasheet_peak("NVIDIA H100 80GB HBM3", "bf16") == 989e12
    assert datasheet_peak("NVIDIA H100 80GB HBM3", "fp32") is None
    assert datasheet_peak("NVIDIA H100 of the future", "bf16") is None


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(("tensor", "pipeline"), [(1, 1), (2, 1), (1, 3), (2, 4)])
def test_the_stages_hold_the_models_weights_and_only_the_known_copies(tied, tensor, pipeline):
    layout = [f"parallel.tensor={tensor}", f"parallel.pipeline={pipeline}"]
    ranks = f"cluster.ranks_per_node={tensor * pipeline}"
    settings = load_settings("toy", [*layout, ranks, f"model.tied_embeddings={tied}"])
    model = settings.model
    held = tensor * sum(s.parameters for s in stages(settings, Layout.of(settings, settings.ranks)))
    copied_norms = (tensor - 1) * (2 * model.layers + 1) * model.hidden
    copied_embedding = model.vocab * model.hidden if tied and pipeline > 1 else 0
    assert held == parameters(model) + copied_norms + copied_embedding
