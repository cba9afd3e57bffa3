"""Hugging Face's config.json for a Llama, to and from the `model` section."""

import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ..errors import UserError
from ..settings.schema import Model

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"

_NAMES = {
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "ffn": "intermediate_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "vocab": "vocab_size",
    "tied_embeddings": "tie_word_embeddings",
    "norm_eps": "rms_norm_eps",
    "rope_theta": "rope_theta",
}
_SCALING_NAMES = {
    "factor": "factor",
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
    "original_seq_len": "original_max_position_embeddings",
}
_FIXED = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
}
_NEVER_WRITTEN = {"rope_interleaved": False, "partial_rotary_factor": 1.0}
# What transformers assumes where a file is silent.
_DEFAULTS = {"tie_word_embeddings": False, "rms_norm_eps": 1e-6, "rope_theta": 10_000.0}
_DEFAULT_CONTEXT = 2048
# These keys name the source's folder and its Python files, which an export does not have.
_OF_THE_SOURCES_FOLDER = ("_name_or_path", "auto_map", "transformers_weights")

SHAPE = (*_NAMES, "rope_scaling")
"""The `model` settings that given weights decide."""


def read_object(path: Path) -> dict[str, Any]:
    """Reads a file that holds one JSON object, or raises UserError."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise UserError(f"{path} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} is not a JSON object")
    return content


def stop_tokens(config: dict[str, Any]) -> list[int]:
    """Gives a config's `eos_token_id` as a list. It may be one token, several or none."""
    given = config.get("eos_token_id")
    listed = given if isinstance(given, list) else [given]
    return [token for token in listed if isinstance(token, int)]


def read_shape(path: Path) -> Model:
    """Reads a config.json. Raises UserError for a model that Outlast would compute differently."""
    given = {key: value for key, value in read_object(path).items() if value is not None}
    rope = given.get("rope_scaling") or given.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise UserError(f"{path}: the RoPE parameters should be an object")
    heads = {"num_key_value_heads": given.get("num_attention_heads")}
    config = {"model_type": None} | _DEFAULTS | heads | given | rope
    for key, supported in (_FIXED | _NEVER_WRITTEN).items():
        if config.get(key, supported) != supported:
            raise _unsupported(path, key, config[key], json.dumps(supported))
    if "quantization_config" in config:
        raise UserError(f"{path}: quantization_config is not supported. Use unquantised weights.")
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if rope_type not in ("default", "llama3"):
        raise _unsupported(path, "rope_type", rope_type, '"default" or "llama3"')
    try:
        shape = {ours: config[theirs] for ours, theirs in _NAMES.items()}
        if rope_type == "llama3":
            shape["rope_scaling"] = {ours: rope[theirs] for ours, theirs in _SCALING_NAMES.items()}
        model = Model.model_validate(shape)
    except KeyError as error:
        raise UserError(f"{path} lacks {error.args[0]}") from None
    except ValidationError as error:
        first = error.errors()[0]
        key = (_NAMES | _SCALING_NAMES)[str(first["loc"][-1])]
        raise UserError(f"{path}: {key}={json.dumps(first['input'])}: {first['msg']}") from None
    head_dim = config.get("head_dim", model.head_size)
    if head_dim != model.hidden / model.heads or head_dim % 2:
        rule = "an even one that equals hidden_size / num_attention_heads"
        raise _unsupported(path, "head_dim", head_dim, rule)
    return model


def _unsupported(path: Path, key: str, value: object, supported: str) -> UserError:
    return UserError(f"{path}: {key}={json.dumps(value)} is not supported, only {supported}")


def llama_config(model: Model, seq_len: int, source: dict[str, Any]) -> dict[str, Any]:
    """Gives the model's config.json, with all else that the config of its `source` states.

    RoPE is always given in the older form, which transformers 4 and 5 both read.
    """
    config = {key: value for key, value in source.items() if key not in _OF_THE_SOURCES_FOLDER}
    config |= _FIXED | {theirs: getattr(model, ours) for ours, theirs in _NAMES.items()}
    rope: dict[str, Any] = {"rope_type": "default"}
    context = _DEFAULT_CONTEXT if source else 0
    if scaling := model.rope_scaling:
        numbers = {theirs: getattr(scaling, ours) for ours, theirs in _SCALING_NAMES.items()}
        rope = {"rope_type": "llama3", **numbers}
        context = max(context, round(scaling.original_seq_len * scaling.factor))
    if source.get("rope_parameters"):
        config["rope_parameters"] = rope | {"rope_theta": model.rope_theta}
    stated = source.get("max_position_embeddings")
    return config | {
        "head_dim": model.head_size,
        "rope_scaling": rope if scaling else None,
        "max_position_embeddings": max(seq_len, stated if isinstance(stated, int) else context),
    }
