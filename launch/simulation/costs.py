"""What each thing takes in a simulation, and where that figure came from."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields

from ...run.errors import UserError
from ...run.model.layout import Layout
from ...run.plan.cards import Card
from ...run.plan.saving import COPY_RATE, DISK_RATE
from ...run.plan.speed import step_time
from ...run.saving.host_memory import snapshot_bytes
from ...run.settings import Settings
from ..policy.limits import HangLimits

# Assumed bytes per second from a node to its buddy: 25 Gb/s Ethernet.
_BUDDY_RATE = 3e9

Sourced = dict[str, tuple[float, str]]
"""Seconds and their source, by the name of a cost."""


@dataclass(frozen=True)
class Costs:
    """Seconds. docs/simulation.md says what each covers."""

    step: float
    data: float
    evaluation: float
    snapshot: float
    buddy: float
    write: float
    load: float
    startup: float
    restart: float
    nccl: float
    notice: float
    notice_hang: float
    notice_silence: float
    ending: float
    queue: float
    operator: float
    repair: float
    """0 if an excluded node never comes back to its job."""
    time_limit: float
    """0 for none."""

    @classmethod
    def of(cls, sourced: Sourced) -> "Costs":
        return cls(**{name: seconds for name, (seconds, _) in sourced.items()})


NAMES = [each.name for each in fields(Costs)]


def parse_costs(assumptions: Sequence[str]) -> Sourced:
    given: Sourced = {}
    for assumption in assumptions:
        name, _, text = assumption.partition("=")
        if name not in NAMES:
            raise UserError(f"--assume {assumption}: the costs are {', '.join(NAMES)}")
        try:
            seconds = float(text)
        except ValueError:
            seconds = math.nan
        if not (1e-6 if name == "step" else 0) <= seconds <= 1e9:
            raise UserError(f"--assume {assumption}: should be seconds, such as {name}=30")
        given[name] = seconds, "given"
    return given


def settle_costs(settings: Settings, card: Card, known: Mapping[str, tuple[float, str]]) -> Sourced:
    """Fills in whatever was neither measured nor given."""
    step, how = known.get("step") or _estimated_step(settings, card)
    cluster, watchdog = settings.cluster, settings.watchdog
    rank_bytes = snapshot_bytes(settings, settings.ranks)
    node_bytes = rank_bytes * cluster.ranks_per_node
    write = known["write"][0] if "write" in known else node_bytes / DISK_RATE
    batches = settings.data.validation_sequences / settings.train.global_batch
    return {
        "step": (step, how),
        "data": (0.0, "assumed"),
        "evaluation": (step * max(batches, 1) / 3, "estimated: forward passes only"),
        "snapshot": (rank_bytes / COPY_RATE, f"estimated at {_rate(COPY_RATE)} per GPU, unhidden"),
        "buddy": (node_bytes / _BUDDY_RATE, f"estimated at {_rate(_BUDDY_RATE)} per node"),
        "write": (write, f"estimated at {_rate(DISK_RATE)} per node"),
        "load": (write, "assumed equal to write"),
        "startup": (300.0, "assumed"),
        "restart": (30.0, "assumed"),
        "nccl": (15 * math.sqrt(settings.ranks / 1024), "assumed: 15 s · √(GPUs / 1,024)"),
        "notice": (5.0, "assumed"),
        "notice_hang": (
            HangLimits(watchdog).seconds(["training"], 1, step),
            "the watchdog's limit",
        ),
        "notice_silence": (watchdog.node_seconds, "watchdog.node_seconds"),
        "ending": (write + 10, "assumed: write, and 10 s"),
        "queue": (120.0, "assumed"),
        "operator": (3600.0, "assumed"),
        "repair": (0.0, "assumed: never within a job"),
        "time_limit": _time_limit(settings),
        **known,
    }


def _time_limit(settings: Settings) -> tuple[float, str]:
    slurm = settings.slurm
    if slurm.time in (None, "UNLIMITED"):
        return 0.0, "none: slurm.time sets no limit"
    days, _, clock = str(slurm.time).rpartition("-")
    parts = clock.split(":")
    # Slurm reads a first number as hours after a count of days or in h:m:s, and else as minutes.
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    limit = int(days or 0) * 86_400 + sum(
        int(n) * unit for n, unit in zip(parts, units, strict=False)
    )
    return limit - min(slurm.save_seconds, limit / 2), "slurm.time, less slurm.save_seconds"


def _rate(bytes_per_second: float) -> str:
    return f"{bytes_per_second / 1e9:g} GB/s"


def _estimated_step(settings: Settings, card: Card) -> tuple[float, str]:
    estimate = step_time(settings, Layout.of(settings, settings.ranks), card)
    if estimate:
        return estimate.total, f"estimated for {card.name}"
    in_bf16 = settings.train.model_copy(update={"precision": "bf16"})
    seconds, how = _estimated_step(settings.model_copy(update={"train": in_bf16}), card)
    return seconds, f"{how} in bf16: it has no {settings.train.precision} peak"
