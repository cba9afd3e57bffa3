"""Gets and sets an optimizer's state by its parameters' names, and not by their order."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ...run.errors import UserError


class NamedOptimizer:
    """Stands in for an optimizer that has torch's own `state_dict` and `load_state_dict`.

    torch's `get_optimizer_state_dict` would make a step to create missing state, which Adam counts.
    """

    def __init__(self, name: str, optimizer: Optimizer, names: Mapping[Tensor, str]) -> None:
        """`names` are those of the models' parameters. If one has none, torch's numbers stay."""
        self._name = name
        self._optimizer = optimizer
        self._names = names

    def state_dict(self) -> dict[str, Any]:
        state = self._optimizer.state_dict()
        if (groups := self._groups()) is None:
            return state
        pairs = list(zip(state["param_groups"], groups, strict=True))
        names = {
            number: name
            for stored, group in pairs
            for number, name in zip(stored["params"], group, strict=True)
        }
        return state | {
            "state": {names.get(key, key): value for key, value in state["state"].items()},
            "param_groups": [stored | {"params": group} for stored, group in pairs],
        }

    def load_state_dict(self, state: dict[str, Any], keep_types: bool) -> None:
        """Loads by name, since a group that was made from a set has a new order in each process.

        torch casts the state to its parameter's type. `keep_types` undoes that.
        """
        stored, groups = state["param_groups"], self._groups()
        was_named = all(isinstance(key, str) for group in stored for key in group["params"])
        if groups is not None and was_named:
            self._require_same([group["params"] for group in stored], groups)
            stored = [each | {"params": group} for each, group in zip(stored, groups, strict=True)]
        self._optimizer.load_state_dict(state | {"param_groups": stored})
        if not keep_types:
            return
        for saved, group in zip(stored, self._optimizer.param_groups, strict=True):
            for key, parameter in zip(saved["params"], group["params"], strict=True):
                self._undo_casts(parameter, state["state"].get(key))

    def _groups(self) -> list[list[str]] | None:
        """Gives the names in each group, if every parameter has one of its own."""
        groups = [group["params"] for group in self._optimizer.param_groups]
        names = [self._names.get(each) for group in groups for each in group]
        if len(set(names) - {None}) < len(names):
            return None
        return [[self._names[each] for each in group] for group in groups]

    def _require_same(self, stored: list[list[str]], groups: list[list[str]]) -> None:
        was, now = (
            {n: at for at, each in enumerate(its) for n in each} for its in (stored, groups)
        )
        moved = sorted(name for name, _ in was.items() ^ now.items())
        if moved or len(stored) != len(groups):
            which = f", such as {moved[0]}" if moved else ""
            raise UserError(
                f"state[{self._name!r}] was saved with other parameters in its groups{which}. "
                "Make the optimizer as it was at that step, or use another run.dir."
            )

    def _undo_casts(self, parameter: Tensor, saved: object) -> None:
        """Puts back what torch has cast to the parameter's type, such as an fp32 master weight."""
        for key, value in saved.items() if isinstance(saved, dict) else ():
            loaded: Any = self._optimizer.state[parameter].get(key)
            are_tensors = isinstance(value, Tensor) and isinstance(loaded, Tensor)
            if are_tensors and key != "step" and value.dtype != loaded.dtype:
                self._optimizer.state[parameter][key] = value.to(loaded.device)


class ZeroShard:
    """Stands in for a `ZeroRedundancyOptimizer`, of which each rank saves its own part.

    Its `state_dict` would give the state as of the last `consolidate_state_dict`, however old.
    """

    def __init__(self, name: str, zero: Any, names: Mapping[Tensor, str]) -> None:
        if not isinstance(getattr(zero, "optim", None), Optimizer):
            raise UserError(f"state[{name!r}] cannot be saved with overlap_with_ddp=True")
        self._zero = zero
        self._own = NamedOptimizer(name, zero.optim, names)

    def state_dict(self) -> dict[str, Any]:
        state = self._own.state_dict()
        # A scheduler sets the outer groups' rates, which reach the inner ones only in `step`.
        pairs = zip(state["param_groups"], self._zero.param_groups, strict=True)
        return state | {"param_groups": [inner | _options(outer) for inner, outer in pairs]}

    def load_state_dict(self, state: dict[str, Any], keep_types: bool) -> None:
        self._own.load_state_dict(state, keep_types)
        for inner, outer in zip(
            self._zero.optim.param_groups, self._zero.param_groups, strict=True
        ):
            outer.update(_options(inner))


def _options(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def stand_in_for(name: str, each: Any, names: Mapping[Tensor, str]) -> Any:
    """Gives what is to be saved and loaded for an object of the state, which is mostly itself."""
    if not isinstance(each, Optimizer):
        return each
    kind = type(each)
    # It goes by name, since importing torch.distributed.optim compiles TorchScript.
    if kind.state_dict.__qualname__ == "ZeroRedundancyOptimizer.state_dict":
        return ZeroShard(name, each, names)
    is_usual = (kind.state_dict, kind.load_state_dict) == (
        Optimizer.state_dict,
        Optimizer.load_state_dict,
    )
    return NamedOptimizer(name, each, names) if is_usual else each
