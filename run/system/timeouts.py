"""Calls that may never return: a sick driver or a stalled mount blocks in the kernel."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait


class TimedOut(Exception):
    """The call outlasted its limit, or an earlier one has still not returned."""


def in_background[T](function: Callable[[], T], name: str | None = None) -> Future[T]:
    """Calls `function` in a daemon thread of its own, and gives its result as a future.

    Unlike in an executor, a call that is stuck neither takes a pool's place nor delays the exit.
    """
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def call() -> None:
        try:
            result.set_result(function())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=call, name=name, daemon=True).start()
    return result


class TimeLimit:
    """Calls functions, and raises `TimedOut` for one that takes over `seconds`.

    While that one is stuck, later calls raise at once, so that they cost no further threads.
    """

    def __init__(self, what: str, seconds: float) -> None:
        self._what = what
        self._seconds = seconds
        self._lock = threading.Lock()
        self._is_free: Callable[[], bool] = lambda: True

    def __call__[T](self, function: Callable[[], T]) -> T:
        with self._lock:
            if self._is_free():
                result = in_background(function, self._what)
                self._is_free = result.done
                if wait([result], self._seconds).done:
                    return result.result()
        raise TimedOut(f"{self._what} did not answer within {self._seconds:g} s")
