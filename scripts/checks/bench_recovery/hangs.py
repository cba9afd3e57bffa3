"""How long after its limit each kind of hang is blamed, in a four-stage pipeline."""

import time
from pathlib import Path

from outlast.run.journal import events as ev
from support.runs import TINY, Run, faults

from .common import ENDLESS, stop, table, target

LIMIT = 3
CULPRITS = {"hang": 1, "freeze": 2, "spin": 0, "wrong_collective": 3, "cut_off": 2}


def measure(folder: Path) -> bool:
    rehearsed = [
        {"kind": kind, "rank": rank, "step": 5 * turn}
        for turn, (kind, rank) in enumerate(CULPRITS.items(), 1)
    ]
    layout = [*TINY, "model.layers=4", "cluster.ranks_per_node=4", "parallel.pipeline=4"]
    settings = [
        f"watchdog.hang_seconds={LIMIT}",
        "checkpoint.memory_every_steps=1",
        "recovery.standby=false",
    ]
    with Run(folder / "run") as run:
        run.start("toy", *ENDLESS, *layout, *settings, faults(*rehearsed))
        while len(run.events(ev.Incident)) < len(CULPRITS) and run.process.poll() is None:
            time.sleep(1)
        stop(run)
        pairs = zip(run.events(ev.FaultFired), run.events(ev.Incident), strict=True)
    rows = [(f.fault["kind"], f.fault["rank"], i.rank, i.t - f.t - LIMIT) for f, i in pairs]
    table(["Fault", "Rank", "Blamed", "Seconds past the limit"], rows)
    latest, right = max(row[3] for row in rows), all(row[1] == row[2] for row in rows)
    return target(
        f"the right rank, {latest:.1f} s past the limit at most (2)", right and latest <= 2
    )
