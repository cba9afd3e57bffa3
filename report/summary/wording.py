"""How the text and the page both put a run's figures."""

from ...run.text import duration, percent, plural, si
from ..ledger.starts import PHASES
from ..ledger.time_account import Category
from .figures import Report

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


def hours_unit(found: Report) -> str:
    return "rank-hours" if found["device"] == "CPU" else "GPU-hours"


def mttf_value(mttf: Report) -> str:
    if mttf["estimate"] is None:
        return f"over {duration(mttf['low'])}"
    return duration(mttf["estimate"])


def mttf_range(mttf: Report) -> str:
    if mttf["estimate"] is None:
        return "no failure yet"
    return f"{duration(mttf['low'])} to {duration(mttf['high'])}"


def mfu_basis(found: Report) -> str:
    peak = f"{si(found['peak_flops'], ' ')}FLOP/s per rank"
    return f"{found['mfu_convention']} FLOP count, against {peak}: {found['peak_source']}"


def devices(found: Report) -> str:
    """What the kept steps ran on, and so what the run's speed is of."""
    return " and ".join(found["devices"]) or found["device"] or "-"


def starts(found: Report, most: int) -> tuple[list[list[str]], list[str]]:
    """A table of the first start and the latest, headings first, and the notes that go under it.

    There is no table if no start was timed.
    """
    every = found["starts"]
    if not any(each["phases"] for each in every):
        why = "a script's phases are not timed, and an older journal has none"
        return [], [f"no phases were recorded: {why}"] * any(each["attempt"] for each in every)
    shown = every if len(every) <= most else [every[0], *every[1 - most :]]

    def cells(start: Report) -> list[str]:
        phases = start["phases"] or {}
        seconds = ["-" if phases.get(name) is None else f"{phases[name]:.1f}" for name in PHASES]
        if stopped_in := start["stopped_in"]:
            seconds[PHASES.index(stopped_in)] += "*"
        name = f"attempt {start['attempt']}" if start["attempt"] else "no ranks"
        return [name, *seconds, f"{start['seconds']:.1f}"]

    notes = {
        "* the start got no further than this phase": any(each["stopped_in"] for each in shown),
        "a start with only a total has no recorded phases": not all(s["phases"] for s in shown),
        f"{len(every) - most:,} more are between the first two; --json has all": shown is not every,
    }
    heading = ["start (s)", *(name.replace("_", " ") for name in PHASES), "total"]
    return [heading, *map(cells, shown)], [note for note, applies in notes.items() if applies]


def verdict(found: Report, most: int) -> list[str]:
    """The verdict on the recovered losses, then a line for each recovery, failed ones first."""
    recoveries = found["recovered_losses"]["recoveries"]
    failed = [each for each in recoveries if each["mismatch"]]
    judged = [each for each in recoveries if each["steps_compared"]]
    if not judged:
        return ["none: no step was done again under the same settings"] * bool(recoveries)
    of_all = f"of {len(recoveries):,} {'recovery' if len(recoveries) == 1 else 'recoveries'}"
    if failed:
        heading = f"FAILED: after {len(failed):,} {of_all}, the same steps gave other losses"
    else:
        heading = f"passed: after {len(judged):,} {of_all}, the same steps gave the same losses"
        heading += "; the rest had no step to compare" * (len(judged) < len(recoveries))
    sound = [each for each in judged if not each["mismatch"]]
    return [heading, *map(describe_recovery, [*failed, *sound[-most:]][:most])]


def describe_recovery(recovery: Report) -> str:
    text = f"attempt {recovery['attempt']}, from {recovery['source']}: "
    allowed = f"{recovery['tolerance']:g} allowed"
    if wrong := recovery["mismatch"]:
        first = wrong["step"] == recovery["step"] + 1
        return text + (
            f"step {wrong['step']:,} gave {wrong['loss']:.6f}, then {wrong['loss_again']:.6f} "
            f"({abs(wrong['loss_again'] - wrong['loss']):.2g} apart, {allowed}). Suspect the "
            f"{'restored weights or the data' if first else 'restored optimizer state'}, or a "
            "device that computes wrongly."
        )
    text += f"{plural(recovery['steps_compared'], 'step')} after step {recovery['step']:,}, "
    largest = recovery["largest_difference"]
    text += f"at most {largest:.2g} apart ({allowed})" if largest else "identical"
    return text + "; too few to test the optimizer" if recovery["steps_compared"] == 1 else text


def advice(found: Report) -> str:
    change = found["advice"]
    if change:
        return f"{change['text']} At stake: {percent(change['share'])} of the wall time."
    if not found["seconds"]["productive"]:
        return "No step has been kept yet."
    return "Nothing: no loss reaches 0.1% of the wall time."


def comparison(runs: dict[str, Report]) -> list[list[str]]:
    """A table with a column for each run, headings first."""

    def cells(found: Report) -> dict[str, str]:
        wall, spent = found["wall_seconds"], found["seconds"]
        at_most = "at most " if found["ettr_is_upper_bound"] else ""
        return {
            "steps": steps(found["steps"]),
            "tokens": "unknown" if found["tokens"] is None else si(found["tokens"]),
            "loss": "-" if found["loss"] is None else f"{found['loss']:.4f}",
            "wall time": duration(wall),
            "ETTR": at_most + percent(found["ettr"]),
            "paid time used": at_most + percent(found["paid_share"]),
            "device": devices(found),
            "tokens/s": si(rate) if (rate := found["tokens_per_second"]) else "-",
            "MFU": percent(found["mfu"]),
            "MFU, end to end": percent(found["mfu_end_to_end"]),
            "failures": f"{found['failure_rates']['failures']:,}",
            "MTTF": mttf_value(found["mttf_seconds"]),
            "GPU-hours lost": amount(found["gpu_hours"]["lost"]),
            **({"money lost": dollars(found["dollars"]["lost"])} if found["dollars"] else {}),
            **{
                label: duration(spent[name])
                for name, label in LABELS.items()
                if any(run["seconds"][name] >= 0.05 for run in runs.values())
            },
        }

    columns = [cells(found) for found in runs.values()]
    return [["", *runs], *([name, *(each[name] for each in columns)] for name in columns[0])]
