"""Hugging Face's config.json, to and from the `model` section."""

import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ..errors import UserError
from ..families import BUILT_IN, ModelSpec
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
_NEVER_WRITTEN = {"rope_interleaved": False, "partial_rotary_factor": 1.0}
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")
# These keys name the source's folder and its Python files, which an export does not have.
_OF_THE_SOURCES_FOLDER = ("_name_or_path", "auto_map", "transformers_weights")

SIZES = (*_NAMES, "rope_scaling")
"""The `model` settings that every run has stored, since the first version."""
SHAPE = (*SIZES, "family", "qk_norm", "head_dim")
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


def read_shape(path: Path, family: object = None) -> Model:
    """Reads a config.json. Raises UserError for a model that Outlast would compute differently.

    `family` is `model.family`. If that is a user's spec, it is tried before the built-in ones.
    """
    stated = read_object(path)
    family, spec = _family_of(path, stated, family)
    stated = {**spec.hf_defaults, **stated}
    given = {key: value for key, value in stated.items() if value is not None}
    rope = given.get("rope_scaling") or given.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise UserError(f"{path}: the RoPE parameters should be an object")
    heads = {"num_key_value_heads": given.get("num_attention_heads")}
    config = {**spec.hf_defaults, **heads, **given, **rope}
    for key, supported in (_NEVER_WRITTEN | _fixed(spec)).items():
        # A null is not a silence here: it turns off a feature that is on by default.
        if (stated | rope).get(key) not in (None, supported):
            raise _unsupported(path, key, config[key], json.dumps(supported))
    kinds = config.get("layer_types", [])
    for kind in kinds if isinstance(kinds, list) else [kinds]:
        if kind != "full_attention":
            raise _unsupported(path, "layer_types", kind, '"full_attention"')
    if "quantization_config" in config:
        raise UserError(f"{path}: quantization_config is not supported. Use unquantised weights.")
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if rope_type not in ("default", "llama3"):
        raise _unsupported(path, "rope_type", rope_type, '"default" or "llama3"')
    try:
        shape = {ours: config[theirs] for ours, theirs in _NAMES.items()}
        if rope_type == "llama3":
            shape["rope_scaling"] = {ours: rope[theirs] for ours, theirs in _SCALING_NAMES.items()}
        shape |= {"family": family, "head_dim": config.get("head_dim")}
        model = Model.model_validate(shape)
    except KeyError as error:
        raise UserError(f"{path} lacks {error.args[0]}") from None
    except ValidationError as error:
        first = error.errors()[0]
        key = (_NAMES | _SCALING_NAMES).get(name := str(first["loc"][-1]), name)
        raise UserError(f"{path}: {key}={json.dumps(first['input'])}: {first['msg']}") from None
    if model.head_size % 2:
        raise _unsupported(path, "head_dim", model.head_size, "an even one")
    is_implied = model.head_size * model.heads == model.hidden
    return model.model_copy(update={"head_dim": None}) if is_implied else model


def _family_of(
    path: Path, config: dict[str, Any], own: object
) -> tuple[str | ModelSpec, ModelSpec]:
    """Gives the value of `model.family` that reads this config, and its spec."""
    kind = config.get("model_type")
    if isinstance(own, ModelSpec) and own.model_type == kind:
        return own, own
    for name, spec in BUILT_IN.items():
        if spec.model_type == kind:
            return name, spec
    problem = f"{path}: model_type={json.dumps(kind)} is not supported"
    if any(config.get(key) for key in _EXPERTS):
        raise UserError(f"{problem}, and neither is any other mixture of experts")
    known = [*BUILT_IN.values(), *([own] if isinstance(own, ModelSpec) else [])]
    kinds = " and ".join(dict.fromkeys(json.dumps(spec.model_type) for spec in known))
    raise UserError(
        f"{problem}, only {kinds}. For another, name its spec in model.family (docs/extending.md)."
    )


def _fixed(spec: ModelSpec) -> dict[str, Any]:
    return {"model_type": spec.model_type, "architectures": [spec.architecture], **spec.hf_config}


def _unsupported(path: Path, key: str, value: object, supported: str) -> UserError:
    return UserError(f"{path}: {key}={json.dumps(value)} is not supported, only {supported}")


def hf_config(model: Model, seq_len: int, source: dict[str, Any]) -> dict[str, Any]:
    """Gives the model's config.json, with all else that the config of its `source` states.

    RoPE is always given in the older form, which transformers 4 and 5 both read.
    """
    config = {key: value for key, value in source.items() if key not in _OF_THE_SOURCES_FOLDER}
    config |= _fixed(model.spec) | {theirs: getattr(model, ours) for ours, theirs in _NAMES.items()}
    rope: dict[str, Any] = {"rope_type": "default"}
    context = int(model.spec.hf_defaults.get("max_position_embeddings") or 0) if source else 0
    if scaling := model.rope_scaling:
        numbers = {theirs: getattr(scaling, ours) for ours, theirs in _SCALING_NAMES.items()}
        rope = {"rope_type": "llama3", **numbers}
        if seq_len <= scaling.original_seq_len:  # or else it has been trained for its context
            context = max(context, round(scaling.original_seq_len * scaling.factor))
    if source.get("rope_parameters"):
        config["rope_parameters"] = rope | {"rope_theta": model.rope_theta}
    stated = source.get("max_position_embeddings")
    return config | {
        "head_dim": model.head_size,
        "rope_scaling": rope if scaling else None,
        "max_position_embeddings": max(seq_len, stated if isinstance(stated, int) else context),
    }
