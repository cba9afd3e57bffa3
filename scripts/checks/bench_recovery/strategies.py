"""Disk, memory and just-in-time recovery, on four nodes, through three kinds of failure.

Disk and memory have spares. Just in time has none: it writes the newest snapshot, ends, and is
started again at once, as a requeued job would be but with no wait in a queue. None has a standby,
so that they differ only in where the state comes from. Each gets the same wall time from its
first step.
"""

import os
import signal
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

from outlast.run.journal import events as ev
from support.runs import Run

from .common import ENDLESS, stop, table

WALL_SECONDS, FAILS_AFTER_STEP = 50, 50
RARELY = "checkpoint.every_steps=1000000"
STRATEGIES = {
    "disk, every 30 steps": [
        "cluster.spares=2",
        "checkpoint.memory_every_steps=0",
        "checkpoint.every_steps=30",
    ],
    "memory, every step": ["cluster.spares=2", "checkpoint.memory_every_steps=1", RARELY],
    "just in time": ["cluster.spares=0", "checkpoint.memory_every_steps=1", RARELY],
}
FAILURES = {
    "single": [["node1"]],
    "concurrent": [["node1", "node3"]],
    "cascading": [["node1"], ["node3"]],
}
SETTINGS = [*ENDLESS, "cluster.nodes=4", "recovery.standby=false"]


def poll(run: Run, command: list[str], condition: Callable[[], object]) -> None:
    while not condition():
        if run.process.poll() is not None:
            run.start(*command)
        time.sleep(0.2)


def one_run(path: Path, strategy: list[str], waves: list[list[str]]) -> list[object]:
    command = ["toy", *SETTINGS, *strategy]
    with Run(path) as run:
        run.start(*command)
        poll(run, command, lambda: len(run.events(ev.Step)) >= FAILS_AFTER_STEP)
        calm, failed = run.events(ev.Step)[10:], time.time()
        for wave, nodes in enumerate(waves, 1):
            # A later wave strikes while the ranks of the next attempt are restoring.
            poll(run, command, lambda wave=wave: len(run.events(ev.Launched)) >= wave)
            for pid in [run.agent_pid(node) for node in nodes]:
                os.kill(pid, signal.SIGKILL)
        deadline = run.events(ev.Step)[0].t + WALL_SECONDS
        poll(
            run,
            command,
            lambda: time.time() > deadline and run.events(ev.Step)[-1].attempt > len(waves),
        )
        stop(run)
        kept = [step["loss"] for step in run.steps() if step["ended_at"] < deadline]
        lost = sum(incident["steps_lost"] for incident in run.report()["incidents"])
        stepped = next(step.t for step in run.events(ev.Step) if step.attempt > len(waves))
        restoring = run.events(ev.Restored)[-1].t - run.events(ev.Launched)[-1].t
    step_ms = 1000 * (calm[-1].t - calm[0].t) / (len(calm) - 1)
    return [step_ms, restoring, stepped - failed, lost, len(kept), fmean(kept[-10:])]


def measure(folder: Path) -> bool:
    heading = [
        "Failure",
        "Strategy",
        "Calm step, ms",
        "Set-up and restore, s",
        "Failure to next step, s",
    ]
    heading += ["Steps lost", f"Steps in {WALL_SECONDS} s", "Loss then"]
    table(
        heading,
        (
            [failure, name, *one_run(folder / f"{failure}-{name.split()[0]}", strategy, waves)]
            for failure, waves in FAILURES.items()
            for name, strategy in STRATEGIES.items()
        ),
    )
    return True  # a comparison, with no target
