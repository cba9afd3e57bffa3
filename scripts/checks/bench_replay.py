"""Measures the share of a run's time that checks for silent corruption take, at `auto`."""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import median

from outlast.run.journal import events as ev
from support.runs import Run

TARGET = 0.005


def main() -> int:
    parser = argparse.ArgumentParser("scripts/bench-replay", description=__doc__)
    parser.add_argument("config", nargs="?", default="toy", metavar="CONFIG")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Run(Path(folder, "run")) as run:
        run.start(options.config, "train.steps=1000", *options.overrides).finish()
        device, steps = run.events(ev.Restored)[0].device, run.events(ev.Step)
        checks = run.events(ev.Checked)
    seconds = {
        trigger: [check.seconds for check in checks if check.trigger == trigger]
        for trigger in ("start", "interval", "spike", "end")
    }
    if not seconds["interval"]:
        parser.error("the run was over before a check came due. Raise train.steps")
    training = sum(step.seconds for step in steps)
    print(f"{len(steps)} steps on {device}, of {median(s.seconds for s in steps) * 1e3:.1f} ms")
    for trigger, each in seconds.items():
        if each:
            share = sum(each) / training
            print(f"{trigger:<9} {len(each):>4} of {median(each) * 1e3:7.1f} ms {share:8.2%}")
    share = sum(seconds["interval"] + seconds["spike"]) / training
    alarms = sum(check.outcome != "passed" for check in checks)
    print(f"Between the start and the end: {share:.2%}, target {TARGET:.1%}; {alarms} alarms")
    return int(share >= TARGET or alarms > 0)


if __name__ == "__main__":
    sys.exit(main())
