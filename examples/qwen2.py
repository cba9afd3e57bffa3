"""Qwen2 and Qwen2.5, which are Llamas with a bias on their queries, keys and values.

    outlast run toy run.dir=runs/qwen2 model.family=examples/qwen2.py:Qwen2

With `model.init_from=Qwen/Qwen2.5-0.5B` as well, the run starts from that model's weights.
"""

from collections.abc import Mapping

from outlast.run.families import Llama, Value, Weight

QKV_BIAS = "self_attention.linear_qkv.bias"


class Qwen2(Llama):
    """The spec. What it does not state is as in a Llama."""

    model_type = "qwen2"
    architecture = "Qwen2ForCausalLM"

    # Each has its name in Hugging Face's files, Megatron's parameter that holds it, and its shape.
    layer_weights = (
        *Llama.layer_weights,
        Weight("self_attn.q_proj.bias", QKV_BIAS, ("queries",), split="queries", init="zeros"),
        Weight("self_attn.k_proj.bias", QKV_BIAS, ("keys",), split="keys", init="zeros"),
        Weight("self_attn.v_proj.bias", QKV_BIAS, ("keys",), split="keys", init="zeros"),
    )
    # These make Megatron build that parameter.
    megatron_options: Mapping[str, Value] = {**Llama.megatron_options, "add_qkv_bias": True}

    # An export's config.json states these, and an import that says otherwise is refused.
    hf_config: Mapping[str, Value] = {"hidden_act": "silu", "use_sliding_window": False}
    # What Qwen2Config assumes where a config.json is silent.
    hf_defaults: Mapping[str, Value] = {
        **Llama.hf_defaults,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
    }
