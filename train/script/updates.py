"""Follows a script's optimizers, whose own state is all that can be copied beside the next step.

Anything else often changes sooner: a forward pass updates BatchNorm's statistics, and a script may
clamp its weights or swap in their average at any time.
"""

from collections.abc import Callable, Iterator
from weakref import WeakSet

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .layouts import address, local


class Updates:
    """Sees each `Optimizer.step` in the process, however deeply a trainer has wrapped it."""

    def __init__(self, before_update: Callable[[], None]) -> None:
        self._stepping: list[Optimizer] = []
        self._stepped: list[Optimizer] = []
        self._in_graphs: WeakSet[Optimizer] = WeakSet()

        def hook(optimizer: Optimizer, *_: object) -> None:
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                self._in_graphs.add(optimizer)  # its replays will call no hook
            elif all(optimizer is not each for each in self._stepping):
                self._stepping.append(optimizer)
            before_update()

        register_optimizer_step_pre_hook(torch.compiler.disable(hook))

    def end_step(self) -> None:
        """Makes the other methods describe the optimizers that have stepped since the last call."""
        self._stepped, self._stepping = self._stepping, []

    def guarded(self) -> set[int]:
        """Gives the addresses of the tensors that seldom change until `before_update` is called."""
        addresses = {
            address(tensor)
            for optimizer in self._stepped
            if optimizer not in self._in_graphs
            for state in optimizer.state.values()
            for tensor in _tensors_in(state)
            # A write to another part of a larger buffer would move all of that.
            if local(tensor).nbytes == local(tensor).untyped_storage().nbytes()
        }
        return addresses - {0, *map(address, self.parameters())}

    def has_made_nans(self) -> bool:
        """Whether the update has spoiled a weight, which the loss would show only a step later."""
        weights = [local(each) for each in self.parameters() if each.is_floating_point()]
        return bool(torch.nn.utils.get_total_norm(weights).isnan())

    def parameters(self) -> Iterator[Tensor]:
        for optimizer in self._stepped:
            for group in optimizer.param_groups:
                yield from group["params"]


def _tensors_in(state: object) -> list[Tensor]:
    values = state.values() if isinstance(state, dict) else ()
    return [each for each in values if isinstance(each, Tensor) and each.layout == torch.strided]
