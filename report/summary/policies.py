"""Compares the ledgers of one simulated run under several policies, and advises."""

from ...run.saving.intervals import Intervals
from ...run.text import duration, percent, plural
from ..ledger import Ledger
from .figures import cost_fields
from .schema import PolicyResult, SimulationReport
from .text import figure_rows, rows_text, table_text


def policy_result(policy: str, ledger: Ledger, intervals: Intervals) -> PolicyResult:
    """Sums up one simulated run."""
    job, costs = ledger.nodes.jobs[0], cost_fields(ledger, None)
    goodput = ledger.goodput or 0.0
    paid_seconds = costs["gpu_hours"]["paid"] * 3600 / (job.wanted_nodes * job.ranks_per_node)
    return {
        "policy": policy,
        "spares": job.spares,
        "memory_every_steps": intervals.memory,
        "disk_every_steps": intervals.disk,
        "ettr": ledger.ettr or 0.0,
        "paid_share": costs["paid_share"] or 0.0,
        "goodput": goodput,
        "value": goodput * ledger.wall_seconds / paid_seconds if goodput else 0.0,
        "jobs": len(ledger.nodes.jobs),
    }


def recommendations(results: list[PolicyResult], paced: str) -> list[str]:
    """Names the policy with most goodput and the cheapest, and gives the intervals of `paced`.

    The first result must be that of the settings as they are. It wins a tie.
    """
    now = results[0]
    if not any(each["goodput"] for each in results):
        return ["No policy keeps a single step."]
    fastest = max(results, key=lambda each: each["goodput"])
    cheapest = max(results, key=lambda each: each["value"])
    faster = _gain(fastest["goodput"], now["goodput"])
    cheaper = _gain(cheapest["value"], now["value"])
    lines = [
        f"Fastest: {_named(fastest)}, {faster} steps per day.",
        f"Cheapest: {_named(cheapest)}, {cheaper} steps per GPU-hour.",
    ]
    for each in results:
        if each["policy"] == paced:
            lines.append(
                f"Intervals for this failure rate: a snapshot every "
                f"{plural(each['memory_every_steps'], 'step')} and a checkpoint every "
                f"{each['disk_every_steps']:,}, which recovery.mttf_hours sets from the start."
            )
    return lines


def _named(result: PolicyResult) -> str:
    """Gives the policy's name, with its spares unless the name has them already."""
    if "spare" in result["policy"]:
        return result["policy"]
    return f"{result['policy']}, with {plural(result['spares'], 'spare')}"


def _gain(new: float, old: float) -> str:
    return f"{new / old - 1:+.2%}" if old else "the only"


def simulation_text(report: SimulationReport) -> str:
    """Gives what `outlast simulate` prints: assumptions, figures, policies and advice."""
    assumed, incidents = report["assumptions"], report["incidents"]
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
        **figure_rows(report),
        "incidents": [f"{plural(len(failures), 'failure')}, {duration(down)} down for each"],
    }
    table = [["policy", "snapshot", "checkpoint", "jobs", "ETTR", "goodput", "per GPU-hour"]] + [
        [
            each["policy"],
            *(f"{each[name]:,}" for name in ("memory_every_steps", "disk_every_steps", "jobs")),
            *(percent(each[name]) for name in ("ettr", "goodput", "value")),
        ]
        for each in report["policies"]
    ]
    advice = rows_text({"advice": report["recommendations"]})
    return "\n\n".join([rows_text(rows), table_text(table), advice])
