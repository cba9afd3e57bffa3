import argparse
import contextlib
import json
import os
import signal
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median, quantiles

import psutil
import torch
from bench_recovery.common import table, target

from outlast.run.journal import events as ev
from support.runs import Run

from .job import KILLED_EVERY

JOB = Path(__file__).with_name("job.py")
WINDOW, ROUNDS, WARM_UP_ROUNDS, KILLS = 2, 9, 2, 3
METHODS = {
    "copy": "A plain copy into memory that is kept",
    "memory": "Outlast, a snapshot",
    "async_save": "`async_save`",
    "disk": "Outlast, a snapshot and a checkpoint",
    "tuned": "`async_save`, tuned",
}
# Outlast's intervals fall on the first turn and the middle one.
TURNS = ["disk", "none", "copy", "async_save", "memory", "none", "tuned", "none"]
NEVER = 1_000_000


def records(folder: Path, key: str) -> list[dict]:
    file = folder / "records"
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return [record for record in map(json.loads, lines) if key in record]


def start(run: Run, ranks: int, script: list[object], *settings: str) -> None:
    run.start(f"cluster.nodes={ranks}", "checkpoint.keep=1", *settings, script=[JOB, *script])


def quartiles(values: list[float]) -> str:
    lower, _, upper = quantiles(values)
    return f"{lower:.3f} to {upper:.3f}"


def saving(folder: Path, gigabytes: float, ranks: int) -> bool:
    period = WINDOW * len(TURNS)
    intervals = [f"checkpoint.every_steps={period}", f"checkpoint.memory_every_steps={period // 2}"]
    with Run(folder / "run") as run:
        script = ["saves", folder, gigabytes, ROUNDS, WINDOW, *TURNS]
        start(run, ranks, script, *intervals, "recovery.standby=false")
        run.until(lambda: records(folder, "waiting"))
        # The first step of Outlast's own turns, and no other, must have been saved.
        snapshots = [step.step for step in run.events(ev.Step) if step.snapshot]
        assert snapshots == list(range(period // 2, period * ROUNDS, period // 2)), snapshots
        assert [each.step for each in run.events(ev.Saved)] == snapshots[1::2]
    timed = records(folder, "method")
    rounds = [timed[at : at + len(TURNS)] for at in range(0, len(timed), len(TURNS))]
    lost, in_call, calm = {name: [] for name in METHODS}, {name: [] for name in METHODS}, []
    for turns in rounds[WARM_UP_ROUNDS:]:
        calm.append(median(turn["seconds"] for turn in turns if turn["method"] == "none"))
        for turn in turns:
            if turn["method"] in METHODS:
                lost[turn["method"]].append(turn["seconds"] - calm[-1])
                in_call[turn["method"]].append(turn["in_call"])
    lost["copy"] = in_call["copy"]  # it leaves nothing behind, so the steps would only add noise
    cost = {name: median(each) for name, each in lost.items()}
    print(f"{timed[0]['bytes'] / 1e9:.2f} GB of state, steps of {median(calm) / WINDOW:.3f} s\n")
    table(
        [f"Seconds, median of {len(calm)}", "In the call", "Lost in all", "Its quartiles"],
        [
            [label, median(in_call[name]), cost[name], quartiles(lost[name])]
            for name, label in METHODS.items()
        ],
    )
    print(f"a checkpoint costs {cost['disk'] / cost['tuned']:.2g} times the tuned async_save")
    ours = {"a checkpoint": ("disk", "async_save", 1), "a snapshot": ("memory", "copy", 1.5)}
    met = [
        target(
            f"{what} costs {cost[name] / cost[other]:.2g} times {other} ({most})",
            cost[name] <= most * cost[other],
        )
        for what, (name, other, most) in ours.items()
    ]
    return all(met)


def warm_standbys(run: Run) -> int:
    """A waiting rank opens its store once its imports are done."""
    training, count = run.rank_pids(), 0
    for process in run.processes():
        with contextlib.suppress(psutil.Error):
            if "outlast.train.entry.script" in process.cmdline() and process.pid not in training:
                count += bool(process.net_connections("tcp"))
    return count


def time_kills(run: Run, folder: Path, standbys: int) -> list[list[float]]:
    """Gives the seconds of each restart's phases, and their total."""
    times = []
    for kill in range(1, KILLS + 1):
        waiting = run.until(lambda kill=kill: records(folder, "waiting")[kill - 1 :])
        run.until(lambda: not standbys or warm_standbys(run) >= standbys)
        killed = time.time()
        os.kill(waiting[0]["waiting"], signal.SIGKILL)
        (resumed,) = run.until(lambda kill=kill: records(folder, "times")[kill:])
        assert resumed["restored_step"] == kill * KILLED_EVERY, resumed
        moments = [killed, *resumed["times"]]
        times.append([*(end - began for began, end in pairwise(moments)), moments[-1] - killed])
    return times


def restart(folder: Path, gigabytes: float, ranks: int) -> bool:
    ours, theirs = folder / "outlast", folder / "torchrun"
    ours.mkdir()
    theirs.mkdir()
    with Run(ours / "run") as run:
        intervals = [f"checkpoint.memory_every_steps={KILLED_EVERY}"]
        start(
            run, ranks, ["outlast", ours, gigabytes], *intervals, f"checkpoint.every_steps={NEVER}"
        )
        times = {"Outlast": time_kills(run, ours, standbys=ranks)}
    with Run(theirs / "run") as run:
        options = [f"--nproc-per-node={ranks}", "--max-restarts=9", "--monitor-interval=0.1"]
        options += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        command = [sys.executable, "-m", "torch.distributed.run", *options]
        # With one store for all attempts, restarted ranks may read each other's old addresses.
        variables = {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        run.spawn([*command, JOB, "torchrun", theirs, gigabytes], variables)
        times["`torchrun --max-restarts`"] = time_kills(run, theirs, standbys=0)
    phases = ["Notice, start, import", "Build", "Restore", "First step", "Total"]
    table(
        ["Seconds, median", *phases, "Each total"],
        [
            [name, *map(median, zip(*each, strict=True)), ", ".join(f"{t[-1]:.2f}" for t in each)]
            for name, each in times.items()
        ],
    )
    fast, slow = (median(each[-1] for each in kills) for kills in times.values())
    return target(f"{slow / fast:.1f} times as fast as torchrun (3)", slow >= 3 * fast)


PARTS = {"saving": saving, "restart": restart}
parser = argparse.ArgumentParser("bench-tracker", description=sys.modules[__package__].__doc__)
parser.add_argument("--only", choices=PARTS)
parser.add_argument("--gigabytes", type=float, default=1.0, help="of weights and Adam's moments")
parser.add_argument("--ranks", type=int, default=1, help="one on each simulated node")
arguments = parser.parse_args()
if not arguments.gigabytes > 0 or arguments.ranks < 1:
    parser.error("--gigabytes and --ranks must be above 0")
signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the runs are ended too
hardware = f"{len(os.sched_getaffinity(0))} CPU cores"
if torch.cuda.is_available():
    hardware += f" and {torch.cuda.get_device_name()}"
print(f"Measured on {hardware}, with --ranks {arguments.ranks}.")
met = []
for name in [arguments.only] if arguments.only else PARTS:
    print(f"\n## {name}\n", flush=True)
    with tempfile.TemporaryDirectory(prefix="outlast-bench-") as folder:
        met.append(PARTS[name](Path(folder), arguments.gigabytes, arguments.ranks))
sys.exit(0 if all(met) else 1)
