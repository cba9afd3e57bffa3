"""Counts a rank's communication, per group and per pipeline peer.

torch's own sequence numbers will not do: NCCL's count what the host has queued, and mix or omit
sends and receives. Here each operation is counted when it is queued, when the device reaches it,
and when the device begins and ends its wait for it.
"""

import contextlib
import functools
import re
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ...run.link.messages import CollectiveCounts

# This is a pattern, because torch renames the variants from release to release.
_COLLECTIVES = re.compile(
    r"_?(all_?reduce|all_?gather|all_?to_?all|reduce|broadcast|gather|scatter|barrier)\w*"
)
_MAX_CALLS_PER_STEP = 100_000
_MAX_LISTED_MEMBERS = 64
_POLL_SECONDS = 0.1


class Waited(NamedTuple):
    """What the device has waited for."""

    group: str
    """The description that the group was made with."""
    to_peer: bool


@dataclass
class _Channel:
    """The counts for one group, or for one direction with one peer."""

    name: str
    kind: Waited
    members: tuple[int, ...] = ()
    enqueued: int = 0
    started: int = 0
    awaited: int = 0
    completed: int = 0
    calling: bool = False
    """Whether the host is in a call. NCCL's first one in a group lasts until all have connected."""
    operations: deque[str] = field(default_factory=lambda: deque(maxlen=1024))
    """The latest ones' names."""

    def report(self) -> CollectiveCounts:
        back = min(max(self.enqueued - self.completed, 1), len(self.operations))
        waiting = self.awaited > self.completed or (self.calling and self.started == self.enqueued)
        counts = self.enqueued, self.started, self.completed
        return CollectiveCounts(self.name, *counts, waiting, self.operations[-back], self.members)


type _Operations = list[tuple[_Channel, int]]
"""Operations, each as its channel and its number in that."""


class DeviceClock:
    """Runs an action, with the time, once the device has done all that was queued before it."""

    def __init__(self) -> None:
        self._queued: deque[tuple[Any, Callable[[float], None]]] = deque()
        self._last_event: Any = None
        # Events are reused: while a GPU is stuck in NCCL, destroying one can hang too.
        self._spare_events: dict[int, list[Any]] = defaultdict(list)
        self._device: int | None = None
        self._seconds = 0.0
        self._polling = threading.Lock()

    def when_reached(self, action: Callable[[float], None], *, mark: bool = True) -> None:
        """Queues an action. Without a `mark` of its own, it runs together with the one before."""
        if not torch.cuda.is_initialized() or dist.get_backend() == "gloo":
            action(time.perf_counter())
        elif not torch.cuda.is_current_stream_capturing():
            self._queued.append((self._record() if mark else None, action))

    def _record(self) -> Any:
        self._device = torch.cuda.current_device()
        spares = self._spare_events[self._device]
        event = spares.pop() if spares else torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def poll(self) -> None:
        """Runs the actions that the device has reached. It never waits for the device."""
        with self._polling:
            if self._device is not None:
                # A new thread is on GPU 0, where its first CUDA call would make a 0.5 GB context.
                torch.cuda.set_device(self._device)
            while self._queued and (self._queued[0][0] is None or self._queued[0][0].query()):
                event, action = self._queued.popleft()
                if event is not None:
                    self._advance_to(event)
                action(self._seconds)

    def _advance_to(self, event: Any) -> None:
        last, self._last_event = self._last_event, event
        if last is not None:
            self._seconds += last.elapsed_time(event) / 1000
            self._spare_events[last.device.index].append(last)


class CollectiveTracker:
    """Sees every collective, send and receive of this process, once it is installed.

    The watchdog compares the ranks' counts to find the one that the others wait for.
    """

    def __init__(self) -> None:
        self.clock = DeviceClock()
        self.on_wait: Callable[[Waited, float], None] | None = None
        """It is given each wait and its seconds, once the device has passed it."""
        self.is_resting = False
        """While this is set, nothing is counted."""
        self.injected_delay = 0.0
        """The seconds that the `slow_link` fault adds to each transfer."""
        self._channels: dict[tuple[str, str, int], _Channel] = {}
        self._unawaited: weakref.WeakKeyDictionary[Any, _Operations] = weakref.WeakKeyDictionary()
        self._batch: _Operations | None = None
        self._calls: list[tuple[str, str]] = []
        self._usual_calls: list[tuple[str, str]] = []
        self._in_step = False
        self._step_began = 0.0
        self._wait_began = 0.0
        self._waited = 0.0
        self._is_in_unseen_wait = False
        self._unseen_wait_began = 0.0, 0.0
        self._busy: deque[float] = deque(maxlen=9)

    def install(self) -> None:
        """Wraps the classes' methods, which also catches code that was imported earlier."""
        for name in dir(dist.ProcessGroup):
            if name in ("send", "recv") or _COLLECTIVES.fullmatch(name):
                _wrap(dist.ProcessGroup, name, functools.partial(self._call, name))
        _wrap(dist.ProcessGroup, "_start_coalescing", self._begin_batch)
        _wrap(dist.ProcessGroup, "_end_coalescing", self._end_batch)
        _wrap(dist.Work, "wait", self._wait)

    def report(self) -> list[CollectiveCounts]:
        return [channel.report() for channel in list(self._channels.values()) if channel.enqueued]

    @property
    def sequence_mismatch(self) -> bool:
        """Whether this step's operations so far differ from those of the step before."""
        usual = self._usual_calls
        return self._in_step and bool(usual) and self._calls != usual[: len(self._calls)]

    @property
    def busy_seconds(self) -> float:
        """The median time of recent steps less their waits for other ranks, or 0 before enough."""
        return median(self._busy.copy()) if len(self._busy) == self._busy.maxlen else 0.0

    def begin_step(self) -> None:
        self._calls = []
        self._in_step = True
        self.clock.when_reached(self._step_begins)

    def end_step(self) -> None:
        self._usual_calls = self._calls
        self._in_step = False
        self.clock.when_reached(self._step_ends)

    def begin_unseen_wait(self) -> None:
        """Notes that a wait in C++, such as DDP's, may begin. Only the last call counts."""

        def begin(now: float) -> None:
            self._unseen_wait_began = now, self._waited

        self._is_in_unseen_wait = True
        self.clock.when_reached(begin)

    def end_unseen_wait(self) -> None:
        """Counts all the time since `begin_unseen_wait`, if that was called, as waiting."""

        def end(now: float) -> None:
            began, waited = self._unseen_wait_began
            self._waited = waited + now - began

        if self._is_in_unseen_wait:
            self._is_in_unseen_wait = False
            self.clock.when_reached(end)

    def _step_begins(self, now: float) -> None:
        self._step_began = now
        self._waited = 0.0

    def _step_ends(self, now: float) -> None:
        self._busy.append(now - self._step_began - self._waited)

    def _channel(self, group: Any, operation: str, arguments: tuple[Any, ...]) -> _Channel:
        to_peer = operation in ("send", "recv")
        key = (group.group_name, operation, arguments[1]) if to_peer else (group.group_name, "", 0)
        if key not in self._channels:
            name = f"{group.group_desc} group {group.group_name}"
            ends: tuple[int, ...] = ()
            if to_peer:
                ends = (dist.get_rank(), dist.get_global_rank(group, arguments[1]))
                ends = ends if operation == "send" else ends[::-1]
                name = f"{ends[0]} to {ends[1]} in {name}"
            elif group.size() <= _MAX_LISTED_MEMBERS:
                ends = tuple(dist.get_process_group_ranks(group))
            self._channels[key] = _Channel(name, Waited(group.group_desc, to_peer), ends)
        return self._channels[key]

    def _call(self, operation: str, call: Any, group: Any, *arguments: Any, **options: Any) -> Any:
        """Counts an operation around the call that queues it."""
        if self.is_resting or group.size() == 1:
            return call(group, *arguments, **options)
        channel = self._channel(group, operation, arguments)
        channel.operations.append(operation)
        channel.enqueued += 1
        numbered = [(channel, channel.enqueued)]
        if self._in_step and len(self._calls) < _MAX_CALLS_PER_STEP:
            self._calls.append((channel.name, operation))

        def start(now: float) -> None:
            channel.started += 1

        self.clock.when_reached(start)
        channel.calling = True
        try:
            work = call(group, *arguments, **options)
        finally:
            channel.calling = False
        if self._batch is not None:
            self._batch += numbered
        elif work is None:  # a synchronous NCCL call, queued on the compute stream itself
            self.clock.when_reached(functools.partial(self._await, numbered), mark=False)
            if self.injected_delay:
                time.sleep(self.injected_delay)
            self.clock.when_reached(functools.partial(self._complete, numbered))
        else:
            self._unawaited[work] = numbered
        return work

    def _begin_batch(self, call: Any, *arguments: Any) -> None:
        """Starts collecting the operations that torch coalesces, which share one `Work`."""
        self._batch = []
        call(*arguments)

    def _end_batch(self, call: Any, *arguments: Any) -> Any:
        batch, self._batch = self._batch or [], None
        if (work := call(*arguments)) is not None:
            self._unawaited[work] = batch
        return work

    def _wait(self, call: Any, work: Any, *arguments: Any, **options: Any) -> Any:
        """Counts the device's wait for an asynchronous operation."""
        numbered = self._unawaited.pop(work, None)
        if not numbered:
            return call(work, *arguments, **options)
        # The wait begins once the device gets there: one stuck in a matmul waits for nobody.
        self.clock.when_reached(functools.partial(self._await, numbered))
        result = call(work, *arguments, **options)
        if self.injected_delay:
            time.sleep(self.injected_delay)
        self.clock.when_reached(functools.partial(self._complete, numbered))
        return result

    def _await(self, numbered: _Operations, now: float) -> None:
        """Notes that the device waits for these operations.

        Those before them count as complete: a channel runs in order, but Megatron waits out of
        order.
        """
        self._wait_began = now
        for channel, number in numbered:
            channel.completed = max(channel.completed, number - 1)
            channel.awaited = max(channel.awaited, number)

    def _complete(self, numbered: _Operations, now: float) -> None:
        self._waited += now - self._wait_began
        if self.on_wait:
            self.on_wait(numbered[0][0].kind, now - self._wait_began)
        for channel, number in numbered:
            channel.completed = max(channel.completed, number)


@functools.cache
def unwatched_tracker() -> CollectiveTracker:
    """Gives the tracker of a process that has no heartbeats, with a thread to poll its clock."""
    tracker = CollectiveTracker()
    tracker.install()

    def poll() -> None:
        with contextlib.suppress(RuntimeError):  # a CUDA error, which the main thread reports
            while threading.main_thread().is_alive():
                tracker.clock.poll()
                time.sleep(_POLL_SECONDS)

    threading.Thread(target=poll, name="device clock").start()
    return tracker


def _wrap(owner: type, name: str, around: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **options: around(original, *arguments, **options))
