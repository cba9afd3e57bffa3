"""The words for a run's figures, which the text summary and the HTML page share."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

from ...run.text import duration, percent, plural, si
from ..ledger.evaluations import Conditions, Curves
from ..ledger.starts import PHASES
from ..ledger.time_account import Category
from .schema import MttfFields, RecoveryFields, Report, StartFields

LABELS: dict[Category, str] = {
    "productive": "productive",
    "queued": "queued",
    "startup": "start-up",
    "undetected": "undetected failure",
    "restart": "restart",
    "recomputed": "recomputed",
    "discarded": "discarded",
    "saving": "blocked on saves",
    "data": "waiting for data",
    "evaluation": "evaluation",
    "checking": "checking",
    "suspended": "suspended",
    "down": "down",
}
MEANINGS: dict[Category, str] = {
    "productive": "steps that were kept",
    "queued": "waiting for the scheduler",
    "startup": "from a job's start until it could train",
    "undetected": "from the last step until a failure was noticed",
    "restart": "from noticing an incident until it could train again",
    "recomputed": "steps that a rollback undid",
    "discarded": "steps that a rewind threw away",
    "saving": "held up by snapshots, checkpoints and a script's pauses",
    "data": "held up by the next batch",
    "evaluation": "measuring the validation loss",
    "checking": "checks for silent corruption",
    "suspended": "the job was suspended, or a rank was frozen",
    "down": "no job was running or eligible to run",
}


def steps(count: int | None) -> str:
    return "unknown" if count is None else f"{count:,}"


def steps_lost(count: int | None) -> str:
    return "steps lost unknown" if count is None else f"{plural(count, 'step')} lost"


def amount(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def dollars(value: float) -> str:
    return f"${value:,.0f}" if value >= 100 else f"${value:.2f}"


def hours_unit(report: Report) -> str:
    return "rank-hours" if report["device"] == "CPU" else "GPU-hours"


def mttf_value(mttf: MttfFields) -> str:
    if mttf["estimate"] is None:
        return f"over {duration(mttf['low'])}"
    return duration(mttf["estimate"])


def mttf_range(mttf: MttfFields) -> str:
    if mttf["high"] is None:
        return "no failure yet"
    return f"{duration(mttf['low'])} to {duration(mttf['high'])}"


def goodput(report: Report) -> str:
    at_most = "at most " if report["ettr_is_upper_bound"] else ""
    estimated = " (estimated)" if report["goodput_is_estimated"] else ""
    return at_most + percent(report["goodput"]) + estimated


def goodput_basis(report: Report) -> str:
    """Says what the goodput is a share of, and what sets it below the ETTR."""
    text = "of what full size would make"
    if report["shrinking_seconds"] >= 0.05:
        text += f"; fewer nodes cost {duration(report['shrinking_seconds'])}"
    return text


def mfu_basis(report: Report) -> str:
    """Says how the MFU was obtained: by which FLOP count, and against which peak."""
    peak = f"{si(report['peak_flops'] or 0.0, ' ')}FLOP/s per rank"
    return f"{report['mfu_convention']} FLOP count, against {peak}: {report['peak_source']}"


def devices(report: Report) -> str:
    """Names the devices that the kept steps ran on."""
    return " and ".join(report["devices"]) or report["device"] or "-"


def starts(report: Report, most: int) -> tuple[list[list[str]], list[str]]:
    """Gives a table of the first start and the latest, headings first, and the notes under it.

    There is no table if no start was timed.
    """
    every = report["starts"]
    if not any(each["attempt"] or each["phases"] for each in every):
        return [], []
    if not any(each["phases"] for each in every):
        why = "a script's phases are not timed, and an older journal has none"
        return [], [f"no phases were recorded: {why}"]
    shown = every if len(every) <= most else [every[0], *every[1 - most :]]

    is_tested = any((each["phases"] or {}).get("testing") for each in shown)
    names = [name for name in PHASES if is_tested or name != "testing"]

    def cells(start: StartFields) -> list[str]:
        phases = start["phases"] or {}
        seconds = ["-" if phases.get(name) is None else f"{phases[name]:.1f}" for name in names]
        if stopped_in := start["stopped_in"]:
            seconds[names.index(stopped_in)] += "*"
        name = f"attempt {start['attempt']}" if start["attempt"] else "no ranks"
        return [name, *seconds, f"{start['seconds']:.1f}"]

    notes = []
    if any(each["stopped_in"] for each in shown):
        notes.append("* the start got no further than this phase")
    if not all(each["phases"] for each in shown):
        notes.append("a start with only a total has no recorded phases")
    if len(every) > most:
        notes.append(f"{len(every) - most:,} more are between the first two; --json has all")
    heading = ["start (s)", *(name.replace("_", " ") for name in names), "total"]
    return [heading, *map(cells, shown)], notes


def verdict(report: Report, most: int) -> list[str]:
    """Gives the verdict on the recovered losses, then a line per recovery, failed ones first."""
    recoveries = report["recovered_losses"]["recoveries"]
    failed = [each for each in recoveries if each["mismatch"]]
    checked = [each for each in recoveries if each["steps_compared"]]
    if not recoveries:
        return []
    if not checked:
        return ["none: no repeated step can be compared with its first time"]
    of_all = f"of {len(recoveries):,} {'recovery' if len(recoveries) == 1 else 'recoveries'}"
    if failed:
        heading = f"FAILED: after {len(failed):,} {of_all}, the same steps gave other losses"
    else:
        heading = f"passed: after {len(checked):,} {of_all}, the same steps gave the same losses"
        if len(checked) < len(recoveries):
            heading += "; the rest had no step to compare"
    sound = [each for each in checked if not each["mismatch"]]
    return [heading, *map(describe_recovery, [*failed, *sound[-most:]][:most])]


def describe_recovery(recovery: RecoveryFields) -> str:
    """Says how a recovery's losses compared, and what to suspect if they differed."""
    text = f"attempt {recovery['attempt']}, from {recovery['source']}: "
    allowed = f"{recovery['tolerance']:g} allowed"
    if wrong := recovery["mismatch"]:
        is_first = wrong["step"] == recovery["step"] + 1
        suspect = "restored weights or the data" if is_first else "restored optimizer state"
        return text + (
            f"step {wrong['step']:,} gave {wrong['loss']:.6f}, then {wrong['loss_again']:.6f} "
            f"({abs(wrong['loss_again'] - wrong['loss']):.2g} apart, {allowed}). Suspect the "
            f"{suspect}, or a device that computes wrongly."
        )
    text += f"{plural(recovery['steps_compared'], 'step')} after step {recovery['step']:,}, "
    largest = recovery["largest_difference"]
    text += f"at most {largest:.2g} apart ({allowed})" if largest else "identical"
    if recovery["steps_compared"] == 1:
        text += "; too few to test the optimizer"
    return text


def advice(report: Report) -> str:
    change = report["advice"]
    if change:
        return f"{change['text']} At stake: {percent(change['share'])} of the wall time."
    if not report["seconds"]["productive"]:
        return "No step has been kept yet."
    return "Nothing: no loss reaches 0.1% of the wall time."


def comparison(runs: Mapping[str, Report]) -> list[list[str]]:
    """Gives a table with a column for each run, headings first."""

    validation = [(each["validation"], each["validation_conditions"]) for each in runs.values()]
    evaluations = {
        **_evaluation_rows("validation", validation),
        **_evaluation_rows("score", [(each["scores"], {}) for each in runs.values()]),
    }

    def cells(column: int, report: Report) -> dict[str, str]:
        wall, spent = report["wall_seconds"], report["seconds"]
        at_most = "at most " if report["ettr_is_upper_bound"] else ""
        return {
            "steps": steps(report["steps"]),
            "tokens": "unknown" if report["tokens"] is None else si(report["tokens"]),
            "loss": "-" if report["loss"] is None else f"{report['loss']:.4f}",
            **{name: row[column] for name, row in evaluations.items()},
            "wall time": duration(wall),
            "goodput": goodput(report),
            "ETTR": at_most + percent(report["ettr"]),
            "paid time used": at_most + percent(report["paid_share"]),
            "device": devices(report),
            "tokens/s": si(rate) if (rate := report["tokens_per_second"]) else "-",
            "MFU": percent(report["mfu"]),
            "MFU, end to end": percent(report["mfu_end_to_end"]),
            "failures": f"{report['failure_rates']['failures']:,}",
            "MTTF": mttf_value(report["mttf_seconds"]),
            "GPU-hours lost": amount(report["gpu_hours"]["lost"]),
            **({"money lost": dollars(report["dollars"]["lost"])} if report["dollars"] else {}),
            **{
                label: duration(spent[name])
                for name, label in LABELS.items()
                if any(run["seconds"][name] >= 0.05 for run in runs.values())
            },
        }

    columns = [cells(column, report) for column, report in enumerate(runs.values())]
    return [["", *runs], *([name, *(each[name] for each in columns)] for name in columns[0])]


def _evaluation_rows(kind: str, runs: Sequence[tuple[Curves, Conditions]]) -> dict[str, list[str]]:
    """Gives the runs' values at the last step that they share, and at their own if that is later.

    A run that has trained for longer would otherwise seem the better one, as would one that was
    measured on longer sequences or on easier text.
    """
    rows = {}
    for name in dict.fromkeys(name for curves, _ in runs for name in curves):
        lines = [dict(curves.get(name, [])) for curves, _ in runs]
        shared = max(set.intersection(*(set(line) for line in lines if line)), default=None)
        shown = {} if shared is None else {f"step {shared:,}": [shared] * len(lines)}
        if any(max(line) != shared for line in lines if line):
            shown["latest"] = [max(line, default=0) for line in lines]
        for when, at in shown.items():
            cells, ways = [], []
            for line, step, (_, conditions) in zip(lines, at, runs, strict=True):
                which = f" (step {step:,})" if when == "latest" else ""
                cells.append(f"{line[step]:.4f}{which}" if line else "-")
                ways.append(_in_force(conditions.get(name, []), step))
            rows[f"{kind} {name}, {when}"] = cells
            if len({*ways} - {"-"}) > 1:
                rows[f"NOT COMPARABLE: {name}, {when}, read"] = ways
    return rows


def _in_force(conditions: Sequence[tuple[int, str]], step: int) -> str:
    return next((text for first, text in reversed(conditions) if first <= step), "-")


def validation_breaks(report: Report) -> list[str]:
    """Gives a sentence for each set whose losses do not compare all along its curve."""
    return [
        f"{name} is measured on {now} from step {step:,}, and does not compare with {before} "
        "before that"
        for name, conditions in report["validation_conditions"].items()
        for (_, before), (step, now) in [*pairwise(conditions)][-1:]
    ]
