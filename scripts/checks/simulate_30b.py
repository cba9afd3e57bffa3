"""Prints the tables in docs/benchmarks.md.

Usage: scripts/simulate-30b [TRACE]

TRACE is fault_trace.json from github.com/stepfun-ai/InfiniteHBD-Trace.
"""

import sys
from pathlib import Path

from outlast.launch.simulation.costs import parse_costs
from outlast.launch.simulation.replay import replay
from outlast.launch.simulation.study import AS_CONFIGURED, Failures, first_intervals, plan_study
from outlast.report.ledger import Ledger
from outlast.report.summary.policies import policy_result
from outlast.run.plan.cards import find_card
from outlast.run.settings import load_settings

# The larger job is the recipe sixteen times over.
SIZES = {
    1024: "",
    16_384: "cluster.nodes=2048 cluster.spares=64 cluster.min_nodes=1920 train.global_batch=16384",
}
# Long enough for at least 1,000 random failures, so that the seed hardly matters.
COLUMNS = {
    (gpus, f"{mttf} d"): Failures(mttf, 1024, days=max(1000 * mttf * 1024 / gpus, 90))
    for gpus in SIZES
    for mttf in (0.33, 3.66)
}
if sys.argv[1:]:
    COLUMNS |= {(gpus, "trace"): Failures(trace=Path(sys.argv[1])) for gpus in SIZES}
COLUMNS = dict(sorted(COLUMNS.items()))

DISK_ONLY, NO_SHRINKING = "checkpoint.memory_every_steps=0", "cluster.min_nodes=null"
# Their 90 s is taken to cover everything from noticing to training, with a node always at hand.
COREWEAVE = "snapshot=17 restart=90 nccl=0 load=0 ending=0 queue=0 startup=90"
ROWS = {
    "The recipe": ("", ""),
    "Disk only": (DISK_ONLY, ""),
    "`write` 60 s": ("", "write=60"),
    "Disk only, `write` 60 s": (DISK_ONLY, "write=60"),
    "No shrinking": (NO_SHRINKING, ""),
    "No spares or shrinking": (f"{NO_SHRINKING} cluster.spares=0", ""),
    "Nodes repaired in a day": ("", "repair=86400"),
    "`nccl` 120 s": ("", "nccl=120"),
    "`nccl` 600 s": ("", "nccl=600"),
    "24 h limit, 2 min queue": ("", "time_limit=86400"),
    "24 h limit, 30 min queue": ("", "time_limit=86400 queue=1800"),
    "CoreWeave's costs": (f"{DISK_ONLY} {NO_SHRINKING}", COREWEAVE),
}


def simulate(gpus, failures, overrides="", costs=""):
    settings = load_settings("llama3-30b", f"{SIZES[gpus]} {overrides}".split())
    study = plan_study(settings, find_card("h100"), parse_costs(costs.split()), failures)
    scenario = study.scenarios[AS_CONFIGURED]
    ledger = Ledger.of(replay(scenario))
    return ledger, policy_result("", ledger, first_intervals(scenario))


def downtime(ledger):
    seconds = [each.downtime_seconds for each in ledger.interruptions if not each.incident.planned]
    return sum(seconds) / len(seconds)


print("| ETTR (goodput), % |", " | ".join(f"{gpus:,} GPUs, {name}" for gpus, name in COLUMNS), "|")
print("|---" * (len(COLUMNS) + 1) + "|")
for name, row in ROWS.items():
    results = (simulate(gpus, failures, *row)[1] for (gpus, _), failures in COLUMNS.items())
    cells = (f"{100 * each['ettr']:.2f} ({100 * each['goodput']:.1f})" for each in results)
    print(f"| {name} |", " | ".join(cells), "|", flush=True)

goal = COLUMNS[1024, "0.33 d"]
ledger, _ = simulate(1024, goal)
shares = (f"{name} {s / ledger.wall_seconds:.3%}" for name, s in ledger.seconds.items() if s)
print(f"\n1,024 GPUs at 0.33 d: {downtime(ledger):.0f} s down per failure;", ", ".join(shares))
low, high = 0.0, 300.0
while high - low > 0.5:
    middle = (low + high) / 2
    ledger, result = simulate(1024, goal, costs=f"restart={middle} nccl=0")
    low, high = (middle, high) if result["ettr"] >= 0.995 else (low, middle)
print(f"99.5% breaks at {downtime(ledger):.0f} s down per failure: restart + nccl = {low:.0f} s")
