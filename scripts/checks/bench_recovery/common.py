import contextlib
import itertools
from collections.abc import Iterable, Sequence

import psutil

from support.runs import Run, outlast

ENDLESS = ["train.steps=1000000", "train.device=cpu"]


def table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in itertools.chain([heading, ["---"] * len(heading)], rows):
        cells = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row)
        print(f"| {' | '.join(cells)} |", flush=True)
    print()


def target(what: str, met: bool) -> bool:
    print(f"{'met' if met else 'MISSED'}: {what}", flush=True)
    return met


def stop(run: Run) -> None:
    outlast("stop", run.path)
    run.finish()


def warm_standbys(run: Run) -> int:
    """A waiting rank opens its store once its imports are done. There is one rank per node."""
    training, count = run.rank_pids(), 0
    for process in run.processes():
        with contextlib.suppress(psutil.Error):
            is_rank = process.name() == "outlast-rank" and process.pid not in training
            count += is_rank and bool(process.net_connections("tcp"))
    return count
