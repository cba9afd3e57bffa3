"""Copies of the model's modules for a check to run, so that training's own stay as they are.

A shadow has none of the hooks of Megatron's DDP or of users, and shares the weights' memory.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from megatron.core.models.common.embeddings import RotaryEmbedding
from torch import Tensor, nn

HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")

_HOOK_OPTIONS = (
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)
# Transformer Engine's own traffic is turned off. Its fp8 weights are cast anew, as in each step.
_ENGINE: dict[str, Any] = {
    **dict.fromkeys(
        (
            *("ub_overlap_ag_fprop", "ub_overlap_rs_fprop", "ub_bulk_dgrad"),
            *("ub_overlap_ag_dgrad", "ub_overlap_rs_dgrad", "ub_bulk_wgrad"),
        ),
        False,
    ),
    "cp_group": None,
    "is_first_microbatch": True,
}


def shadow[M: nn.Module](module: M, weight_for: Callable[[Any], Tensor] = lambda own: own) -> M:
    """Copies a module and all below it. Buffers are cloned, since a pass may change them."""
    if isinstance(module, RotaryEmbedding):  # it caches a large table for each instance
        return module
    copy = object.__new__(type(module))
    state = vars(copy)
    state.update(vars(module))
    state.update({name: OrderedDict() for name in (*HOOKS, *_HOOK_OPTIONS)})
    if any(kind.__module__.startswith("transformer_engine") for kind in type(module).__mro__):
        state.update({name: _ENGINE[name] for name in _ENGINE.keys() & state.keys()})

    def each(kind: str, make: Callable[[Any], Any]) -> None:
        state[kind] = {
            name: None if own is None else make(own) for name, own in state[kind].items()
        }

    each("_parameters", weight_for)
    each("_buffers", Tensor.clone)
    each("_modules", lambda child: shadow(child, weight_for))
    return copy


def stand_in(weight: Tensor, values: Tensor) -> nn.Parameter:
    """Gives a parameter of these values, with what Megatron has noted on `weight` but no hook."""
    parameter = nn.Parameter(values.detach())
    for name, value in vars(weight).items():
        if not name.startswith("_"):
            vars(parameter).setdefault(name, value)
    vars(parameter)["grad_added_to_main_grad"] = False
    return parameter
