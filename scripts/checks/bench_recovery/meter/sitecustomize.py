"""Loaded into every process of a benchmark run. In rank 0, adds up the CPU of supervision."""

import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

FIRST_STEP, LAST_STEP = 20, 120
spent = 0.0


def metered(function: Callable[..., Any], sign: int = 1) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        global spent
        began = time.thread_time()
        try:
            return function(*arguments, **options)
        finally:
            spent += sign * (time.thread_time() - began)

    return call


def total() -> float:
    threads = [each for each in threading.enumerate() if each.name in ("link", "beat")]
    return spent + sum(
        time.clock_gettime(time.pthread_getcpuclockid(t.ident or 0)) for t in threads
    )


def install() -> None:
    from outlast.run.link.client import ControlClient
    from outlast.train.watch import collectives

    def wrap(owner: type, name: str, around: Callable[..., Any]) -> None:
        # The collective itself is training's cost, not supervision's.
        original, outer = metered(getattr(owner, name), -1), metered(around)
        setattr(owner, name, lambda *arguments, **options: outer(original, *arguments, **options))

    record, marks = metered(ControlClient.record), {}

    def record_and_mark(client: ControlClient, event: Any) -> None:
        record(client, event)
        if client.assignment.rank == 0 and client.step in (FIRST_STEP, LAST_STEP):
            marks[client.step] = total()
            if client.step == LAST_STEP:
                per_step = (marks[LAST_STEP] - marks[FIRST_STEP]) / (LAST_STEP - FIRST_STEP)
                Path(os.environ["OUTLAST_METER"]).write_text(str(per_step))

    collectives._wrap, ControlClient.record, ControlClient.enter = (
        wrap,
        record_and_mark,
        metered(ControlClient.enter),
    )
    for name in ("begin_step", "end_step"):
        setattr(
            collectives.CollectiveTracker,
            name,
            metered(getattr(collectives.CollectiveTracker, name)),
        )


if "outlast.train.entry.supervised" in sys.orig_argv:
    install()
