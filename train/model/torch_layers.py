"""Fast layers from torch alone, for where Transformer Engine is absent."""

from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import (
    TransformerBlockSubmodules,
    get_num_layers_to_build,
)
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

# Fastest first. The unfused backend is left out: better an error than a run at a third the speed.
_FUSED_ATTENTION = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
]


def _normed(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = hidden.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).type_as(hidden)


@torch.compile(dynamic=False)
def rms_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _normed(hidden, weight, eps)


@torch.compile(dynamic=False)
def head_norm(heads: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Does what `rms_norm` does. Torch compiles only eight variants of each function."""
    return _normed(heads, weight, eps)


class RMSNorm(nn.Module):
    """An RMSNorm that allows sequence parallelism, which Megatron's wrapper of torch's refuses."""

    returns_residual = False

    def __init__(
        self, config: TransformerConfig, hidden_size: int, eps: float = 1e-5, **_: Any
    ) -> None:
        super().__init__()
        self.eps = eps
        device = torch.cuda.current_device()
        self.weight = nn.Parameter(
            torch.ones(hidden_size, dtype=config.params_dtype, device=device)
        )
        # Tells Megatron to sum this gradient over the tensor-parallel group.
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, hidden: Tensor) -> Tensor:
        return rms_norm(hidden, self.weight, self.eps)


class HeadNorm(RMSNorm):
    """QK-norm: the norm of each head's query or key."""

    def forward(self, hidden: Tensor) -> Tensor:
        return head_norm(hidden, self.weight, self.eps)


class Attention(nn.Module):
    """Causal grouped-query attention. Context parallelism gathers all keys and values."""

    def __init__(self, config: TransformerConfig, **_: Any) -> None:
        super().__init__()
        self.split_context = config.context_parallel_size > 1

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None, **_: Any
    ) -> Tensor:
        """Takes [sequence, batch, head, size]. `visible` replaces the causal mask."""
        if self.split_context:
            group = parallel_state.get_context_parallel_group()
            both = gather_from_sequence_parallel_region(torch.cat([key, value], -1), group=group)
            key, value = both.chunk(2, -1)
        if query.is_cuda and (visible is not None or query.dtype == torch.float32):
            # Only the memory-efficient kernel is sure to take these, and it needs equal heads.
            copies = query.size(2) // key.size(2)
            key, value = key.repeat_interleave(copies, 2), value.repeat_interleave(copies, 2)
        with sdpa_kernel(_FUSED_ATTENTION, set_priority=True):
            mixed = scaled_dot_product_attention(
                query.permute(1, 2, 0, 3),
                key.permute(1, 2, 0, 3),
                value.permute(1, 2, 0, 3),
                attn_mask=visible,
                is_causal=visible is None,
                enable_gqa=query.size(2) != key.size(2),
            )
        return mixed.permute(2, 0, 1, 3).flatten(2)


def accumulate_weight_gradient(inputs: Tensor, output_gradient: Tensor, total: Tensor) -> None:
    """Adds to the sum inside the matmul, which saves writing and rereading each gradient."""
    left, right = output_gradient.flatten(0, -2).t(), inputs.flatten(0, -2)
    if inputs.dtype == total.dtype:
        total.addmm_(left, right)
    elif inputs.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(left.float(), right.float())


def layer_specs(config: TransformerConfig, chunk: int | None) -> TransformerBlockSubmodules:
    """Gives Megatron's own layers for a chunk, with the norm and the attention from this file."""
    layer = get_gpt_layer_local_spec(normalization="RMSNorm")
    layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = RMSNorm
    attention = layer.submodules.self_attention.submodules
    attention.core_attention = Attention
    if config.qk_layernorm:
        attention.q_layernorm = attention.k_layernorm = HeadNorm
    count = get_num_layers_to_build(config, vp_stage=chunk)
    return TransformerBlockSubmodules(layer_specs=[layer] * count, layer_norm=RMSNorm)
