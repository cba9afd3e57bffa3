"""A tuning's result, as data, as a table and as YAML. Its fields are those of `tune --json`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from ..journal.speed import mfu
from ..model.arithmetic import flops_per_token
from ..model.layout import Layout
from ..settings import Settings
from ..settings.stored import with_dotted
from ..text import si, size
from .candidates import TUNED, with_changes
from .record import Changes, Machine, Trial
from .standings import COMPARED_STEPS, TOLERANCES, Standing, choose

_LAYOUT = TUNED[:4]


@dataclass(frozen=True)
class Row:
    """One candidate. It has times if any of its trials ran to the end."""

    changes: Changes
    layout: str
    outcome: str
    problem: str
    logs: str
    start_seconds: list[float]
    """Each trial's median step."""
    step_seconds: float | None
    tokens_per_second: float | None
    mfu: float | None
    memory_bytes: int


@dataclass(frozen=True)
class Result:
    """Everything that `outlast tune` shows."""

    device: str
    ranks: int
    tolerance: dict[str, float]
    candidates: list[Row]
    fastest: Changes | None
    """Empty if the present settings stay, and None if no candidate could be chosen."""
    speedup: float | None
    """The present settings' step time over the chosen one's, if both ran."""
    yaml: str | None
    version: int = 1


def make_result(
    settings: Settings, machine: Machine, found: Sequence[Standing], stored: Path
) -> Result:
    """`stored` is a file with the settings that were tuned, which the YAML extends."""
    best = choose(found)
    present = next((one for one in found if not one.changes and one.outcome == "timed"), None)
    tree = with_dotted({"extends": str(stored)}, dict(best.changes)) if best else None
    peak = max((trial.peak_flops for one in found for trial in one.timed), default=0)
    return Result(
        device=machine.name + (", with simulated nodes" if machine.simulated else ""),
        ranks=settings.ranks,
        tolerance=TOLERANCES[settings.train.precision]._asdict(),
        candidates=[_row(settings, one, peak) for one in found],
        fastest=best.changes if best else None,
        speedup=present.seconds / best.seconds if present and best else None,
        yaml=yaml.safe_dump(tree, sort_keys=False, width=10**6) if tree else None,
    )


def _row(settings: Settings, one: Standing, peak: float) -> Row:
    seconds, tokens = one.seconds if one.timed else None, settings.tokens_per_step
    flops = flops_per_token(settings.model, settings.train.seq_len) * tokens
    return Row(
        changes=one.changes,
        layout=str(Layout.of(with_changes(settings, one.changes), settings.ranks)),
        outcome=one.outcome,
        problem=one.problem,
        logs=one.logs,
        start_seconds=one.start_seconds,
        step_seconds=seconds,
        tokens_per_second=tokens / seconds if seconds else None,
        mfu=mfu(flops, seconds, settings.ranks * peak) if seconds else None,
        memory_bytes=max((trial.memory_bytes for trial in one.timed), default=0),
    )


def label(settings: Settings, changes: Changes) -> str:
    """Names a candidate by its layout and its other changes."""
    layout = Layout.of(with_changes(settings, changes), settings.ranks)
    others = [
        f"{key.partition('.')[2]}={str(value).lower()}"
        for key, value in changes.items()
        if key not in _LAYOUT
    ]
    return ", ".join([str(layout), *others]) + ("" if changes else " (present)")


def trial_line(settings: Settings, trial: Trial) -> str:
    if trial.outcome == "timed":
        return f"{label(settings, trial.changes)}: {trial.seconds:.4g} s per step"
    return f"{label(settings, trial.changes)}: {_words(trial.outcome)}: {trial.problem}"


def table(result: Result, settings: Settings) -> list[list[str]]:
    """Gives the heading, and a row for each candidate that could be chosen."""
    rows = [["candidate", "s per step", "starts", "spread", "tokens/s", "MFU", "memory"]]
    for row in result.candidates:
        if row.outcome == "timed" and row.step_seconds and row.tokens_per_second:
            starts = row.start_seconds
            spread = (max(starts) - min(starts)) / row.step_seconds
            rows.append(
                [
                    label(settings, row.changes),
                    f"{row.step_seconds:.4g}",
                    str(len(starts)),
                    f"{spread:.1%}" if len(starts) > 1 else "-",
                    si(row.tokens_per_second),
                    f"{row.mfu:.1%}" if row.mfu else "-",
                    size(row.memory_bytes) if row.memory_bytes else "-",
                ]
            )
    return rows


def remarks(result: Result, settings: Settings) -> Iterator[str]:
    """Gives what follows the table: who was passed over, and why the choice is what it is."""
    for row in result.candidates:
        if row.outcome != "timed":
            why = f"{_words(row.outcome)}: {row.problem.rstrip('.')}"
            yield f"Passed over {label(settings, row.changes)}: {why}. See {row.logs}"
    if result.fastest is None:
        return
    loss, norm = (f"{100 * share:g}%" for share in result.tolerance.values())
    yield (
        f"In the table, the first {COMPARED_STEPS} losses agree within {loss}, "
        f"and their gradient norms within {norm}."
    )
    if not result.fastest:
        yield "No candidate is faster than the present settings by more than the noise."
    elif result.speedup is None:
        yield f"The present settings failed. The fastest is {label(settings, result.fastest)}."
    else:
        yield (
            f"The fastest is {label(settings, result.fastest)}: {result.speedup:.2f} times the "
            "present speed."
        )


def _words(outcome: str) -> str:
    return outcome.replace("_", " ")
