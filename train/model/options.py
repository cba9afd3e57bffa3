"""Adds a model spec's options to Megatron's config, and refuses those that would not work."""

from dataclasses import fields
from typing import Any

from megatron.core.activations import squared_relu
from megatron.core.transformer import TransformerConfig
from torch.nn import functional

from ...run.errors import UserError
from ...run.families import ModelSpec
from .kernels import Kernels

_ACTIVATIONS = {"silu": functional.silu, "gelu": functional.gelu, "squared_relu": squared_relu}
# Megatron leaves these to the norm and the attention, and those of torch_layers.py have only these.
_ONLY_ON_TORCH = {
    "normalization": "RMSNorm",
    "layernorm_zero_centered_gamma": False,
    "softmax_scale": None,
    "softmax_type": "vanilla",
    "attn_logit_softcapping": None,
    "apply_query_key_layer_scaling": False,
    "qk_clip": False,
}


def with_spec_options(ours: dict[str, Any], spec: ModelSpec, kernels: Kernels) -> TransformerConfig:
    """Gives the config that has both the fields that the settings decide and the spec's."""
    options: dict[str, Any] = dict(spec.megatron_options)
    for name, value in options.items():
        if problem := _problem(name, value, ours, kernels):
            raise UserError(f"model.family: megatron_options has {name}={value!r}, but {problem}")
    activation = options.get("activation_func", "gelu")
    options["activation_func"] = _ACTIVATIONS[activation]
    # Of the fused activations, only SwiGLU computes the same function as the plain one.
    is_swiglu = activation == "silu" and bool(options.get("gated_linear_unit"))
    return TransformerConfig(**ours, **({"bias_activation_fusion": is_swiglu} | options))


def _problem(name: str, value: Any, ours: dict[str, Any], kernels: Kernels) -> str | None:
    if name not in {field.name for field in fields(TransformerConfig)}:
        return "TransformerConfig has no such field"
    if name in ours:
        return "the run's settings decide that"
    if name == "activation_func" and value not in _ACTIVATIONS:
        return f"only {', '.join(_ACTIVATIONS)} are supported"
    if kernels == "torch" and _ONLY_ON_TORCH.get(name, value) != value:
        return "that is not supported with torch's kernels. It needs Transformer Engine."
    return None
