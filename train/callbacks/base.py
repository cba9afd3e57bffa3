"""The hooks through which all but training itself attaches to the loop. Users have api.py's."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

from torch import Tensor

from ..data.batches import MicroBatch
from ..forward import ForwardPass
from ..step import StepFlags, StepInfo, StepResult


class Callback:
    """A base class whose hooks do nothing. Every rank calls every hook, in this order:

        before_training
        for each step:
            around_step:
                (data)
                before_forward
                (forward, with extra_loss for each micro-batch, and backward)
                before_update
                before_clipping
                (the update)
                after_update
                (the all-reduce)
                before_report
                (the report and the snapshot)
            after_step
        after_training

    A hook that raises ends the attempt. One that reads a tensor's value makes the host wait for
    the GPU, and one that uses a collective must do so on every rank.
    """

    def before_training(self, restored_step: int) -> None:
        """Runs once in each attempt, after the state has been restored."""

    @contextmanager
    def around_step(self, step: StepInfo) -> Iterator[None]:
        """Encloses the whole step."""
        yield

    def before_forward(self, step: StepInfo, batch: Sequence[MicroBatch]) -> None:
        """Runs once this rank's micro-batches are on its device."""

    def extra_loss(self, step: StepInfo, forward: ForwardPass) -> Tensor | None:
        """May give a term for each token's loss. Only the last pipeline stage calls it."""
        return None

    def before_update(self, step: StepInfo) -> None:
        """Runs once the gradients are complete, and before they are clipped."""

    def before_clipping(self, step: StepInfo, local_loss: Tensor, norm: Tensor | float) -> None:
        """Sees this rank's share of the summed loss, and the norm of all ranks' gradients."""

    def after_update(self, step: StepInfo, flags: StepFlags) -> None:
        """May raise this rank's flags. If it raises an exception, no rank saves the step."""

    def before_report(self, step: StepInfo, result: StepResult) -> None:
        """Sees what all ranks have agreed on. The step's gradients are still in place."""

    def after_step(self, step: StepInfo) -> None:
        """Runs unless the ranks are stopping as asked.

        It must not change the weights or the optimizer's state, which a snapshot may be copying.
        """

    def after_training(self, last_step: int) -> None:
        """Runs once the ranks have finished, or have stopped as asked."""


class CallbackList(Callback):
    """Calls each hook on several callbacks, in the order in which they are given.

    `timed` encloses each hook that comes once in a step, but `around_step` and `before_clipping`.
    """

    def __init__(
        self, callbacks: Sequence[Callback], timed: AbstractContextManager[None] | None = None
    ) -> None:
        self._timed = timed or nullcontext()
        self._callbacks = callbacks

    def before_training(self, restored_step: int) -> None:
        for callback in self._callbacks:
            callback.before_training(restored_step)

    @contextmanager
    def around_step(self, step: StepInfo) -> Iterator[None]:
        with ExitStack() as stack:
            for callback in self._callbacks:
                stack.enter_context(callback.around_step(step))
            yield

    def before_forward(self, step: StepInfo, batch: Sequence[MicroBatch]) -> None:
        with self._timed:
            for callback in self._callbacks:
                callback.before_forward(step, batch)

    def extra_loss(self, step: StepInfo, forward: ForwardPass) -> Tensor | None:
        given = (callback.extra_loss(step, forward) for callback in self._callbacks)
        terms = [term for term in given if term is not None]
        return sum(terms[1:], terms[0]) if terms else None

    def before_update(self, step: StepInfo) -> None:
        with self._timed:
            for callback in self._callbacks:
                callback.before_update(step)

    def before_clipping(self, step: StepInfo, local_loss: Tensor, norm: Tensor | float) -> None:
        for callback in self._callbacks:
            callback.before_clipping(step, local_loss, norm)

    def after_update(self, step: StepInfo, flags: StepFlags) -> None:
        with self._timed:
            for callback in self._callbacks:
                callback.after_update(step, flags)

    def before_report(self, step: StepInfo, result: StepResult) -> None:
        with self._timed:
            for callback in self._callbacks:
                callback.before_report(step, result)

    def after_step(self, step: StepInfo) -> None:
        with self._timed:
            for callback in self._callbacks:
                callback.after_step(step)

    def after_training(self, last_step: int) -> None:
        for callback in self._callbacks:
            callback.after_training(last_step)
