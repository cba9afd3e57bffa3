"""Imports that give way to the ranks that are training."""

import gc
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from ...run.link.messages import STANDBY
from ...run.system.processes import nice_session

_LOWEST = 19


def warm[T](imports: Callable[[], T]) -> T:
    # Imports make a million objects and no garbage, so collecting meanwhile only costs time.
    gc.disable()
    result = _give_way(imports) if STANDBY in os.environ else imports()
    gc.freeze()
    gc.enable()
    return result


def _give_way[T](imports: Callable[[], T]) -> T:
    """In a thread of its own, because an ordinary user's priority cannot rise again."""

    def politely() -> T:
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), _LOWEST)
        return imports()

    nice_session(os.getpid(), _LOWEST)
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(politely).result()
    nice_session(os.getpid(), 0)
    return result
