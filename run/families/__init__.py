"""The families of models. Each is one spec, and a user's own subclasses one of these."""

from .llama import Llama
from .qwen3 import Qwen3
from .spec import ModelSpec, Value, Weight

BUILT_IN: dict[str, ModelSpec] = {"llama": Llama(), "qwen3": Qwen3()}

__all__ = ["BUILT_IN", "Llama", "ModelSpec", "Qwen3", "Value", "Weight"]
