"""Pins what each private Megatron and torch name does, so that an upgrade that moves one fails."""

from support.one_rank import one_rank  # isort: skip

import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core.models.common.embeddings import rope_utils
from megatron.core.optimizer import clip_grads
from megatron.core.tensor_parallel import layers
from megatron.core.utils import local_multi_tensor_l2_norm

from outlast.train import private
from outlast.train.checkpoint.capture import copy_all


def test_master_shards_cover_the_model_and_can_be_copied_into_it():
    with one_rank("train.precision=bf16") as rank:
        (optimizer,) = rank.trainer.optimizer.chained_optimizers
        shards = list(private.master_shards(optimizer))
        assert {parameter for parameter, _, _ in shards} == set(rank.trainer.chunks[0].parameters())
        for _, _, master in shards:
            master.add_(1)
        private.copy_masters_to_model(optimizer)
        for parameter, start, master in shards:
            assert (start, master.dtype) == (0, torch.float32)
            assert torch.equal(parameter.flatten(), master.bfloat16())


def test_copy_all_copies_each_tensor_and_accepts_none():
    targets = [torch.zeros(2), torch.zeros(3)]
    copy_all(targets, [torch.ones(2), torch.arange(3.0)])
    copy_all([], [])
    assert [target.tolist() for target in targets] == [[1, 1], [0, 1, 2]]


def test_rope_scaling_uses_all_four_numbers():
    scaling = "{factor: 4, low_freq_factor: 2, high_freq_factor: 8, original_seq_len: 80}"
    with one_rank(f"model.rope_scaling={scaling}", "model.rope_theta=100") as rank:
        found = rank.trainer.chunks[0].rotary_pos_emb.inv_freq.tolist()
    expected = []
    for speed in (100 ** (-index / 4) for index in range(4)):
        kept = min(max((80 * speed / (2 * math.pi) - 2) / (8 - 2), 0), 1)
        expected.append(speed * (kept + (1 - kept) / 4))
    assert found == pytest.approx(expected)


@pytest.mark.parametrize(
    ("owner", "name", "calls"),
    [
        (lambda: rope_utils, "_apply_rotary_pos_emb_bshd", 2 * 2),
        (lambda: layers.fused_weight_gradient_mlp_cuda, "wgrad_gemm_accum_fp32", 2 * 4 + 1),
    ],
    ids=["rope", "weight gradient"],
)
def test_megatron_calls_the_kernels_that_replace_its_own(owner, name, calls, monkeypatch):
    with one_rank("train.global_batch=4") as rank:
        kernel, seen = getattr(owner(), name), []
        monkeypatch.setattr(owner(), name, lambda *a, **k: seen.append(1) or kernel(*a, **k))
        rank.trainer.compute_gradients(
            rank.batches.training(range(rank.settings.train.global_batch))
        )
    assert len(seen) == calls


def test_torch_has_a_matmul_that_adds_bf16_products_into_fp32():
    assert "ScalarType out_dtype" in str(torch.ops.aten.addmm.dtype_out._schema)
    assert torch._C._dispatch_has_kernel_for_dispatch_key("aten::addmm.dtype_out", "CUDA") == (
        torch.backends.cuda.is_built()
    )


def test_the_gradient_norm_is_megatrons_bit_for_bit_and_is_summed_over_the_world(monkeypatch):
    with one_rank("train.global_batch=4") as rank:
        rank.trainer.compute_gradients(rank.batches.training(range(4)))
        optimizer = rank.trainer.optimizer
        optimizer.prepare_grads()
        assert optimizer.get_grad_stats_parallel_group() is dist.group.WORLD
        with mock.patch.object(torch, "_foreach_norm", wraps=torch._foreach_norm) as at_once:
            ours = optimizer.get_grad_norm()
        at_once.assert_called_once()
        monkeypatch.setattr(clip_grads, "l2_norm_impl", local_multi_tensor_l2_norm)
        assert ours == optimizer.get_grad_norm() > 0


def test_groups_are_lent_only_inside_the_block_and_only_for_the_same_ranks():
    makers = dist.new_group, dist.new_subgroups_by_enumeration
    with one_rank():
        tensor = dist.new_group()
        with private.lending_groups(tensor):
            assert dist.new_group(backend="nccl") is dist.group.WORLD
            assert dist.new_subgroups_by_enumeration([[0], [1]], backend="nccl")[0] is tensor
            with pytest.raises(RuntimeError, match="neighbours"):
                dist.new_subgroups_by_enumeration([[0, 1]], backend="nccl")
    assert (dist.new_group, dist.new_subgroups_by_enumeration) == makers
