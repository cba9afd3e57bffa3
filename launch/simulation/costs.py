"""What each thing takes in a simulation: as given, as measured in a run, or else estimated."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from statistics import fmean

from ...run.errors import UserError
from ...run.journal import events as ev
from ...run.journal.state import RunState
from ...run.model.layout import Layout
from ...run.plan.cards import Card
from ...run.plan.measured import Measured
from ...run.plan.saving import COPY_RATE, DISK_RATE
from ...run.plan.speed import step_time
from ...run.saving.host_memory import snapshot_bytes
from ...run.schedule.data import validation_ahead
from ...run.schedule.validation_cost import STEPS_PER_BATCH
from ...run.settings import Settings
from ..policy.limits import HangLimits

# Assumed bytes per second from a node to its buddy: 25 Gb/s Ethernet.
_BUDDY_RATE = 3e9

SourcedCosts = dict[str, tuple[float, str]]
"""Seconds and their source, by the name of a cost."""


@dataclass(frozen=True)
class Costs:
    """The seconds that each thing takes. docs/simulation.md says what each covers."""

    step: float
    data: float
    evaluation: float
    check: float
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
    def of(cls, sourced: SourcedCosts) -> "Costs":
        return cls(**{name: seconds for name, (seconds, _) in sourced.items()})


NAMES = [each.name for each in fields(Costs)]


def parse_costs(assumptions: Sequence[str]) -> SourcedCosts:
    """Reads the values of `--assume`, such as "restart=30"."""
    given: SourcedCosts = {}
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


def step_costs(settings: Settings, measured: Measured) -> SourcedCosts:
    """Gives the step's time from a tuning or a run, measured or else scaled to these settings."""
    step = measured.timing(settings, Layout.of(settings, settings.ranks))
    return {"step": (step.seconds, step.method), "data": (0.0, "part of the step")}


def settle_costs(
    settings: Settings, card: Card, known: Mapping[str, tuple[float, str]]
) -> SourcedCosts:
    """Fills in whatever was neither measured nor given."""
    step, how = known.get("step") or _estimated_step(settings, card)
    cluster, watchdog = settings.cluster, settings.watchdog
    rank_bytes = snapshot_bytes(settings, settings.ranks)
    node_bytes = rank_bytes * cluster.ranks_per_node
    write = known["write"][0] if "write" in known else node_bytes / DISK_RATE
    micro_batches = Layout.of(settings, settings.ranks).micro_batches
    return {
        "step": (step, how),
        "data": (0.0, "assumed"),
        "evaluation": _evaluation(settings, step),
        "check": (step / micro_batches, "estimated: one micro-batch"),
        "snapshot": (rank_bytes / COPY_RATE, f"estimated at {_rate(COPY_RATE)} per GPU, unhidden"),
        "buddy": (node_bytes / _BUDDY_RATE, f"estimated at {_rate(_BUDDY_RATE)} per node"),
        "write": (write, f"estimated at {_rate(DISK_RATE)} per node"),
        "load": (write, "assumed equal to write"),
        "startup": (300.0, "assumed"),
        "restart": (65.0, "assumed"),
        "nccl": (25 * math.sqrt(settings.ranks / 1024), "assumed: 25 s · √(GPUs / 1,024)"),
        "notice": (5.0, "assumed"),
        "notice_hang": (
            HangLimits(lambda: watchdog).seconds(["training"], 1, step),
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


def _evaluation(settings: Settings, step: float) -> tuple[float, str]:
    found = validation_ahead(settings, RunState())
    if found and found.times:
        return step * found.steps, "estimated: forward passes over each held-out set"
    batches = math.ceil(settings.data.validation_sequences / settings.train.global_batch)
    return step * batches * STEPS_PER_BATCH, "estimated: forward passes, of one sampled source"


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


def measure_costs(events: Iterable[ev.AnyEvent], run: str) -> SourcedCosts:
    """Gives the costs that a real run's journal shows, and leaves out those that never arose.

    Each is a mean, since it is totals that decide an ETTR.
    """
    meter = _CostMeter()
    for event in events:
        meter.apply(event)
    means = {name: fmean(values) for name, values in meter.samples.items()}
    if means.get("step", 0) <= 0:
        raise UserError(f"{run} has no two steps in a row to measure by")
    means["snapshot"] = meter.blocked / max(meter.snapshots, len(meter.samples["write"]), 1)
    # These were timed to the end of the first step, whose warm-up is thus part of them.
    for name in means.keys() & {"startup", "restart", "from_disk"}:
        means[name] -= means["step"]
    if (from_disk := means.pop("from_disk", None)) is not None:
        means["load"] = from_disk - means.setdefault("restart", from_disk)
    costs = {name: (max(seconds, 0.0), f"measured in {run}") for name, seconds in means.items()}
    if "restart" in costs:
        costs["nccl"] = 0.0, "part of the measured restart"
    return costs


class _CostMeter:
    """Collects samples of each cost from a journal's events."""

    def __init__(self) -> None:
        self.samples: dict[str, list[float]] = defaultdict(list)
        self.blocked = 0.0
        """The seconds for which saves and snapshots have blocked training."""
        self.snapshots = 0
        self._since = 0.0
        self._awaited: str | None = None
        """What the time until the next step is a sample of; None while training."""
        self._fired: ev.FaultFired | None = None
        self._full_ranks = self._ranks = 0

    def apply(self, event: ev.AnyEvent) -> None:
        match event:
            case ev.Step():
                self._step(event)
            case ev.Started():
                self._since = event.t
                self._awaited = "startup"
                self._full_ranks = 0
            case ev.Launched():
                self._ranks = event.ranks
                self._full_ranks = max(event.ranks, self._full_ranks)
            case ev.Restored(source="disk") if self._awaited == "restart":
                self._awaited = "from_disk"
            case ev.Evaluated():
                self.samples["evaluation"].append(event.seconds)
                self._since += event.seconds
            case ev.Checked() if self._awaited is None:  # one at a start is part of that
                if event.trigger in ("interval", "end"):
                    self.samples["check"].append(event.seconds)
                self._since += event.seconds
            case ev.Suspended():
                self._since += event.seconds
            case ev.Saved() if self._full_ranks:  # a fork's first checkpoint was only linked
                self.samples["write"].append(event.seconds)
            case ev.FaultFired():
                self._fired = event
            case ev.Incident() if self._awaited != "startup":
                # Only some incidents need tests of nodes or links, so no restart pays for those.
                explained = event.noticed + event.testing_seconds
                if self._awaited is None and not event.planned:
                    self.samples[self._how_noticed(event)].append(explained - self._since)
                self._since = explained
                self._awaited = "restart"
                self._fired = None
            case ev.Ended() if self._awaited is None:
                self.samples["ending"].append(event.t - self._since)

    def _step(self, step: ev.Step) -> None:
        seconds = step.t - self._since
        self._since = step.t
        self.blocked += step.save_seconds
        self.snapshots += step.snapshot
        if self._awaited:
            self.samples[self._awaited].append(seconds)
        elif self._ranks == self._full_ranks:
            self.samples["step"].append(seconds - step.save_seconds - step.data_seconds)
            self.samples["data"].append(step.data_seconds)
        self._awaited = None

    def _how_noticed(self, incident: ev.Incident) -> str:
        killed = self._fired and self._fired.fault.get("kind") == "kill_node"
        if incident.cause == "node_lost" and not killed:
            return "notice_silence"
        return "notice_hang" if incident.cause in ("hang", "interconnect") else "notice"
