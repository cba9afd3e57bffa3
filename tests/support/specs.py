"""Users' model specs: one with every bias and another activation, and some with a mistake."""

from collections.abc import Mapping
from pathlib import Path

from outlast.run.families import Llama, Qwen3, Value, Weight

QWEN2 = f"{Path(__file__).parents[2] / 'examples' / 'qwen2.py'}:Qwen2"


def family(name):
    return f"model.family={__file__}:{name}"


def bias(name, module, width, split=True):
    return Weight(f"{name}.bias", f"{module}.bias", (width,), width if split else None, "zeros")


class Biased(Llama):
    layer_weights = (
        *Llama.layer_weights,
        bias("self_attn.q_proj", "self_attention.linear_qkv", "queries"),
        bias("self_attn.k_proj", "self_attention.linear_qkv", "keys"),
        bias("self_attn.v_proj", "self_attention.linear_qkv", "keys"),
        bias("self_attn.o_proj", "self_attention.linear_proj", "hidden", split=False),
        bias("mlp.gate_proj", "mlp.linear_fc1", "ffn"),
        bias("mlp.up_proj", "mlp.linear_fc1", "ffn"),
        bias("mlp.down_proj", "mlp.linear_fc2", "hidden", split=False),
    )
    megatron_options = Llama.megatron_options | {"add_bias_linear": True, "activation_func": "gelu"}
    hf_config: Mapping[str, Value] = {
        "hidden_act": "gelu",
        "attention_bias": True,
        "mlp_bias": True,
    }


class Mistral(Llama):
    model_type, architecture = "mistral", "MistralForCausalLM"
    hf_config: Mapping[str, Value] = {"hidden_act": "silu", "sliding_window": None}
    hf_defaults = Llama.hf_defaults | {"sliding_window": 4096}


class WithoutItsOption(Qwen3):
    megatron_options = Llama.megatron_options


class WithoutItsWeights(Qwen3):
    layer_weights = Llama.layer_weights


class Misshapen(Qwen3):
    layer_weights = (
        *Qwen3.layer_weights[:-1],
        Weight("self_attn.k_norm.weight", "self_attention.k_layernorm.weight", ("keys",)),
    )


class Scaled(Llama):
    megatron_options = Llama.megatron_options | {"softmax_scale": 0.5}


class Deeper(Llama):
    megatron_options = Llama.megatron_options | {"num_layers": 4}


class MisspeltOption(Llama):
    megatron_options = Llama.megatron_options | {"qk_norm": True}
