"""The trainer, and Megatron's stock layers to compare it with, on random weights and tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from torch import Tensor
from torch.nn.functional import silu

from outlast.run.model.layout import Layout
from outlast.run.model.weights import Region
from outlast.run.settings import Settings
from outlast.train.data.batches import MicroBatch
from outlast.train.model.kernels import Kernels, choose_kernels
from outlast.train.model.names import TensorShare, named_parameters, regions_of
from outlast.train.trainer import Trainer


def kernels_of(settings: Settings, device: torch.device) -> Kernels:
    return choose_kernels(settings, "cuda" if device.type == "cuda" else "cpu")


def our_trainer(settings: Settings, device: torch.device) -> Trainer:
    trainer = Trainer(settings, Layout.of(settings, 1), kernels_of(settings, device), device)
    _randomise(trainer.chunks[0], settings)
    return trainer


def _randomise(model: Any, settings: Settings) -> None:
    """On the device: drawing a run's seeded weights on one core would take too long."""
    for weight in model.parameters():
        weight.data.normal_(1 if weight.dim() == 1 else 0, settings.model.init_std)


def random_batch(settings: Settings, device: torch.device) -> list[MicroBatch]:
    train = settings.train
    shape = (train.global_batch // train.micro_batch, train.micro_batch, train.seq_len)
    tokens, labels = torch.randint(settings.model.vocab, (2, *shape), device=device)
    weights = torch.ones(train.micro_batch, device=device)
    return [MicroBatch(*pair, weights) for pair in zip(tokens, labels, strict=True)]


def by_region(model: Any, settings: Settings) -> dict[tuple[Region, ...], Tensor]:
    """Parameters under a key that does not depend on the kernels."""
    return {
        tuple(regions_of(name, settings.model, TensorShare(0, 1))): parameter
        for name, parameter in named_parameters(model)
    }


class StockModel:
    """What Megatron gives without Transformer Engine or Apex. Build it before any trainer."""

    def __init__(self, settings: Settings, dtype: torch.dtype, device: torch.device) -> None:
        model, length = settings.model, settings.train.seq_len
        # Spelled out: a reference that shared the trainer's config would share its mistakes.
        config = TransformerConfig(
            num_layers=model.layers,
            hidden_size=model.hidden,
            ffn_hidden_size=model.ffn,
            num_attention_heads=model.heads,
            num_query_groups=model.kv_heads,
            normalization="RMSNorm",
            layernorm_epsilon=model.norm_eps,
            gated_linear_unit=True,
            activation_func=silu,
            add_bias_linear=False,
            hidden_dropout=0.0,
            attention_dropout=0.0,
            bf16=dtype == torch.bfloat16,
            params_dtype=dtype,
            transformer_impl="local",
        )
        self.model = GPTModel(
            config,
            get_gpt_layer_local_spec(normalization="RMSNorm"),
            vocab_size=model.vocab,
            max_sequence_length=length,
            position_embedding_type="rope",
            rotary_base=model.rope_theta,
        ).to(device)
        _randomise(self.model, settings)
        self._replica = DistributedDataParallel(
            config,
            DistributedDataParallelConfig(grad_reduce_in_fp32=True),
            Float16Module(config, self.model) if config.bf16 else self.model,
        )
        self._future = torch.ones(1, 1, length, length, dtype=torch.bool, device=device).triu(1)

    def compute_gradients(self, batch: Sequence[MicroBatch]) -> Tensor:
        """Gives the mean loss."""
        self._replica.zero_grad_buffer()
        losses = []
        with torch.compiler.set_stance("force_eager"):  # a trainer compiles RoPE for everyone
            for micro in batch:
                each = self._replica(micro.tokens, None, self._future, labels=micro.labels)
                loss = each.mean() / len(batch)
                loss.backward()
                losses.append(loss.detach())
        return torch.stack(losses).sum()
