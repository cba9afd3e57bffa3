"""Prints the tables in docs/benchmarks.md.

Usage: scripts/simulate-30b [TRACE]

TRACE is fault_trace.json from github.com/stepfun-ai/InfiniteHBD-Trace.
"""

import sys
from dataclasses import replace
from pathlib import Path
from statistics import fmean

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
    16_384: "cluster.nodes=2048 cluster.spares=16 cluster.min_nodes=1920 train.global_batch=16384",
}
# Long enough for 1,000 random failures, so that the seed hardly matters.
COLUMNS = {f"{mttf} days": Failures(mttf, 1024, days=1000 * mttf) for mttf in (0.33, 3.66)}
if sys.argv[1:]:
    COLUMNS["The trace"] = Failures(trace=Path(sys.argv[1]))

DISK_ONLY, NO_SHRINKING = "checkpoint.memory_every_steps=0", "cluster.min_nodes=null"
NO_SPARE_JOBS, NO_MOVING = "slurm.replenish=false", "slurm.options=[--nodes=129]"
# Their 90 s is taken to cover everything from noticing to training, with a node always at hand.
COREWEAVE = "snapshot=17 restart=90 nccl=0 load=0 ending=0 queue=0 startup=90"
ROWS = {
    "The recipe": ("", ""),
    "No checks for silent corruption": ("numerics.replay_every_steps=0", ""),
    "Restarts of 45 s": ("", "restart=45 nccl=0"),
    "Restarts of 170 s": ("", "restart=170 nccl=0"),
    "A 24-hour time limit": ("", "time_limit=86400"),
    "The same, with waits of 2 minutes": ("", "time_limit=86400 queue=120"),
    "Waits of 4 hours": ("", "queue=14400"),
    "2 spares": ("cluster.spares=2", ""),
    "2 spares, waits of 4 hours": ("cluster.spares=2", "queue=14400"),
    "4 spares": ("cluster.spares=4", ""),
    "No spares": ("cluster.spares=0", ""),
    "No spare jobs": (NO_SPARE_JOBS, ""),
    "No spare jobs or moves": (f"{NO_SPARE_JOBS} {NO_MOVING}", ""),
    "`write` 60 s": ("", "write=60"),
    "Disk only, `write` 60 s": (DISK_ONLY, "write=60"),
    "CoreWeave's costs": (f"{DISK_ONLY} {NO_SHRINKING}", COREWEAVE),
}
EVERY_JOB_WAITS = "queue=1800"


def simulate(gpus, failures, overrides="", costs=""):
    """Gives the run's ledger, and its goodput and share of paid time."""
    settings = load_settings("llama3-30b", f"{SIZES[gpus]} {overrides}".split())
    known = parse_costs([EVERY_JOB_WAITS, *costs.split()])
    scenario = plan_study(settings, find_card("h100"), known, failures).scenarios[AS_CONFIGURED]
    ledger = Ledger.of(replay(scenario), with_coverage=False)
    return ledger, policy_result("", ledger, first_intervals(scenario))


def downtime(ledger):
    seconds = [each.downtime_seconds for each in ledger.interruptions if not each.incident.planned]
    return sum(seconds) / len(seconds)


def cell(*results):
    goodput, paid = (fmean(each[name] for each in results) for name in ("goodput", "paid_share"))
    return f"{100 * goodput:.2f} ({100 * paid:.1f})"


print("| Goodput (productive share of paid time), % |", " | ".join(COLUMNS), "|")
print("|---" * (len(COLUMNS) + 1) + "|")
for name, row in ROWS.items():
    cells = (cell(simulate(1024, failures, *row)[1]) for failures in COLUMNS.values())
    print(f"| {name} |", " | ".join(cells), "|", flush=True)

goal = COLUMNS["0.33 days"]
ledger, result = simulate(1024, goal)
shares = (f"{name} {s / ledger.wall_seconds:.3%}" for name, s in ledger.seconds.items() if s)
print(f"\n1,024 GPUs at 0.33 d: {downtime(ledger):.0f} s down per failure;", ", ".join(shares))
print(f"ETTR {result['ettr']:.3%}, goodput {result['goodput']:.3%}")
by_seed = [simulate(1024, replace(goal, seed=seed))[1] for seed in range(1, 6)]
by_seed.sort(key=lambda each: each["goodput"])
print(f"Five seeds: {cell(*by_seed)}, from {cell(by_seed[0])} to {cell(by_seed[-1])}")
short = [simulate(1024, replace(goal, days=9, seed=seed))[1] for seed in range(1, 51)]
print(f"Fifty runs of the recipe's own nine days: {cell(*short)}")
for mttf in (0.33, 3.66):
    _, result = simulate(16_384, Failures(mttf, 1024, days=300 * mttf / 16))
    print(f"16,384 GPUs at {mttf} days per 1,024, over 300 failures: {cell(result)}", flush=True)
