"""What Outlast must know of an architecture, as data that holds for any size of it."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, Literal, get_type_hints

import msgspec

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
OUTPUT = "lm_head.weight"

Width = Literal["hidden", "ffn", "queries", "keys", "head_dim", "vocab"]
"""A length that `model.*` decides. `queries` and `keys` are those of all the heads together."""

Init = Literal["normal", "residual", "ones", "zeros"]
"""`normal` has `model.init_std`, and `residual` has that over √(2 · layers)."""

Value = bool | int | float | str | None
_MAPPING = Mapping[str, Value]

# Megatron's options, by how they begin, that need layers, snapshots or a plan that Outlast lacks.
_UNSUPPORTED = {
    ("num_moe_experts", "moe_", "expert_"): "mixtures of experts are",
    ("multi_latent_attention", "experimental_attention_variant"): "other kinds of attention are",
    ("window_",): "sliding-window attention is",
    ("mtp_",): "multi-token prediction is",
}


class Weight(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One vector or matrix of the model."""

    name: str
    """Its name in Hugging Face's files, and in snapshots."""
    megatron: str
    """The parameter that holds it, with Transformer Engine's layers. Several may share one."""
    shape: Annotated[tuple[Width, ...], msgspec.Meta(min_length=1, max_length=2)]
    split: Width | None = None
    """The axis that tensor parallelism divides. None if each rank holds all of the weight."""
    init: Init = "normal"


class ModelSpec:
    """A family of models. A subclass states these attributes, and nothing else.

    Building, initialisation, snapshots, conversion, FLOPs and the plan all derive from them. They
    are plain data, so a run stores a user's spec with its settings and never needs the file again.
    """

    model_type: str
    """`model_type` in Hugging Face's config.json."""
    architecture: str
    """The class in `transformers` that loads an export."""
    layer_weights: Annotated[Sequence[Weight], msgspec.Meta(min_length=1)]
    """Named within the layer. Those that share a parameter are in the order that it stacks them."""
    outer_weights: Sequence[Weight]
    """The weights outside the layers, with the output layer even if it may be tied."""
    megatron_options: Mapping[str, Value]
    """Fields of Megatron's `TransformerConfig`. `activation_func` is a function's name."""
    hf_config: Mapping[str, Value]
    """What config.json must say. An export states these, and an import that differs is refused."""
    hf_defaults: Mapping[str, Value]
    """What `transformers` assumes where config.json is silent."""

    @property
    def qk_norm(self) -> bool:
        return bool(self.megatron_options.get("qk_layernorm"))

    def as_data(self) -> dict[str, Any]:
        """Gives the spec as JSON has it. Mappings become pairs, as settings drop a null value."""
        return dict(json.loads(self._text))

    @staticmethod
    def from_data(data: Mapping[str, Any]) -> "ModelSpec":
        """Reads a class's attributes, or what `as_data` gave. Raises ValueError for a mistake."""
        spec = ModelSpec()
        if unknown := sorted(map(str, data.keys() - _FIELDS.keys())):
            raise ValueError(f"{unknown[0]} is not one of a spec's parts: {', '.join(_FIELDS)}")
        for name, kind in _FIELDS.items():
            if name not in data:
                raise ValueError(f"{name} is missing")
            try:
                value = dict(data[name]) if kind == _MAPPING else data[name]
                setattr(spec, name, msgspec.convert(msgspec.to_builtins(value), kind))
            except (TypeError, ValueError, msgspec.ValidationError) as error:
                raise ValueError(f"{name}: {error}") from None
        spec._check_weights()
        spec._check_options()
        return spec

    @classmethod
    def stated(cls) -> dict[str, Any]:
        """Gives the public attributes that this class and its parents have added."""
        added = {name for each in cls.__mro__ if each is not ModelSpec for name in vars(each)}
        return {name: getattr(cls, name) for name in added if not name.startswith("_")}

    def _check_weights(self) -> None:
        if lacking := {EMBEDDING, OUTPUT} - {weight.name for weight in self.outer_weights}:
            raise ValueError(f"outer_weights lacks {min(lacking)}")
        weights = [*self.layer_weights, *self.outer_weights]
        names = [weight.name for weight in weights]
        for weight in weights:
            if names.count(weight.name) > 1:
                raise ValueError(f"{weight.name} is listed twice")
            if weight.split and weight.shape.count(weight.split) != 1:
                raise ValueError(f"{weight.name}: split should name one axis of its shape")

    def _check_options(self) -> None:
        for name in self.megatron_options:
            for beginnings, feature in _UNSUPPORTED.items():
                if name.startswith(beginnings):
                    raise ValueError(f"megatron_options has {name}, but {feature} not supported")

    @cached_property
    def _text(self) -> str:
        def stored(name: str) -> Any:
            value = getattr(self, name)
            return sorted(value.items()) if _FIELDS[name] == _MAPPING else value

        return json.dumps(msgspec.to_builtins({name: stored(name) for name in _FIELDS}))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ModelSpec) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)


_FIELDS = get_type_hints(ModelSpec, include_extras=True)
