"""Compares the ledgers of one simulated run under several policies, and advises."""

from dataclasses import dataclass

from ...run.saving.intervals import Intervals
from ...run.text import duration, percent, plural
from ..ledger import Ledger
from .figures import Report, costs
from .text import figure_rows, rows_text, table_text


@dataclass(frozen=True)
class PolicyResult:
    policy: str
    spares: int
    memory_every_steps: int
    disk_every_steps: int
    ettr: float
    paid_share: float
    speed: float
    """Steps kept, as a share of those that a run with no loss at all would make."""
    value: float
    """The same for the GPU-hours that were paid for. Both see shrinking, as ETTR does not."""
    jobs: int


def policy_result(
    policy: str, ledger: Ledger, intervals: Intervals, step_seconds: float
) -> PolicyResult:
    job, spent = ledger.nodes.jobs[0], costs(ledger, None)
    ideal = ledger.steps.head * step_seconds
    paid = spent["gpu_hours"]["paid"] * 3600 / (job.wanted_nodes * job.ranks_per_node)
    return PolicyResult(
        policy,
        job.spares,
        intervals.memory,
        intervals.disk,
        ledger.ettr or 0.0,
        spent["paid_share"] or 0.0,
        ideal / ledger.wall_seconds if ideal else 0.0,
        ideal / paid if ideal else 0.0,
        len(ledger.nodes.jobs),
    )


def recommendations(outcomes: list[PolicyResult], paced: str) -> list[str]:
    """The first outcome is of the settings as they are, and wins a tie."""
    now = outcomes[0]
    if not any(each.speed for each in outcomes):
        return ["No policy keeps a single step."]
    fastest = max(outcomes, key=lambda each: each.speed)
    cheapest = max(outcomes, key=lambda each: each.value)
    lines = [
        f"Fastest: {_named(fastest)}, {_gain(fastest.speed, now.speed)} steps per day.",
        f"Cheapest: {_named(cheapest)}, {_gain(cheapest.value, now.value)} steps per GPU-hour.",
    ]
    for each in outcomes:
        if each.policy == paced:
            lines.append(
                f"Intervals for this failure rate: a snapshot every "
                f"{plural(each.memory_every_steps, 'step')} and a checkpoint every "
                f"{each.disk_every_steps:,}, which recovery.mttf_hours sets from the start."
            )
    return lines


def _named(outcome: PolicyResult) -> str:
    if "spare" in outcome.policy:
        return outcome.policy
    return f"{outcome.policy}, with {plural(outcome.spares, 'spare')}"


def _gain(new: float, old: float) -> str:
    return f"{new / old - 1:+.2%}" if old else "the only"


def simulation_text(found: Report) -> str:
    assumed, incidents = found["assumptions"], found["incidents"]
    failures = [each for each in incidents if not each["planned"]]
    down = sum(each["downtime_seconds"] for each in failures) / max(len(failures), 1)
    rows = {
        "simulated": [
            f"{plural(assumed['nodes'], 'node')} of {plural(assumed['ranks_per_node'], 'GPU')} "
            f"and {plural(assumed['spares'], 'spare')}, with a batch of "
            f"{assumed['global_batch']:,}; seed {assumed['seed']}"
        ],
        "failures": [assumed["failures"]],
        "costs": [
            f"{name:<15}{cost['seconds']:>9.4g} s  {cost['source']}"
            for name, cost in assumed["costs"].items()
        ],
        **figure_rows(found),
        "incidents": [f"{plural(len(failures), 'failure')}, {duration(down)} down for each"],
    }
    table = [["policy", "snapshot", "checkpoint", "jobs", "ETTR", "speed", "per GPU-hour"]] + [
        [
            each["policy"],
            *(f"{each[name]:,}" for name in ("memory_every_steps", "disk_every_steps", "jobs")),
            *(percent(each[name]) for name in ("ettr", "speed", "value")),
        ]
        for each in found["policies"]
    ]
    advice = rows_text({"advice": found["recommendations"]})
    return "\n\n".join([rows_text(rows), table_text(table), advice])
