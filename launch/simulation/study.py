"""From what a user asks to the scenarios to run: the settings as they are, and other policies."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...run.errors import UserError
from ...run.model.arithmetic import datasheet_peak
from ...run.plan.cards import Card
from ...run.plan.measured import Measured
from ...run.pretrained.resolving import resolve_settings
from ...run.saving.intervals import Intervals, expected_mttf
from ...run.settings import Settings
from ...run.text import duration, plural
from .costs import Costs, SourcedCosts, settle_costs
from .faults import (
    DAY,
    Fault,
    injected_cause,
    random_faults,
    read_trace,
    refuse_too_many,
    silent_faults,
)
from .replay import Scenario
from .training import tuner_for

AS_CONFIGURED = "as configured"
PACED = "paced for this MTTF"

_DAYS = 30
_MOST_DAYS = 10**6
_SPARE_SHARES = (0.005, 0.01, 0.03, 0.08)


@dataclass(frozen=True)
class Failures:
    """Which failures the user has asked for.

    With neither an MTTF nor a trace, they are the settings' `faults`, or else random ones at the
    MTTF that the settings expect.
    """

    mttf_days: float | None = None
    per_gpus: int | None = None
    trace: Path | None = None
    trace_servers: int | None = None
    days: float | None = None
    seed: int = 1

    def __post_init__(self) -> None:
        if self.mttf_days is not None and self.trace:
            raise UserError("give either --mttf-days or --trace, not both")
        if self.per_gpus and self.mttf_days is None:
            raise UserError("--per-gpus scales --mttf-days, which is missing")
        if self.trace_servers and not self.trace:
            raise UserError("--trace-servers describes --trace, which is missing")
        for option, days in {"--mttf-days": self.mttf_days, "--days": self.days}.items():
            if days is not None and not 0 < days <= _MOST_DAYS:
                raise UserError(f"{option} {days:g}: should be above 0, and at most {_MOST_DAYS:,}")


@dataclass(frozen=True)
class Study:
    """The scenarios to compare, by the name of their policy, and what they assume."""

    scenarios: dict[str, Scenario]
    """All meet the same faults."""
    assumptions: dict[str, Any]


def load_at_any_size(config: str, overrides: Sequence[str]) -> Settings:
    """Loads settings, and scales a batch that does not fit the overridden `cluster.nodes`."""
    try:
        return resolve_settings(config, overrides)
    except UserError as refusal:
        given = {key.strip(): value for key, _, value in (o.partition("=") for o in overrides)}
        nodes = given.get("cluster.nodes", "")
        if not nodes.isdecimal() or "train.global_batch" in given:
            raise
        try:
            base = resolve_settings(config, [o for o in overrides if not o.startswith("cluster.")])
            batch = base.train.global_batch * int(nodes) // base.cluster.nodes
            return resolve_settings(config, [*overrides, f"train.global_batch={batch}"])
        except UserError:
            raise refusal from None


def plan_study(
    settings: Settings,
    card: Card,
    known: SourcedCosts,
    failures: Failures,
    measured: Measured | None = None,
) -> Study:
    """Gives the run as configured, and with other spares and intervals, under the same faults."""
    cluster, sourced = settings.cluster, settle_costs(settings, card, known)
    costs = Costs.of(sourced)
    spare_counts = sorted({math.ceil(cluster.nodes * share) for share in _SPARE_SHARES})
    all_nodes = cluster.nodes + max(cluster.spares, *spare_counts)
    faults, seconds, mttf, described = _faults(settings, failures, all_nodes)
    if mttf and settings.numerics.replay_every_steps:
        silent = silent_faults(all_nodes, cluster.ranks_per_node, seconds, failures.seed)
        faults = sorted([*faults, *silent], key=lambda fault: fault.at)
        described += "; and silent corruption, once in 79 days on 1,024 GPUs"
    _check_time_limit(costs, seconds)
    peak = datasheet_peak(card.name, settings.train.precision) or 0.0
    on_this_card = sourced["step"][1] == "given" or "step" not in known
    device, peak = card.name, peak if on_this_card else 0.0
    if measured:
        device, peak = measured.device, measured.peak_flops
    scenario = Scenario(
        settings.model_copy(update={"faults": ()}) if mttf else settings,
        costs,
        faults,
        seconds,
        None if mttf else settings.train.steps,
        device,
        peak,
    )
    assumptions = {
        "failures": described,
        "days": seconds / DAY,
        "seed": failures.seed,
        **cluster.model_dump(exclude={"history"}),
        "global_batch": settings.train.global_batch,
        "costs": {name: {"seconds": s, "source": source} for name, (s, source) in sourced.items()},
    }
    return Study(_policies(scenario, spare_counts, mttf), assumptions)


def first_intervals(scenario: Scenario) -> Intervals:
    """Gives the intervals before the first failure. An `auto` then follows the record."""
    return tuner_for(scenario.settings, scenario.costs).intervals(0, 0.0)


def _faults(
    settings: Settings, failures: Failures, nodes: int
) -> tuple[list[Fault], float, float | None, str]:
    """Gives the faults, the time to simulate, the MTTF unless they are injected, and a summary."""
    seconds, seed, training = (failures.days or _DAYS) * DAY, failures.seed, settings.cluster.nodes
    if failures.trace:
        trace = read_trace(failures.trace, failures.trace_servers)
        seconds = seconds if failures.days else trace.seconds
        servers = len(trace.servers)
        text = (
            f"{failures.trace}: {plural(trace.outages, 'outage')} of {plural(servers, 'server')} "
            f"in {trace.seconds / DAY:g} days, each of which takes a node away"
        )
        mttf = trace.seconds * servers / trace.outages / training
        return trace.faults(nodes, seconds, seed), seconds, mttf, text
    if failures.mttf_days is None and settings.faults:
        is_corrupted = any(each.kind == "corrupt" for each in settings.faults)
        if is_corrupted and not settings.numerics.replay_every_steps:
            raise UserError("with numerics.replay_every_steps=0, nothing finds a corrupt fault")
        causes = ", ".join(map(injected_cause, settings.faults))
        return [], seconds, None, f"the settings' own faults ({causes}), up to train.steps"
    mttf = expected_mttf(settings, 0, 0.0)
    if failures.mttf_days:
        mttf = failures.mttf_days * DAY * (failures.per_gpus or settings.ranks) / settings.ranks
    text = f"random, one in {duration(mttf)} on {plural(training, 'node')}, with Llama 3's causes"
    return random_faults(nodes, mttf * training, seconds, seed), seconds, mttf, text


def _check_time_limit(costs: Costs, seconds: float) -> None:
    least = costs.startup + costs.nccl + costs.load + costs.step + costs.ending
    if 0 < costs.time_limit <= least:
        raise UserError(
            f"time_limit={costs.time_limit:g} s leaves no time to train: "
            f"a job needs {duration(least)} to start, make one step and end"
        )
    refuse_too_many(seconds / (costs.time_limit or math.inf))


def _policies(
    base: Scenario, spare_counts: Sequence[int], mttf: float | None
) -> dict[str, Scenario]:
    def changed(**sections: dict[str, Any]) -> Settings:
        settings = base.settings
        update = {
            name: getattr(settings, name).model_copy(update=sections[name]) for name in sections
        }
        return settings.model_copy(update=update)

    policies = {
        "disk only": changed(checkpoint={"memory_every_steps": 0}),
        "memory snapshots": changed(checkpoint={"memory_every_steps": "auto"}),
        "no spares or shrinking": changed(cluster={"spares": 0, "min_nodes": None}),
        "no spare jobs": changed(slurm={"replenish": False}),
        "no shrinking": changed(cluster={"min_nodes": None}),
        **{plural(count, "spare"): changed(cluster={"spares": count}) for count in spare_counts},
    }
    if mttf:
        auto = {"memory_every_steps": "auto", "every_steps": "auto"}
        policies[PACED] = changed(checkpoint=auto, recovery={"mttf_hours": mttf / 3600})
    scenarios = {AS_CONFIGURED: base}
    for name, settings in policies.items():
        if all(settings != known.settings for known in scenarios.values()):
            scenarios[name] = replace(base, settings=settings)
    return scenarios
