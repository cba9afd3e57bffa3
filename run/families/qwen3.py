"""Qwen3's dense models."""

from collections.abc import Mapping

from .llama import Llama
from .spec import Value, Weight

_Q_NORM, _K_NORM = "self_attention.q_layernorm.weight", "self_attention.k_layernorm.weight"


class Qwen3(Llama):
    """A Llama with QK-norm: an RMSNorm of each head's query and key, before RoPE."""

    model_type = "qwen3"
    architecture = "Qwen3ForCausalLM"
    # All heads share these. Megatron sums their gradients over the tensor-parallel ranks.
    layer_weights = (
        *Llama.layer_weights,
        Weight("self_attn.q_norm.weight", _Q_NORM, ("head_dim",), init="ones"),
        Weight("self_attn.k_norm.weight", _K_NORM, ("head_dim",), init="ones"),
    )
    megatron_options: Mapping[str, Value] = {**Llama.megatron_options, "qk_layernorm": True}
    hf_config: Mapping[str, Value] = {
        "hidden_act": "silu",
        "attention_bias": False,
        "use_sliding_window": False,
    }
    hf_defaults: Mapping[str, Value] = {
        **Llama.hf_defaults,
        "head_dim": 128,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32_768,
    }
