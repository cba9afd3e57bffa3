"""Llama 2 and 3."""

from collections.abc import Mapping, Sequence

from .spec import EMBEDDING, FINAL_NORM, OUTPUT, ModelSpec, Value, Weight

_QKV, _PROJECTION = "self_attention.linear_qkv", "self_attention.linear_proj"
_FC1, _FC2 = "mlp.linear_fc1", "mlp.linear_fc2"


class Llama(ModelSpec):
    """RMSNorm before grouped-query attention and before SwiGLU, with RoPE and no biases."""

    model_type = "llama"
    architecture = "LlamaForCausalLM"
    # fmt: off
    layer_weights: Sequence[Weight] = (
        Weight("input_layernorm.weight", f"{_QKV}.layer_norm_weight", ("hidden",), init="ones"),
        Weight("self_attn.q_proj.weight", f"{_QKV}.weight", ("queries", "hidden"), "queries"),
        Weight("self_attn.k_proj.weight", f"{_QKV}.weight", ("keys", "hidden"), "keys"),
        Weight("self_attn.v_proj.weight", f"{_QKV}.weight", ("keys", "hidden"), "keys"),
        Weight("self_attn.o_proj.weight", f"{_PROJECTION}.weight", ("hidden", "queries"), "queries",
               init="residual"),
        Weight("post_attention_layernorm.weight", f"{_FC1}.layer_norm_weight", ("hidden",),
               init="ones"),
        Weight("mlp.gate_proj.weight", f"{_FC1}.weight", ("ffn", "hidden"), "ffn"),
        Weight("mlp.up_proj.weight", f"{_FC1}.weight", ("ffn", "hidden"), "ffn"),
        Weight("mlp.down_proj.weight", f"{_FC2}.weight", ("hidden", "ffn"), "ffn", init="residual"),
    )
    # fmt: on
    outer_weights: Sequence[Weight] = (
        Weight(EMBEDDING, "embedding.word_embeddings.weight", ("vocab", "hidden"), "vocab"),
        Weight(FINAL_NORM, "decoder.final_layernorm.weight", ("hidden",), init="ones"),
        Weight(OUTPUT, "output_layer.weight", ("vocab", "hidden"), "vocab"),
    )
    megatron_options: Mapping[str, Value] = {
        "normalization": "RMSNorm",
        "gated_linear_unit": True,
        "activation_func": "silu",
        "add_bias_linear": False,
    }
    hf_config: Mapping[str, Value] = {
        "hidden_act": "silu",
        "attention_bias": False,
        "mlp_bias": False,
    }
    hf_defaults: Mapping[str, Value] = {
        **hf_config,
        "tie_word_embeddings": False,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000.0,
        "max_position_embeddings": 2048,
    }
