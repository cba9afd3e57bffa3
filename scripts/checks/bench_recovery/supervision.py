"""The CPU that being supervised costs a rank, and that an agent takes.

Two whole runs differ by more than a millisecond a step from noise alone. So one supervised
Megatron run is timed from inside: its link's threads by the kernel's clocks, and the main
thread's calls into the link and the traffic counters by wrapping them.
"""

import json
import time
from pathlib import Path

import psutil

from outlast.run.journal import events as ev
from support.runs import Run

from .common import ENDLESS, stop, table, target

SECONDS = 15
METER = Path(__file__).with_name("meter")


def cpu_seconds(pid: int) -> float:
    return sum(psutil.Process(pid).cpu_times()[:2])


def one_run(path: Path, *settings: str) -> tuple[float, float, float, float]:
    readings = path.with_suffix(".json")
    environment = {"PYTHONPATH": str(METER), "OUTLAST_METER": str(readings)}
    with Run(path) as run:
        run.start(
            "toy",
            *ENDLESS,
            "cluster.nodes=2",
            "recovery.standby=false",
            "recovery.fork_ranks=false",  # the meter is installed as a rank's interpreter starts
            *settings,
            environment=environment,
        )
        run.until_step(30)
        pids = run.agent_pid("node0"), run.process.pid
        before, first = [cpu_seconds(pid) for pid in pids], run.events(ev.Step)[-1].step
        time.sleep(SECONDS)
        agent, supervisor = (
            (cpu_seconds(p) - b) / SECONDS for p, b in zip(pids, before, strict=True)
        )
        rate = (run.events(ev.Step)[-1].step - first) / SECONDS
        run.until(readings.exists)
        stop(run)
    return rate, 1000 * json.loads(readings.read_text()), 100 * agent, 100 * supervisor


def measure(folder: Path) -> bool:
    usual = one_run(folder / "usual", "checkpoint.every_steps=auto")
    eager = one_run(
        folder / "eager", "checkpoint.every_steps=auto", "checkpoint.memory_every_steps=1"
    )
    table(
        [
            "toy on two nodes",
            "Steps a second",
            "Rank, ms a step",
            "Agent, % of a core",
            "Supervisor, %",
        ],
        [["`auto` intervals", *usual], ["A snapshot and buddy copy every step", *eager]],
    )
    return all(
        [
            target(f"a rank pays {usual[1]:.2f} ms a step (1)", usual[1] < 1),
            target(f"an agent takes {usual[2]:.2f}% of a core (2)", usual[2] < 2),
        ]
    )
