"""Waiting in asyncio: for a condition, for background work, and for I/O that may never return."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from typing import Any

from ..run.system.timeouts import in_background


class Condition:
    """Lets tasks wait until something is true. Whoever changes that calls `notify_all`.

    Unlike asyncio.Condition it has no lock, so a plain callback can notify.
    """

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify_all(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def until(self, condition: Callable[[], object], seconds: float | None = None) -> bool:
        """Waits until the condition holds or `seconds` have passed, and gives whether it holds."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    await self._event.wait()
        return bool(condition())


class Tasks:
    """A set of background tasks. An exception in one is a bug, and goes to `on_error`."""

    def __init__(self, on_error: Callable[[BaseException], None]) -> None:
        self._on_error = on_error
        self._running: set[asyncio.Task[Any]] = set()

    def start[T](self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._ended)
        return task

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._on_error(error)

    async def finish(self) -> None:
        """Waits until no task is left, those that start meanwhile included."""
        while self._running:
            await asyncio.wait(self._running)

    async def cancel(self) -> None:
        """Cancels every task, and waits for them to end."""
        for task in self._running:
            task.cancel()
        await self.finish()


async def in_thread[T](work: Callable[..., T], *arguments: object) -> T:
    """Awaits a blocking call. Unlike asyncio.to_thread, one that is stuck holds up nothing else."""
    return await asyncio.wrap_future(in_background(lambda: work(*arguments)))
