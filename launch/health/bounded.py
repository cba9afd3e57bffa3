"""Calls that may never return: a sick driver or a stalled mount blocks in the kernel."""

import threading
from collections.abc import Callable
from concurrent.futures import Future


class Stuck(Exception):
    """The call outlasted its limit, or an earlier one has still not returned."""


class Bounded:
    """Runs one call at a time in a daemon thread, so a stuck one holds one thread and no more."""

    def __init__(self, what: str, seconds: float) -> None:
        self._what, self._seconds = what, seconds
        self._turn = threading.Lock()
        self._abandoned: threading.Thread | None = None

    def __call__[T](self, function: Callable[[], T]) -> T:
        result: Future[T] = Future()

        def call() -> None:
            try:
                result.set_result(function())
            except Exception as error:
                result.set_exception(error)

        with self._turn:
            if self._abandoned is None or not self._abandoned.is_alive():
                thread = threading.Thread(target=call, name=self._what, daemon=True)
                thread.start()
                thread.join(self._seconds)
                if result.done():
                    return result.result()
                self._abandoned = thread
        raise Stuck(f"{self._what} did not answer within {self._seconds:g} s")
