"""Gives a restarted `DistributedDataParallel` the buckets that it had, and times its waits.

DDP makes its first step with provisional buckets, and then rebuilds them in the order in which the
gradients came. A gradient's place in its bucket decides the order in which the ranks' values are
added. So with three ranks or more, the first step after a restart would round differently.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel as DDP

_made: list[weakref.ref[DDP]] = []


def notice_wrappers() -> None:
    """Has `wrappers` list each DDP that is made from now on, since trainers often hide theirs."""

    def note(parent: nn.Module, name: str, _: object) -> None:
        if isinstance(parent, DDP) and name == "module" and parent not in wrappers():
            _made.append(weakref.ref(parent))

    register_module_module_registration_hook(note)


def wrappers() -> list[DDP]:
    """Gives the process's DDP modules, in the order in which they were made."""
    return [wrapper for reference in _made if (wrapper := reference()) is not None]


def _trained(wrapper: DDP) -> list[Tensor]:
    return [parameter for parameter in wrapper.parameters() if parameter.requires_grad]


class Buckets:
    """Records the order of one DDP's gradients in a run's first step, and plays it back."""

    def __init__(self, wrapper: DDP, on_last_gradient: Callable[[], None]) -> None:
        """`on_last_gradient` is called in each backward pass, as the wait for the others begins."""
        self.wrapper = wrapper
        self.order: list[int] = []
        """The places in the module's parameters of those that got a gradient, earliest first."""
        self._on_last_gradient = on_last_gradient
        self._is_new_pass = True
        self._is_settled = False
        self._hooks = [wrapper.register_forward_pre_hook(self._note_forward)] + [
            parameter.register_post_accumulate_grad_hook(partial(self._note_gradient, place))
            for place, parameter in enumerate(_trained(wrapper))
        ]

    def end_step(self) -> None:
        """Stops recording once there has been a backward pass."""
        if self._is_settled or not self.order:
            return
        self._is_settled = True
        for hook in self._hooks:
            hook.remove()
        last = _trained(self.wrapper)[self.order[-1]]
        last.register_post_accumulate_grad_hook(lambda _: self._on_last_gradient())

    def play_back(self, order: Sequence[int], steps: int) -> None:
        """Takes DDP through its first `steps` steps with gradients of zero. All ranks must call it.

        Call it before the state is loaded, since the script's hooks on gradients run too.
        """
        wrapper, parameters = self.wrapper, _trained(self.wrapper)
        rebuilds = wrapper.static_graph or not wrapper.find_unused_parameters
        if not order or not rebuilds or not _fits(order, len(parameters), wrapper.static_graph):
            return
        # A static graph's first step only counts the gradients, and its second notes their order.
        for _ in range(min(steps, 2 if wrapper.static_graph else 1)):
            with torch.enable_grad():
                _backward_in_order(wrapper, [parameters[place] for place in order])
            wrapper.zero_grad()
        self.end_step()

    def _note_forward(self, *_: object) -> None:
        self._is_new_pass = True

    def _note_gradient(self, place: int, _: Tensor) -> None:
        if self._is_new_pass:
            self.order, self._is_new_pass = [], False
        self.order.append(place)


def _fits(order: Sequence[int], parameters: int, is_static: bool) -> bool:
    """Whether the order can be one of this model, which new code may have changed."""
    places = set(range(parameters))
    return places >= set(order) if is_static else sorted(order) == sorted(places)


def _backward_in_order(wrapper: DDP, parameters: Sequence[Tensor]) -> None:
    """Makes a pass in which the parameters get their gradients in this order, and no module runs.

    DDP has no public way to do that, so this calls the two halves of its `forward`.
    """
    start = parameters[0].new_zeros((), requires_grad=True)
    wrapper._pre_forward(start)
    wrapper._post_forward(_GradientsInOrder.apply(start, parameters)).backward()


class _GradientsInOrder(torch.autograd.Function):
    """Gives each parameter a gradient in a nested pass, as reentrant checkpointing would."""

    @staticmethod
    def forward(ctx: Any, start: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        ctx.parameters = parameters
        return start.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        for parameter in ctx.parameters:
            parameter.backward(torch.zeros_like(parameter))
        return gradient, None
