"""How the text and the page both put a run's figures."""

from ..run.units import duration, si
from .figures import Figures
from .time_account import Category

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
    "saving": "held up by snapshots and checkpoints",
    "data": "held up by the next batch",
    "evaluation": "measuring the validation loss",
    "down": "no job was running or eligible to run",
}


def percent(share: float | None) -> str:
    """Near either end, the second decimal is what people compare."""
    if share is None:
        return "-"
    return f"{share:.2%}" if 0 < share < 0.01 or 0.99 < share < 1 else f"{share:.1%}"


def amount(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def dollars(value: float) -> str:
    return f"${value:,.0f}" if value >= 100 else f"${value:.2f}"


def hours_unit(found: Figures) -> str:
    return "rank-hours" if found["device"] == "CPU" else "GPU-hours"


def mttf_value(mttf: Figures) -> str:
    if mttf["estimate"] is None:
        return f"over {duration(mttf['low'])}"
    return duration(mttf["estimate"])


def mttf_range(mttf: Figures) -> str:
    if mttf["estimate"] is None:
        return "no failure yet"
    return f"{duration(mttf['low'])} to {duration(mttf['high'])}"


def mfu_basis(found: Figures) -> str:
    peak = f"{si(found['peak_flops'], ' ')}FLOP/s per rank"
    return f"{found['mfu_convention']} FLOP count, against {peak}: {found['peak_source']}"


def advice(found: Figures) -> str:
    change = found["advice"]
    if change:
        return f"{change['text']} At stake: {percent(change['share'])} of the wall time."
    if not found["seconds"]["productive"]:
        return "No step has been kept yet."
    return "Nothing: no loss reaches 0.1% of the wall time."


def comparison(runs: dict[str, Figures]) -> list[list[str]]:
    """A table with a column for each run, headings first."""

    def cells(found: Figures) -> dict[str, str]:
        wall, spent = found["wall_seconds"], found["seconds"]
        return {
            "steps": f"{found['steps']:,}",
            "tokens": si(found["tokens"]),
            "loss": "-" if found["loss"] is None else f"{found['loss']:.4f}",
            "wall time": duration(wall),
            "ETTR": percent(found["ettr"]),
            "paid time used": percent(found["paid_share"]),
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
