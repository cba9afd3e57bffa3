"""Runs the callbacks that `train.callbacks` names, and checks what they hand back."""

import inspect
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import SupportsFloat

from megatron.core import parallel_state
from torch import Tensor

from ...run.errors import UserError
from ...run.settings.callbacks import CallbackEntry, enabled_by_name
from ...run.user_code.loading import load_class
from .. import api, private
from ..checkpoint.state import ShardedState
from ..data.batches import MicroBatch
from ..failures import KnownFailure
from ..forward import ForwardPass
from ..metrics import Metrics, Reduction
from ..step import StepInfo, StepResult
from ..trainer import Trainer
from .base import Callback

_HOOKS = ("setup", "before_step", "extra_loss", "before_update", "after_step")
_STATE = ("state_dict", "load_state_dict")


def make_callbacks(entries: Sequence[CallbackEntry]) -> dict[str, api.Callback]:
    """Imports and makes the enabled callbacks, by name. Raises UserError if one is not usable."""
    return {name: _make(entry) for name, entry in enabled_by_name(entries).items()}


def stateful(callbacks: Mapping[str, api.Callback]) -> dict[str, api.Callback]:
    """Gives those that have state to keep."""
    return {name: each for name, each in callbacks.items() if _overrides(type(each), "state_dict")}


def _make(entry: CallbackEntry) -> api.Callback:
    kind = load_class(entry.class_path, api.Callback, "train.callbacks")
    who = f"train.callbacks: {entry.class_path}"
    if not any(_overrides(kind, hook) for hook in _HOOKS):
        raise UserError(f"{who} has none of the hooks, which are {', '.join(_HOOKS)}")
    if len({_overrides(kind, method) for method in _STATE}) > 1:
        raise UserError(f"{who} needs both {' and '.join(_STATE)}, or neither")
    try:
        inspect.signature(kind).bind(**entry.args)
    except TypeError as error:
        raise UserError(f"{who} cannot be made with these args: {error}") from None
    with _as_users_error():
        return kind(**entry.model_copy(deep=True).args)


def _overrides(kind: type[api.Callback], method: str) -> bool:
    return getattr(kind, method) is not getattr(api.Callback, method)


@contextmanager
def _as_users_error() -> Iterator[None]:
    """Keeps an exit, or trouble with the callback's own server, from counting against the node.

    Other exceptions are diagnosed from their tracebacks, since a broken GPU or a dead peer can
    raise one in anyone's code.
    """
    try:
        yield
    except (SystemExit, ConnectionError, TimeoutError) as error:
        raise KnownFailure("user_error", "".join(traceback.format_exception(error))) from error


class UserCallbacks(Callback):
    """Calls the users' hooks from the loop's.

    All of them come before the step's snapshot, so that their state is that of the step saved.
    """

    def __init__(
        self,
        callbacks: Mapping[str, api.Callback],
        trainer: Trainer,
        state: ShardedState,
        metrics: Metrics,
    ) -> None:
        self._callbacks = callbacks
        self._trainer = trainer
        self._state = state
        self._metrics = metrics
        self._hook: str | None = None
        self._in_step = False
        self._mask: Tensor | None = None
        for callback in callbacks.values():
            object.__setattr__(callback, "_recorder", self._record)  # it may be a frozen dataclass

    def before_training(self, restored_step: int) -> None:
        with self._calling("setup"):
            for callback in self._callbacks.values():
                callback.setup(self._trainer.chunks)

    def before_forward(self, step: StepInfo, batch: Sequence[MicroBatch]) -> None:
        self._in_step = True
        with self._calling("before_step"):
            for callback in self._callbacks.values():
                callback.before_step(step)

    def extra_loss(self, step: StepInfo, forward: ForwardPass) -> Tensor | None:
        total, self._mask = None, forward.mask
        with self._calling("extra_loss"):
            for name, callback in self._callbacks.items():
                if (term := callback.extra_loss(step, forward)) is not None:
                    _check_term(name, term, forward)
                    total = term.float() if total is None else total + term
        self._mask = None
        return total

    def before_update(self, step: StepInfo) -> None:
        with self._calling("before_update"):
            for callback in self._callbacks.values():
                callback.before_update(step, self._shards)
        self._in_step = False

    def before_report(self, step: StepInfo, result: StepResult) -> None:
        with self._calling("after_step"):
            for callback in self._callbacks.values():
                callback.after_step(step, result)

    @contextmanager
    def _calling(self, hook: str) -> Iterator[None]:
        self._hook = hook
        with _as_users_error():
            yield
        self._hook = None

    def _record(self, name: str, value: Tensor | SupportsFloat, reduce: Reduction) -> None:
        if self._hook and not self._in_step:
            raise UserError(
                f"metric {name!r} is recorded in {self._hook}, which the step's all-reduce does "
                "not follow. Record it in before_step, extra_loss or before_update."
            )
        # The ranks of a tensor-parallel group all see the same tokens.
        sums_tokens = self._hook == "extra_loss" and reduce == "sum"
        is_repeat = sums_tokens and parallel_state.get_tensor_model_parallel_rank() > 0
        # A hook that a callback has put on a module also runs in evaluations, which do not count.
        if self._in_step and not is_repeat:
            self._metrics.record(name, value, reduce, self._mask)

    @cached_property
    def _shards(self) -> tuple[api.Shard, ...]:
        (optimizer,) = self._trainer.optimizer.chained_optimizers
        gradients = {
            master: parameter.main_grad.view(-1)[start:]  # type: ignore[attr-defined]
            for parameter, start, master in private.master_shards(optimizer)
        }
        return tuple(
            api.Shard(
                block.region.name, master.detach()[span], gradients[master][span], block.replica
            )
            for block, master, span in self._state.spans("master")
        )


def _check_term(name: str, term: object, forward: ForwardPass) -> None:
    """Refuses a term that would be scaled wrongly, or lost, in some layout."""
    shape = tuple(forward.losses.shape)
    if not isinstance(term, Tensor) or term.shape != shape:
        given = f"shape {tuple(term.shape)}" if isinstance(term, Tensor) else type(term).__name__
        raise UserError(
            f"{name}.extra_loss should give None, or a tensor of shape {shape} with a term for "
            f"each token, whose mean Outlast takes over the whole step. It gave {given}."
        )
    if not term.requires_grad:
        raise UserError(
            f"{name}.extra_loss gave a tensor with no gradient. To add nothing, give None."
        )
    if not forward.is_sole_source_of(term):
        raise UserError(
            f"{name}.extra_loss should compute its term from the pass's losses, log_z, logits or "
            "hidden. A rank has only a part of the weights and layers, so for a penalty on "
            "weights, add to the gradients in before_update."
        )
