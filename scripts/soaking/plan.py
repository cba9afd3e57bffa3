"""From a seed to a run's settings and its bursts of faults. Pure."""

import random
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal

from support.runs import TINY

from .faults import KINDS

NODE_SECONDS = 8
COURSE = [*TINY, "train.device=cpu", "cluster.nodes=2"]
_GUARDS = [
    *("cluster.spares=1", "checkpoint.memory_every_steps=1", "checkpoint.every_steps=10"),
    *("watchdog.hang_seconds=8", f"watchdog.node_seconds={NODE_SECONDS}"),
    *("watchdog.startup_seconds=180", "watchdog.straggler_seconds=5", "watchdog.straggler_ratio=5"),
    *("recovery.revive_seconds=2", "slurm.poll_seconds=5", "slurm.save_seconds=20"),
]
_STEPS_BETWEEN_BURSTS = 25
# About how many pass during a fault that does not halt the run.
_STEPS_PER_SECOND = 15
# A rank that is stopped while it starts is waited for as long as a slow import would be.
_TRAINING_ONLY = ("stop a rank",)
_END_AN_AGENT = (
    "kill an agent",
    "stop an agent",
    "kill a node",
    "kill the supervisor",
    "cut a link",
)
_FILL = "fill the disk"

Moment = Literal["training", "recovering", "restoring"]


@dataclass(frozen=True)
class Fault:
    kind: str
    moment: Moment
    """`recovering`: before the next attempt is launched. `restoring`: just after."""
    seconds: float
    seed: int


@dataclass(frozen=True)
class Burst:
    step: int
    faults: list[Fault]


@dataclass(frozen=True)
class Plan:
    site: str
    seed: int
    standby: bool
    bursts: list[Burst]
    steps: int

    @property
    def name(self) -> str:
        return f"{self.site}-{self.seed}"

    @property
    def faults(self) -> list[Fault]:
        return [fault for burst in self.bursts for fault in burst.faults]

    @property
    def settings(self) -> list[str]:
        standby = f"recovery.standby={str(self.standby).lower()}"
        return [*COURSE, *_GUARDS, standby, f"train.steps={self.steps}"]


def draw_plan(site: str, seed: int, faults: int, available: Collection[str]) -> Plan:
    dice = random.Random(f"{site}-{seed}")
    kinds = [name for name, kind in KINDS.items() if kind.needs in ("", site, *available)]
    if seed % 5 == 0:  # a leak shows only in a process that lives through many restarts
        kinds = [name for name in kinds if name not in _END_AN_AGENT]
    standby, bursts, step = seed % 3 == 0, [], _STEPS_BETWEEN_BURSTS
    while faults:
        burst = _draw_burst(dice, kinds)[:faults]
        bursts.append(Burst(step, burst))
        faults -= len(burst)
        step += _STEPS_BETWEEN_BURSTS + dice.randrange(10)
        if not KINDS[burst[0].kind].halts:
            step += int(_STEPS_PER_SECOND * min(max(fault.seconds for fault in burst), 4))
    return Plan(site, seed, standby, bursts, step)


def _draw_burst(dice: random.Random, kinds: list[str]) -> list[Fault]:
    def fault(options: list[str], moment: Moment = "training") -> Fault:
        kind = dice.choice(options)
        return Fault(kind, moment, dice.uniform(*KINDS[kind].seconds), dice.getrandbits(32))

    shape = dice.random()
    if shape < 0.25:
        return [fault(kinds)]
    halting = [name for name in kinds if KINDS[name].halts]
    burst = [fault(halting), *(fault(kinds) for _ in range(dice.randint(shape < 0.45, 2)))]
    if _FILL in kinds and dice.random() < 0.2:  # long enough to meet the whole recovery
        burst.append(replace(fault([_FILL]), seconds=dice.uniform(10, 30)))
    if shape < 0.45:
        return burst
    later = [name for name in kinds if name not in _TRAINING_ONLY]
    rankless = [name for name in later if "a rank" not in name]
    if any(each.kind == "kill the supervisor" for each in burst):  # it will resume from disk
        burst.append(fault(["damage a checkpoint"], "recovering"))
    burst += [fault(rankless, "recovering") for _ in range(dice.randint(1, 2))]
    # Damage between a checkpoint's verification and its loading cannot be caught.
    later.remove("damage a checkpoint")
    return burst + [fault(later, "restoring") for _ in range(dice.randint(0, 1))]
