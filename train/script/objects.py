"""Gets and sets the state of a script's objects, and of the global random generators."""

import random
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

from ...run.errors import UserError
from .optimizers import NamedOptimizer, ZeroShard, stand_in_for

_WRAPPERS = re.compile(r"(^|(?<=\.))(_orig_mod|_checkpoint_wrapped_module)\.")


class ScriptObjects:
    """The objects in `Tracker(state=...)`.

    Models and their optimizers get the keys that `torch.distributed.checkpoint.state_dict` gives
    them, which do not depend on DDP, `torch.compile` or the order of the parameters.
    """

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self.names = list(objects)
        self._models = {name for name, each in objects.items() if _has_usual_keys(each)}
        names: dict[Tensor, str] = {}
        for model in (objects[name] for name in objects if name in self._models):
            keys = get_model_state_dict(model).keys()
            for path, parameter in model.named_parameters():
                key = _WRAPPERS.sub("", path)
                key = key if key in keys else key.removeprefix("module.")
                names.setdefault(parameter, key)
        self._objects = {name: stand_in_for(name, each, names) for name, each in objects.items()}

    def parameters(self) -> list[Tensor]:
        """Gives the modules' parameters. Those of FSDP2 are its shards only after `state_dict`."""
        modules = [each for each in self._objects.values() if isinstance(each, nn.Module)]
        return [parameter for module in modules for parameter in module.parameters()]

    def state_dict(self) -> dict[str, Any]:
        return {name: self._state_of(name, each) for name, each in self._objects.items()}

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        keep_types = not any(_is_retyped(self._objects[n], states[n]) for n in self._models)
        for name, each in self._objects.items():
            if name in self._models:
                _load_model(name, each, states[name])
            elif isinstance(each, NamedOptimizer | ZeroShard):
                each.load_state_dict(states[name], keep_types)
            elif isinstance(each, torch.Generator):
                each.set_state(states[name])
            else:
                each.load_state_dict(states[name])

    def require_names(self, stored: list[str], step: int) -> None:
        """Raises UserError if an object has no saved state, and so would quietly start afresh."""
        if missing := [name for name in self._objects if name not in stored]:
            raise UserError(
                f"the script's state has {missing[0]!r}, and step {step} was saved with only "
                f"{', '.join(map(repr, stored))}. Use those names, or another run.dir."
            )

    def _state_of(self, name: str, each: Any) -> Any:
        if name in self._models:
            return get_model_state_dict(each)
        if isinstance(each, torch.Generator):
            return each.get_state()
        return each.state_dict()


def _load_model(name: str, model: nn.Module, stored: dict[str, Any]) -> None:
    """Raises UserError if the model has changed, which no restart would mend."""
    was = _shapes(stored)
    try:
        set_model_state_dict(model, stored)
    except RuntimeError:
        now = _shapes(get_model_state_dict(model))
        if was == now:
            raise
        key = min(key for key, _ in was.items() ^ now.items())
        raise UserError(
            f"state[{name!r}] is not the model that was saved: {key} was {was.get(key, 'absent')}, "
            f"and is {now.get(key, 'absent')} now. Build it as before, or use another run.dir."
        ) from None


def _is_retyped(model: nn.Module, stored: Mapping[str, Any]) -> bool:
    """Whether the model has another precision than it had, which its optimizer must follow."""
    now: dict[str, Any] = get_model_state_dict(model)
    return any(now[key].dtype != stored[key].dtype for key in now.keys() & stored.keys())


def _shapes(state: Mapping[str, Any]) -> dict[str, str]:
    return {key: f"of shape {list(getattr(each, 'shape', ()))}" for key, each in state.items()}


def _has_usual_keys(each: object) -> bool:
    """Whether it is a module whose keys are paths to its tensors, as torch's functions need."""
    if not isinstance(each, nn.Module):
        return False
    tensors = (
        *each.named_parameters(remove_duplicate=False),
        *each.named_buffers(remove_duplicate=False),
    )
    paths = {_WRAPPERS.sub("", path) for path, _ in tensors}
    keys = [_WRAPPERS.sub("", key) for key in each.state_dict()]
    return bool(keys) and paths.issuperset(keys)


class Generators:
    """The states of torch's, Python's and NumPy's global generators, at one moment."""

    def __init__(self, of_torch: dict[str, Tensor], others: list[Any]) -> None:
        self.of_torch = of_torch
        self.others = others
        """Python's and NumPy's, in plain lists."""

    @classmethod
    def now(cls) -> "Generators":
        of_torch = {"cpu": torch.get_rng_state()}
        if torch.cuda.is_initialized():
            of_torch["cuda"] = torch.cuda.get_rng_state()
        kind, words, *rest = np.random.get_state()
        return cls(of_torch, [random.getstate(), [kind, np.asarray(words).tolist(), *rest]])

    def apply(self) -> None:
        torch.set_rng_state(self.of_torch["cpu"])
        if "cuda" in self.of_torch and torch.cuda.is_available():
            torch.cuda.set_rng_state(self.of_torch["cuda"])
        (version, words, gauss), of_numpy = self.others
        random.setstate((version, tuple(words), gauss))
        np.random.set_state(tuple(of_numpy))
