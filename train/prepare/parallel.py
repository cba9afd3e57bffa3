"""Runs lanes in processes of their own: one Python process can feed only a few cores."""

import multiprocessing
import os
import signal
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import wait as wait_for_handles
from threading import Thread
from typing import Any

from ...run.data.tokenizer import Tokenizer, Vocabulary, load_like
from ...run.errors import UserError
from .lane import Lane, Mark

_shared: dict[str, Any] = {}


class _Stopped(Exception):
    pass


def run_lanes(lanes: list[Lane], tokenizer: Tokenizer, report: Callable[[int], None]) -> list[Mark]:
    if len(lanes) == 1:
        tokenizer.leave_threads_to_caller()
        return [lanes[0].run(tokenizer, report)]
    context = multiprocessing.get_context("spawn")
    done, stop = context.RawArray("q", len(lanes)), context.RawValue("b")
    vocabulary = tokenizer.vocabulary
    with ProcessPoolExecutor(len(lanes), context, _join, (done, stop)) as pool:
        try:
            futures = [pool.submit(_run, lane, n, vocabulary) for n, lane in enumerate(lanes)]
            while True:
                finished, running = wait(futures, timeout=0.2)
                marks = [future.result() for future in futures if future in finished]
                report(sum(done))
                if not running:
                    return marks
        except BrokenProcessPool:
            raise UserError(
                "a worker was killed, perhaps for memory. Run this again, with fewer --workers."
            ) from None
        finally:
            stop.value = True


def _join(done: Any, stop: Any) -> None:
    _shared.update(done=done, stop=stop)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    wait_for_handles([parent.sentinel])
    os._exit(1)


def _run(lane: Lane, number: int, vocabulary: Vocabulary) -> Mark:
    def report(bytes_done: int) -> None:
        _shared["done"][number] = bytes_done
        if _shared["stop"].value:
            raise _Stopped

    return run_lanes([lane], load_like(vocabulary.name, vocabulary), report)[0]
