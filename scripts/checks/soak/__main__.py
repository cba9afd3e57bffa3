import argparse
import sys
import time
from pathlib import Path

from support.cluster import why_there_is_no_cluster

from .campaign import soak
from .plan import draw_plan
from .sites import hide_mounts
from .tables import print_tables


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


parser = argparse.ArgumentParser(
    "scripts/soak",
    description="Seeded chaos against real Megatron runs. See docs/soak.md.",
    formatter_class=argparse.ArgumentDefaultsHelpFormatter,
)
sites = ["slurm", "local"]
parser.add_argument("--sites", nargs="+", choices=sites, default=sites, help="taken in turn")
parser.add_argument("--seed", type=int, default=1, help="of the first run; the others count on")
parser.add_argument("--runs", type=positive, default=8, help="in all")
parser.add_argument("--faults", type=positive, default=30, help="planned for each run")
parser.add_argument("--at-once", type=positive, default=2, help="runs side by side")
parser.add_argument("--keep", type=Path, default="runs/soak", help="where runs that miss are kept")
asked = parser.parse_args()

if "slurm" in asked.sites and (reason := why_there_is_no_cluster()):
    parser.error(f"{reason}. Try --sites local.")
if not (mounts := hide_mounts()):
    print("No disk will be filled or stalled: mounting a small one needs root.")
plans = [
    draw_plan(asked.sites[n % len(asked.sites)], asked.seed + n, asked.faults, ["mounts"] * mounts)
    for n in range(asked.runs)
]
plans.sort(key=lambda plan: plan.site != "slurm")  # these take longest, and mostly wait
began = time.monotonic()
outcomes = soak(plans, asked.at_once, mounts, asked.keep)
print_tables(outcomes)
landed = sum(len(outcome.notes.hits) for outcome in outcomes)
missed = [outcome.plan.name for outcome in outcomes if not outcome.passed]
minutes = (time.monotonic() - began) / 60
planned = sum(len(plan.faults) + len(plan.corruption) for plan in plans)
print(f"{landed} of {planned} planned faults found a target, in {minutes:.1f} min.")
print(f"MISSED: {', '.join(missed)}" if missed else "Every run met the bar.")
sys.exit(bool(missed))
