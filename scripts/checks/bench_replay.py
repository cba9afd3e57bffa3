"""Measures the share of a run's time that checks for silent corruption take, at `auto`.

With --false-alarms, it instead takes a long run on sound devices through kills, lost nodes,
resizes, a stop and bad data. No check may then find fault.
"""

import argparse
import random
import string
import sys
import tempfile
import warnings
from collections import Counter
from itertools import pairwise
from pathlib import Path
from statistics import median

from outlast.run.journal import events as ev
from outlast.run.schedule import TrainingSchedule
from support.runs import TINY, Run, faults, outlast
from support.shards import prepared

TARGET = 0.005

STEPS, STOP_AT = 2000, 1100
LONG_RUN = [
    *TINY,
    *("model.hidden=32", "model.ffn=64", "train.global_batch=12", "numerics.replay_every_steps=4"),
    *(f"train.steps={STEPS}", f"optimizer.schedule_steps={STEPS}"),
    *("cluster.nodes=3", "cluster.min_nodes=2", "recovery.revive_seconds=10"),
    *("checkpoint.memory_every_steps=3", "recovery.standby=false"),
    faults(
        {"kind": "kill", "step": 150, "rank": 0},
        {"kind": "kill", "step": 300, "rank": 1, "during": "check"},
        {"kind": "kill_node", "step": 450, "node": "node2"},
        # By now the run has been resumed, with a spare.
        {"kind": "kill_node", "step": 1500, "node": "node1"},
        {"kind": "kill", "step": 1750, "rank": 2, "during": "snapshot"},
    ),
]


def overhead(run: Run, config: str, overrides: list[str]) -> int:
    run.start(config, "train.steps=1000", *overrides).finish()
    device, steps = run.events(ev.Restored)[0].device, run.events(ev.Step)
    checks = run.events(ev.Checked)
    seconds = {
        trigger: [check.seconds for check in checks if check.trigger == trigger]
        for trigger in ("start", "interval", "spike", "end")
    }
    if not seconds["interval"]:
        sys.exit("the run was over before a check came due. Raise train.steps")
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


def false_alarms(run: Run, config: str, overrides: list[str]) -> int:
    settings = [*LONG_RUN, f"data.paths=[{_shard_with_garbage(run.path.parent)}]", *overrides]
    run.start(config, *settings).until_step(STOP_AT)
    outlast("stop", run.path)
    run.finish().start(config, *settings, "cluster.spares=1").finish()

    checks, incidents = run.events(ev.Checked), run.events(ev.Incident)
    sizes = [launch.ranks for launch in run.events(ev.Launched)]
    trained = {step.attempt for step in run.events(ev.Step)}
    resizes = [new - old for old, new in pairwise(sizes)]
    causes = Counter(incident.cause for incident in incidents if not incident.planned)
    spikes = {check.step + 1: check for check in checks if check.trigger == "spike"}
    verdicts = [spikes[step].evidence[-1] for step in _steps_with_garbage(run) if step in spikes]
    print(f"{run.status()['step']} steps, on {sizes} ranks in turn, through {dict(causes)}")
    print(f"{len(checks)} checks: {dict(Counter(check.trigger for check in checks))}")
    print(f"{len(verdicts)} spikes were in steps with garbage", *verdicts, sep="\n  ")
    bar = {
        "every check passed": {check.outcome for check in checks} == {"passed"},
        "checks were made all through": {*range(0, STEPS + 1, 4)} <= {c.step for c in checks},
        "nothing was rolled back": not run.events(ev.Rewound),
        "only the lost nodes were excluded": (
            [each.node for each in run.events(ev.NodeExcluded)] == ["node2", "node1"]
        ),
        "it had 3 kills, 2 lost nodes and no other failure": causes == {"crash": 3, "node_lost": 2},
        "it shrank and grew": min(resizes) < 0 < max(resizes),
        "it trained in every attempt": len(trained) == len(sizes),
        "it stopped and went on": [e.state for e in run.events(ev.Ended)]
        == ["stopped", "finished"],
        "the garbage's spikes were put down to the data": (
            bool(verdicts) and all("comes from the data" in text for text in verdicts)
        ),
    }
    for claim, holds in bar.items():
        print(f"{'met' if holds else 'MISSED':<7}{claim}")
    if not all(bar.values()):
        print(*(each for each in checks if each.outcome != "passed"), *incidents, sep="\n")
    return int(not all(bar.values()))


def _shard_with_garbage(folder: Path) -> str:
    """Writes about an epoch of easy text in lower case, with one stretch of random capitals."""
    dice = random.Random(0)
    words = ["the", "run", "goes", "on", "after", "each", "failure", "by", "itself"]
    texts = [" ".join(dice.choices(words, k=200)) for _ in range(400)]
    texts[200] += "".join(dice.choices(string.ascii_uppercase, k=100))
    return prepared(folder / "text", texts)


def _steps_with_garbage(run: Run) -> list[int]:
    with warnings.catch_warnings(action="ignore"):  # Megatron's, of libraries for GPUs
        from outlast.train.data.stream import Stream

    schedule = TrainingSchedule(run.directory.read_settings(), [])
    stream, capitals = Stream(schedule), set(string.ascii_uppercase.encode())
    return [
        step
        for step in range(1, schedule.last_step + 1)
        if any(capitals.intersection(stream.sample(index)) for index in schedule.samples(step))
    ]


def main() -> int:
    parser = argparse.ArgumentParser("scripts/bench-replay", description=__doc__)
    parser.add_argument("config", nargs="?", default="toy", metavar="CONFIG")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--false-alarms", action="store_true", help="make the long run")
    options = parser.parse_args()
    part = false_alarms if options.false_alarms else overhead
    with tempfile.TemporaryDirectory() as folder, Run(Path(folder, "run")) as run:
        return part(run, options.config, options.overrides)


if __name__ == "__main__":
    sys.exit(main())
