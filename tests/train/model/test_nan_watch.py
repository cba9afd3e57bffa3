from support.one_rank import CPU, one_rank  # isort: skip

import pytest
import torch

from outlast.train.model.nan_watch import NanWatch


def test_a_rank_knows_in_which_pass_it_made_a_nan():
    with one_rank() as rank:
        trainer, (chunk,) = rank.trainer, rank.trainer.chunks

        def origin():
            trainer.compute_gradients(rank.batches.training(range(8)))
            return trainer.nans.origin()

        assert origin() is None
        chunk.decoder.final_layernorm.weight.register_hook(lambda gradient: gradient * torch.nan)
        assert origin() == "backward"
        chunk.decoder.final_layernorm.weight.data[0] = torch.nan
        assert origin() == "forward"


@pytest.mark.parametrize(
    ("spoilt", "expected"),
    [
        (None, None),
        ("input", None),
        ("forward", "forward"),
        ("gradient", None),
        ("backward", "backward"),
    ],
)
def test_a_middle_stage_owns_up_only_to_what_it_was_not_handed(spoilt, expected):
    def factor(place):
        return torch.nan if place == spoilt else 1.0

    with one_rank():
        watch, received = NanWatch([], CPU), torch.full((3,), factor("input"), requires_grad=True)
        inside = received.square()
        inside.register_hook(lambda gradient: gradient * factor("backward"))
        output = inside * factor("forward")
        watch.observe(received, output)
        output.backward(torch.full((3,), factor("gradient")))
        assert watch.origin() == expected
