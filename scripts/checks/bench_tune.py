"""Whether `outlast tune` on four CPU ranks picks the layout that separate runs find fastest.

It starts from a poor layout. Each layout that it has timed is then trained by `outlast run`, in
turn, several times. The pick passes if it is behind the best by no more than those runs' spread.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from outlast.run.tuning.record import WARM_UP_STEPS
from outlast.run.tuning.standings import LEAST_GAIN
from support.runs import OUTLAST, Run

SETTINGS = [
    *("cluster.ranks_per_node=4", "train.device=cpu", "parallel.tensor=2", "parallel.pipeline=2"),
    *("recovery.standby=false", "checkpoint.memory_every_steps=0"),
]


def run_seconds(folder: Path, changes: dict[str, object], steps: int) -> float:
    overrides = [f"{key}={value}" for key, value in changes.items()]
    with Run(folder) as run:
        run.start("toy", *SETTINGS, *overrides, f"train.steps={WARM_UP_STEPS + steps}").finish()
        return median(step["seconds"] for step in run.steps()[WARM_UP_STEPS:])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layouts", type=int, default=3, help="besides the poor one")
    parser.add_argument("--runs", type=int, default=3, help="of each layout")
    parser.add_argument("--steps", type=int, default=12)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        command = [OUTLAST, "tune", "toy", *SETTINGS, f"--output={folder / 'tune'}", "--json"]
        command += ["--choices=none", f"--layouts={options.layouts}", f"--steps={options.steps}"]
        result = json.loads(subprocess.check_output(command))
        rows = [row for row in result["candidates"] if row["outcome"] == "timed"]
        runs: dict[str, list[float]] = {row["layout"]: [] for row in rows}
        for turn in range(options.runs):
            for number, row in enumerate(rows):
                seconds = run_seconds(folder / f"{turn}-{number}", row["changes"], options.steps)
                runs[row["layout"]].append(seconds)

    best = min(runs, key=lambda layout: median(runs[layout]))

    def is_within_noise(layout: str) -> bool:
        spreads = (max(runs[each]) - min(runs[each]) for each in (layout, best))
        behind = median(runs[layout]) - median(runs[best])
        return behind <= max(LEAST_GAIN * median(runs[best]), *spreads)

    print(f"Measured on {result['device']}, in ms per step")
    for row in rows:
        own = ", ".join(f"{1000 * seconds:.0f}" for seconds in runs[row["layout"]])
        verdict = "within noise of the best" if is_within_noise(row["layout"]) else "slower"
        print(f"{row['layout']}: tune {1000 * row['step_seconds']:.0f}; runs {own}; {verdict}")
    picked = next(row["layout"] for row in rows if row["changes"] == result["fastest"])
    print(f"tune picked {picked}, and the separate runs {best}")
    if all(map(is_within_noise, runs)):
        print("INCONCLUSIVE: the noise hides every difference. Use a quieter machine.")
        return 1
    print("PASS" if is_within_noise(picked) else "FAIL")
    return int(not is_within_noise(picked))


if __name__ == "__main__":
    sys.exit(main())
