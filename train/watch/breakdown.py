"""Divides a rank's step into its parts, by the device's clock and without waiting for it.

The loop marks where each part begins and ends, Megatron's schedule marks where each pass begins,
and the tracker of collectives already knows when the device waits for other ranks. A wait is moved
out of the part in which it came. Time outside all marks belongs to no part, so whether the parts
add up to the host's time for the step is a real check.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Any

from ...run.breakdown.sampling import is_measured
from ...run.journal.parts import COMPUTE, PARTS, Part
from ...run.link.messages import StepParts
from ...run.model.layout import Layout
from .collectives import CollectiveTracker, Waited

_PASSES: dict[str, Part] = {"forward-compute": "forward", "backward-compute": "backward"}


class BreakdownTimer:
    """Measures one step in `every`, and sends its parts once the device has passed its end.

    `config` is Megatron's. With `only_when_measuring`, no watchdog needs `collectives`, which then
    rests in the other steps.
    """

    def __init__(
        self,
        collectives: CollectiveTracker,
        config: Any,
        layout: Layout,
        every: int,
        send: Callable[[StepParts], None],
        *,
        only_when_measuring: bool = False,
    ) -> None:
        self._collectives = collectives
        self._config = config
        self._layout = layout
        self._every = every
        self._send = send
        self._only_when_measuring = only_when_measuring
        self._first_step: int | None = None
        self._account = _Account(layout.pipeline > 1)
        self._spans = {part: _Span(self, part) for part in PARTS}
        self._set_measuring(False)

    def part(self, part: Part) -> AbstractContextManager[None]:
        """Encloses work that belongs to this part. Such blocks cannot be nested."""
        return self._spans[part]

    @contextmanager
    def passes(self, micro_batches: int) -> Iterator[None]:
        """Encloses Megatron's schedule. Clearing and finishing the gradients count as backward."""
        if not self._is_measuring:
            yield
            return
        forwards = micro_batches * self._layout.virtual_stages
        self._collectives.clock.when_reached(partial(self._begin_passes, forwards))
        self._config.timers = self._megatron_timer
        try:
            yield
        finally:
            self._config.timers = None
        self.mark(None)

    def mark(self, part: Part | None) -> None:
        """Notes that what the device is given from now on belongs to this part, or to none."""
        if self._is_measuring:
            self._collectives.clock.when_reached(partial(self._account.switch, part))

    def end_step(self, step: int, seconds: float, tokens: int, is_typical: bool) -> None:
        """Ends a step that took the host `seconds`. One that is not typical is not reported."""
        clock, was_measured = self._collectives.clock, self._is_measuring
        told = StepParts(step, seconds, (), tokens)
        if was_measured:
            clock.when_reached(partial(self._fill, told), mark=False)
        if self._first_step is None:
            self._first_step = step
        self._set_measuring(is_measured(step + 1, self._first_step, self._every))
        if was_measured and is_typical:
            with self.part("sync"):  # a CPU rank sends it at once, in the next step's time
                clock.when_reached(lambda now: self._send(told), mark=False)

    def finish(self) -> None:
        """Sends the last step's parts, if the device has passed it."""
        self._collectives.clock.poll()

    def _set_measuring(self, is_measuring: bool) -> None:
        self._is_measuring = is_measuring
        self._collectives.is_resting = self._only_when_measuring and not is_measuring

    def _begin_passes(self, forwards: int, now: float) -> None:
        self._collectives.on_wait = self._account.add_wait
        self._account.begin_passes(forwards, now)

    def _fill(self, told: StepParts, now: float) -> None:
        self._collectives.on_wait = None
        told.parts = self._account.take()

    def _megatron_timer(self, name: str, log_level: int | None = None) -> "_PassTimer":
        return _PassTimer(self, _PASSES.get(name))


class _Span:
    """Marks the beginning and the end of a part. It is a class because a generator is slower."""

    def __init__(self, timer: BreakdownTimer, part: Part) -> None:
        self._timer = timer
        self._part = part

    def __enter__(self) -> None:
        self._timer.mark(self._part)

    def __exit__(self, *_: object) -> None:
        self._timer.mark(None)


class _PassTimer:
    """Stands in for one of Megatron's timers, whose own would wait for the device and the ranks.

    A pass lasts until the next one begins, which halves the marks.
    """

    def __init__(self, timer: BreakdownTimer, part: Part | None) -> None:
        self._timer = timer
        self._part = part

    def start(self, barrier: bool = False) -> None:
        if self._part:
            self._timer.mark(self._part)

    def stop(self, barrier: bool = False) -> None:
        pass


class _Account:
    """Adds up a step's parts. It is called in the device's order, with the device's times."""

    def __init__(self, has_pipeline: bool) -> None:
        self._has_pipeline = has_pipeline
        self._seconds = dict.fromkeys(PARTS, 0.0)
        self._part: Part | None = None
        self._since = 0.0
        self._forwards_left = 0
        self._has_begun_backward = False

    def switch(self, part: Part | None, now: float) -> None:
        if self._part:
            self._seconds[self._part] += now - self._since
        self._part, self._since = part, now
        self._forwards_left -= part == "forward"
        self._has_begun_backward |= part == "backward"

    def begin_passes(self, forwards: int, now: float) -> None:
        self.switch("backward", now)
        self._forwards_left, self._has_begun_backward = forwards, False

    def add_wait(self, waited: Waited, seconds: float) -> None:
        """Moves a wait out of the computation. In any other part, such as a callback, it stays."""
        if self._part is None or self._part not in COMPUTE:
            return
        part = _traffic(waited)
        if part == "pipeline_parallel" and not (self._has_begun_backward and self._forwards_left):
            part = "bubble"  # the pipeline is still filling, or already draining
        elif part == "sync" and self._has_pipeline:
            part = "bubble"  # the later stages wait in the gradient norm for the first to drain
        self._seconds[self._part] -= seconds
        self._seconds[part] += seconds

    def take(self) -> tuple[float, ...]:
        seconds, self._seconds = self._seconds, dict.fromkeys(PARTS, 0.0)
        # Waits on two streams at once can add up to more than the pass in which they came.
        return tuple(max(each, 0.0) for each in seconds.values())


@cache
def _traffic(waited: Waited) -> Part:
    """Gives the kind of a wait, from the name that Megatron gave its group."""
    if "DATA_PARALLEL" in waited.group:
        return "data_parallel"
    if waited.group == "TENSOR_MODEL_PARALLEL_GROUP":
        return "tensor_parallel"
    if waited.group == "CONTEXT_PARALLEL_GROUP":
        return "context_parallel"
    # With two stages, Megatron sends one direction through the world's group.
    if waited.to_peer or waited.group in ("PIPELINE_MODEL_PARALLEL_GROUP", "EMBEDDING_GROUP"):
        return "pipeline_parallel"
    return "sync"
