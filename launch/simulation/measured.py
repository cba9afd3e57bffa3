"""The costs that a real run's journal shows."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean

from ...run.errors import UserError
from ...run.journal import events as ev
from .costs import Sourced


def measure_costs(events: Iterable[ev.AnyEvent], run: str) -> Sourced:
    """Means, since it is totals that decide an ETTR. A cost that never arose is left out."""
    meter = _Meter()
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


class _Meter:
    def __init__(self) -> None:
        self.samples: dict[str, list[float]] = defaultdict(list)
        self.blocked, self.snapshots = 0.0, 0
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
                self._since, self._awaited, self._full_ranks = event.t, "startup", 0
            case ev.Launched():
                self._ranks, self._full_ranks = event.ranks, max(event.ranks, self._full_ranks)
            case ev.Restored(source="disk") if self._awaited == "restart":
                self._awaited = "from_disk"
            case ev.Evaluated():
                self.samples["evaluation"].append(event.seconds)
                self._since += event.seconds
            case ev.Suspended():
                self._since += event.seconds
            case ev.Saved() if self._full_ranks:  # a fork's first checkpoint was only linked
                self.samples["write"].append(event.seconds)
            case ev.FaultFired():
                self._fired = event
            case ev.Incident() if self._awaited != "startup":
                if self._awaited is None and not event.planned:
                    self.samples[self._how_noticed(event)].append(event.noticed - self._since)
                self._since, self._awaited, self._fired = event.noticed, "restart", None
            case ev.Ended() if self._awaited is None:
                self.samples["ending"].append(event.t - self._since)

    def _step(self, step: ev.Step) -> None:
        seconds, self._since = step.t - self._since, step.t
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
