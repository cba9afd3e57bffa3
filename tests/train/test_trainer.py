from support.one_rank import END_OF_TEXT, one_rank, text  # isort: skip

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode

from outlast.run.model.weights import Region, weight_shapes
from outlast.run.schedule.values import with_values
from outlast.train.model.initial import SeededWeights
from support.plain_llama import logits_of

BATCH, LR = 4, 0.01
REMEDIES = {
    "optimizer.beta1": 0.7,
    "optimizer.beta2": 0.8,
    "optimizer.eps": 3e-3,
    "train.z_loss": 0.02,
}


def masters(state, model):
    weights = {name: torch.full(shape, torch.nan) for name, shape in weight_shapes(model).items()}
    flat = torch.cat(state.tensors())
    for block in state.blocks:
        region, whole = block.region, weights[block.region.name]
        values = flat[block.offset : block.offset + region.size].view(region.rows, -1)
        whole[region.inside(Region(region.name, 0, 0, *whole.shape))] = values
    return weights


@pytest.mark.parametrize(
    "options",
    [
        ["optimizer.clip=0"],
        ["model.tied_embeddings=true", "train.micro_batch=1"],
        ["train.z_loss=0.05", "train.mask_documents=true"],
        ["train.deterministic=true", "train.recompute=selective"],
    ],
    ids=" ".join,
)
def test_steps_equal_those_of_a_plain_llama_under_torchs_adamw(options):
    # A large epsilon lets the gradients' scale, and so the clipping, show in the weights.
    common = [f"train.global_batch={BATCH}", "train.micro_batch=2", "optimizer.eps=1e-3"]
    with one_rank(*common, "optimizer.weight_decay=0.5", *options) as rank:
        settings, model = rank.settings, rank.settings.model
        seeded = SeededWeights(model, settings.run.seed)
        weights = {
            name: torch.from_numpy(seeded.read(Region(name, 0, 0, *shape))).requires_grad_()
            for name, shape in weight_shapes(model).items()
        }
        groups = [
            {"params": [w for name, w in weights.items() if "norm" in name], "weight_decay": 0},
            {"params": [w for name, w in weights.items() if "norm" not in name]},
        ]
        adam = torch.optim.AdamW(groups, LR, (0.9, 0.95), eps=1e-3, weight_decay=0.5)
        boundary = END_OF_TEXT if settings.train.mask_documents else None
        for first in range(0, 5 * BATCH, BATCH):
            if first == 3 * BATCH:  # as `outlast change` does it, with the moments kept
                rank.trainer.apply_settings(settings := with_values(settings, REMEDIES))
                for group in adam.param_groups:
                    group.update(betas=(0.7, 0.8), eps=3e-3)
            samples = torch.from_numpy(np.stack([text(first + row) for row in range(BATCH)]))
            logits = torch.cat([logits_of(weights, model, row[:-1], boundary) for row in samples])
            loss = cross_entropy(logits, samples[:, 1:].flatten())
            adam.zero_grad()
            (loss + settings.train.z_loss * logits.logsumexp(-1).square().mean()).backward()
            limit = settings.optimizer.clip or torch.inf
            norm = torch.nn.utils.clip_grad_norm_(weights.values(), limit).item()
            adam.step()

            ours = rank.trainer.compute_gradients(
                rank.batches.training(range(first, first + settings.train.global_batch))
            )
            assert ours.item() / settings.tokens_per_step == pytest.approx(loss.item(), abs=1e-5)
            assert rank.trainer.update(LR) == pytest.approx(norm, rel=1e-4)
            assert norm > 1.2, "so that clipping acts"
        torch.testing.assert_close(masters(rank.state, model), weights, atol=2e-5, rtol=0)


class CountReads(TorchDispatchMode):
    """Operations for which the host would wait on a GPU."""

    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        by_position = function is torch.ops.aten.index.Tensor and all(
            index is None or index.dtype != torch.bool for index in arguments[1]
        )
        self.count += bool(waits & set(function.tags)) and not by_position
        return function(*arguments, **options or {})


@pytest.mark.parametrize("options", [[], ["train.mask_documents=true", "train.z_loss=0.1"]])
def test_the_host_reads_nothing_from_the_device_before_the_update(options, monkeypatch):
    with one_rank("train.precision=bf16", *options) as rank, CountReads() as reads:
        for owner, name in [(torch.cuda, "synchronize"), (torch.Tensor, "tolist")]:
            monkeypatch.setattr(owner, name, lambda *_, name=name: pytest.fail(name))
        loss = rank.trainer.compute_gradients(
            rank.batches.training(range(rank.settings.train.global_batch))
        )
        assert reads.count == 0
        loss.item()
        assert reads.count == 1
