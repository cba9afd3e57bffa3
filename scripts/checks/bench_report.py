"""Times report, status and watch on a generated journal, and the simulator."""

import argparse
import json
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from outlast.run.journal import events as ev
from outlast.run.journal.state import RunState
from outlast.run.journal.writing import Journal
from outlast.run.settings import load_settings
from outlast.run.system.processes import ProcessId

parser = argparse.ArgumentParser("scripts/bench-report", description=__doc__)
parser.add_argument("steps", nargs="?", type=int, default=1_000_000, help="in the long journal")
steps = parser.parse_args().steps


def write(run, steps):
    """Through the real writer: 128 nodes, and a failure that undoes 20 steps in every 5,000."""
    journal, draw = Journal(run / "journal", 1, RunState(), lambda event: None), random.Random(0)
    me, now, nodes = ProcessId.current(), time.time(), [f"gpu-{n:03d}" for n in range(132)]
    settings = load_settings("llama3-30b").model_dump(mode="json")
    journal.write(ev.Started(ev.VERSION, {}, me, settings, "", []), now)
    for node in nodes:
        journal.write(ev.NodeJoined(node, me), now)
    for attempt, first in enumerate(range(0, steps, 5000), 1):
        first, last = max(first - 20, 0), min(first + 5000, steps)
        pids = {node: list(range(8)) for node in nodes[:128]}
        journal.write(ev.Launched(attempt, 1024, pids, ""), now := now + 20)
        facts = "NVIDIA H100 80GB HBM3", "generated", 989e12, "datasheet", 197e9, 1024 * 8192
        journal.write(ev.Restored(attempt, first, "memory", *facts), now := now + 20)
        for step in range(first + 1, last + 1):
            loss, seconds = 1.8 + 9 / step**0.3 + draw.random() / 20, 3 + draw.random() / 10
            rest = (draw.random() / 100 for _ in range(4))
            journal.write(ev.Step(attempt, step, loss, seconds, *rest, 2**36), now := now + seconds)
        if last < steps:
            blame = 7, draw.choice(nodes[:128]), [], "restart", ["a line of a log " * 10] * 8, ""
            journal.write(ev.Incident(attempt, last + 1, now + 5, "crash", *blame), now := now + 6)
        journal.sync()
    journal.write(ev.Ended("finished", ""), now + 5)
    journal.close()


def measure(name, target, *command):
    began = time.monotonic()
    process = subprocess.Popen(command, stdout=subprocess.PIPE)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{name} failed")
    seconds, cpu = time.monotonic() - began, usage.ru_utime + usage.ru_stime
    print(
        f"{name:34}{seconds:9.2f}{cpu:8.2f}{usage.ru_maxrss * 1.024e-3:9.0f}  {target}", flush=True
    )
    return output, cpu


outlast = Path(sys.executable).with_name("outlast")
with tempfile.TemporaryDirectory() as folder:
    long, short, page = (Path(folder, name) for name in ("long", "short", "page.html"))
    for run, count in {long: steps, short: 10}.items():
        # Apart, since a child's peak memory starts from its parent's.
        writer = multiprocessing.get_context("fork").Process(target=write, args=(run, count))
        writer.start()
        writer.join()
    print(f"{'':34}{'seconds':>9}{'CPU s':>8}{'peak MB':>9}  target")
    parse = "import json, sys\nfor line in open(sys.argv[1]): json.loads(line)"
    segment = long / "journal/0001/events.jsonl"
    _, plain = measure("json.loads on each line", "", sys.executable, "-c", parse, segment)
    command = outlast, "report", long, "--json", "--html", page
    output, report = measure(f"report, {steps:,} steps", "10 s, 500 MB", *command)
    status, slow = measure(f"status, {steps:,} steps", "1 s", outlast, "status", long, "--json")
    _, quick = measure("status, 10 steps", "", outlast, "status", short, "--json")
    for run, count in {long: steps, short: 10}.items():
        command = outlast, "watch", run, "--once", "--no-wandb", "--state", folder
        if (
            f"finished at step {count:,}"
            not in measure(f"watch, {count:,} steps", "", *command)[0].decode()
        ):
            sys.exit("wrong alert")
    if not json.loads(output)["steps"] == json.loads(status)["step"] == steps:
        sys.exit("wrong answer")
    for days in ("3.66", "0.33"):
        command = outlast, "simulate", "llama3-30b", "cluster.nodes=2048", "--per-gpus", "1024"
        measure(f"simulate, 2,048 nodes, {days} days", "10 s", *command, "--mttf-days", days)
    print(f"page: {page.stat().st_size / 1e6:.2f} MB (target: 5 MB)")
    print(
        f"CPU ratios: report / json.loads {report / plain:.2f}; "
        f"status, long / short {slow / quick:.2f}"
    )
