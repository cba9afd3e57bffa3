"""Checks the simulator against real runs. It needs a quiet machine.

The costs measured in one drill must predict the ETTR of others, with other faults, within 3 points.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

parser = argparse.ArgumentParser("scripts/simulate-drill", description=__doc__)
parser.add_argument("folder", type=Path, help="where the runs go")
parser.add_argument("wrapper", nargs=argparse.REMAINDER, help="runs each drill, as taskset would")
options = parser.parse_args()
folder, wrapper = options.folder, options.wrapper
outlast = Path(sys.executable).with_name("outlast")
RUNS = {
    "calibration": [
        "train.steps=240",
        "faults=[{kind: kill, step: 80, rank: 1}, {kind: hang, step: 160, rank: 0}]",
    ],
    "one-lost-node": ["train.steps=400", "faults=[{kind: kill_node, step: 200, node: node1}]"],
    "disk-only": [
        "train.steps=200",
        "checkpoint.memory_every_steps=0",
        "checkpoint.every_steps=50",
        "faults=[{kind: hang, step: 90, rank: 1}, {kind: kill, step: 140, rank: 0}]",
    ],
}


def figures(*arguments):
    return json.loads(subprocess.check_output([outlast, *arguments, "--json"]))


worst = 0.0
print(f"{'run':16}{'measured':>10}{'predicted':>11}{'points off':>12}")
for name, overrides in RUNS.items():
    run = [outlast, "run", "drill", f"run.dir={folder / name}", "wandb.mode=disabled", *overrides]
    subprocess.run([*wrapper, *run], stdout=subprocess.DEVNULL, check=True)
    real = figures("report", folder / name)["ettr"]
    guess = figures("simulate", "drill", *overrides, "--costs-from", folder / "calibration")["ettr"]
    print(f"{name:16}{real:10.1%}{guess:11.1%}{100 * (guess - real):+12.1f}", flush=True)
    worst = max(worst, abs(guess - real))
sys.exit(worst > 0.03)
