"""From a seed to a run's settings and its bursts of faults. Pure."""

import json
import random
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from .faults import KINDS
from .workloads import WORKLOADS, Workload

NODE_SECONDS = 8
_GUARDS = [
    *("cluster.nodes=2", "checkpoint.memory_every_steps=1", "checkpoint.every_steps=10"),
    *("watchdog.hang_seconds=8", f"watchdog.node_seconds={NODE_SECONDS}"),
    *("watchdog.startup_seconds=180", "watchdog.straggler_seconds=5", "watchdog.straggler_ratio=5"),
    *("recovery.revive_seconds=2", "slurm.poll_seconds=5", "slurm.save_seconds=20"),
    "health.poll_seconds=1",
    "numerics.replay_every_steps=5",
]
_STEPS_BETWEEN_BURSTS = 25
_STEPS_AFTER_CORRUPTION = 12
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
# They hit what all nodes share, and have bursts of their own at the end of a plan.
_OUTAGES = ("stall the disk", "flap ports on many nodes")
_FAULTS_PER_OUTAGE = 6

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
    workload: Workload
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
    def corruption(self) -> list[dict[str, object]]:
        """The `faults` setting, since nothing outside a rank can make its device err.

        It comes after the bursts: no check could find a node out that was killed before the next.
        """
        if self.workload.is_script:
            return []
        dice, step = random.Random(self.name), self.steps - _STEPS_AFTER_CORRUPTION
        rank = 0 if self.workload.may_shrink else dice.randrange(2)
        error = dice.choice(["bit", "small"])
        return [{"kind": "corrupt", "step": step, "rank": rank, "error": error}]

    @property
    def settings(self) -> list[str]:
        standby = f"recovery.standby={str(self.standby).lower()}"
        return [
            *self.workload.settings,
            *self.workload.cluster,
            *(each for each in _GUARDS if not (self.workload.is_script and "numerics." in each)),
            standby,
            f"faults={json.dumps(self.corruption)}",
            f"train.steps={self.steps}",
        ]


def draw_plan(site: str, seed: int, faults: int, available: Collection[str]) -> Plan:
    dice = random.Random(f"{site}-{seed}")
    kinds = [name for name, kind in KINDS.items() if kind.needs in ("", site, *available)]
    if seed % 5 == 0:  # a leak shows only in a process that lives through many restarts
        kinds = [name for name in kinds if name not in _END_AN_AGENT]
    outages = [name for name in kinds if name in _OUTAGES]
    kinds = [name for name in kinds if name not in _OUTAGES]
    in_outages = faults // _FAULTS_PER_OUTAGE
    drawn = _draw_bursts(dice, faults - in_outages, lambda: _draw_burst(dice, kinds))
    drawn += _draw_bursts(dice, in_outages, lambda: _draw_outage(dice, outages, kinds))
    bursts, step = [], _STEPS_BETWEEN_BURSTS
    for burst, gap in drawn:
        bursts.append(Burst(step, burst))
        step += _STEPS_BETWEEN_BURSTS + gap
        if burst[0].kind in _OUTAGES:  # training may go on all through it
            step += int(_STEPS_PER_SECOND * burst[0].seconds)
        elif not KINDS[burst[0].kind].halts:
            step += int(_STEPS_PER_SECOND * min(max(fault.seconds for fault in burst), 4))
    step += _STEPS_AFTER_CORRUPTION
    # Sites take turns, so each pair of seeds has one workload.
    return Plan(site, seed, WORKLOADS[seed // 2 % len(WORKLOADS)], seed % 3 == 0, bursts, step)


def _draw_bursts(
    dice: random.Random, faults: int, draw: Callable[[], list[Fault]]
) -> list[tuple[list[Fault], int]]:
    """Bursts with this many faults in all, each with some further steps to wait after it."""
    drawn = []
    while faults:
        burst = draw()[:faults]
        drawn.append((burst, dice.randrange(10)))
        faults -= len(burst)
    return drawn


def _draw_fault(dice: random.Random, options: list[str], moment: Moment = "training") -> Fault:
    kind = dice.choice(options)
    return Fault(kind, moment, dice.uniform(*KINDS[kind].seconds), dice.getrandbits(32))


def _draw_outage(dice: random.Random, outages: list[str], kinds: list[str]) -> list[Fault]:
    """By itself, or with a fault whose recovery it gets in the way of."""
    outage = _draw_fault(dice, outages)
    if dice.random() < 0.6:
        return [outage]
    return [outage, _draw_fault(dice, [name for name in kinds if KINDS[name].halts])]


def _draw_burst(dice: random.Random, kinds: list[str]) -> list[Fault]:
    fault = partial(_draw_fault, dice)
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
