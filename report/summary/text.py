"""A run's figures as one screen of text."""

import textwrap

from ...run.progress import incident_and_action
from ...run.text import duration, percent, si
from ..ledger import Ledger
from . import wording
from .figures import Report, build_report

_SHOWN_INCIDENTS = _SHOWN_INTERVENTIONS = _SHOWN_STARTS = 5
_SHOWN_RECOVERIES = 3
_WIDTH, _INDENT = 100, 11


def summary_text(ledger: Ledger, found: Report | None = None) -> str:
    found = found or build_report(ledger)
    rows = figure_rows(found) | {"steering": _steering(ledger), "incidents": _incidents(ledger)}
    table, notes = wording.starts(found, _SHOWN_STARTS)
    verdict = wording.verdict(found, _SHOWN_RECOVERIES)
    last = {"" if table else "starts": notes, "verdict": verdict, "change": [wording.advice(found)]}
    return "\n".join([rows_text(rows), *([table_text(table)] if table else []), rows_text(last)])


def drill_failure(ledger: Ledger) -> str | None:
    """Why a run that rehearsed faults must not count as a success, even if it finished."""
    if ledger.has_injected_faults and ledger.recovered_losses.verdict == "failed":
        return (
            "THE DRILL FAILED: steps that were done again after a recovery gave other losses. "
            "Do not trust a long run to this set-up until the cause is found."
        )
    return None


def figure_rows(found: Report) -> dict[str, list[str]]:
    tokens = f", {si(found['tokens'])} tokens" if found["tokens"] else ""
    steps = f"{wording.steps(found['steps'])}{tokens}"
    if origin := found["forked_from"]:
        steps = f"{found['steps']:,}; since the fork, {found['steps'] - origin['step']:,}{tokens}"
    return {
        "steps": [steps],
        "loss": [] if found["loss"] is None else [f"{found['loss']:.4f}"],
        "speed": _speed(found),
        "MFU": _mfu(found),
        "ETTR": _ettr(found),
        "time": _time(found),
        "cost": _cost(found),
        "MTTF": _mttf(found),
    }


def rows_text(rows: dict[str, list[str]]) -> str:
    lines = []
    for name, paragraphs in rows.items():
        wrapped = [line for text in paragraphs for line in textwrap.wrap(text, _WIDTH - _INDENT)]
        lines += [f"{'' if n else name:<{_INDENT}}{line}" for n, line in enumerate(wrapped)]
    return "\n".join(lines)


def table_text(table: list[list[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in table
    )


def _speed(found: Report) -> list[str]:
    if found["step_seconds"] is None:
        return []
    rate = f", {si(found['tokens_per_second'])} tokens/s" if found["tokens_per_second"] else ""
    return [f"{found['step_seconds']:.3g} s per step{rate}"]


def _mfu(found: Report) -> list[str]:
    if found["mfu"] is None:
        return []
    line = f"{percent(found['mfu'])} per step, {percent(found['mfu_end_to_end'])} end to end"
    if found["hfu"] is not None:
        line += f"; {percent(found['mfu_full_attention'])} counting full attention"
        line += f"; hardware {percent(found['hfu'])}"
    return [line, f"on {wording.devices(found)}; {wording.mfu_basis(found)}"]


def _ettr(found: Report) -> list[str]:
    if found["ettr"] is None:
        return ["unknown"]
    line = f"{percent(found['ettr'])} of {duration(found['wall_seconds'])}"
    if found["seconds"]["queued"]:
        line += f"; {percent(found['ettr_without_queue'])} without queueing"
    if found["seconds"]["discarded"]:
        line += f"; {percent(found['ettr_with_discarded'])} counting discarded steps"
    if found["stopped_seconds"]:
        line += f"; {duration(found['stopped_seconds'])} stopped as asked is left out"
    if found["ettr_is_upper_bound"]:
        return [f"at most {line}: the script reports no steps, so all its running time counts"]
    return [line]


def _time(found: Report) -> list[str]:
    spent = sorted(found["seconds"].items(), key=lambda item: -item[1])
    return [
        f"{wording.LABELS[name]:<18} {duration(seconds):>9} {seconds / found['wall_seconds']:7.2%}"
        for name, seconds in spent
        if seconds >= 0.05
    ]


def _cost(found: Report) -> list[str]:
    hours, money = found["gpu_hours"], found["dollars"]
    paid = f"{wording.amount(hours['paid'])} {wording.hours_unit(found)}"
    at_most, at_least = ("at most ", "at least ") if found["ettr_is_upper_bound"] else ("", "")
    line = f"{paid}, spares included: {at_most}{percent(found['paid_share'])} productive"
    line += f", {at_least}{wording.amount(hours['lost'])} lost"
    if money:
        line += f" ({wording.dollars(money['lost'])} of {wording.dollars(money['paid'])})"
    return [line] if hours["paid"] else []


def _mttf(found: Report) -> list[str]:
    mttf, rates = found["mttf_seconds"], found["failure_rates"]
    if not rates["failures"]:
        return [f"{wording.mttf_value(mttf)}: no failure yet"]
    interval = f"{mttf['confidence']:.0%} interval {wording.mttf_range(mttf)}"
    line = f"{wording.mttf_value(mttf)} ({interval})"
    if rates["per_1000_node_days"]:
        line += f"; {wording.amount(rates['per_1000_node_days'])} failures per 1,000 node-days"
    return [line]


def _steering(ledger: Ledger) -> list[str]:
    lines = [each.describe() + f" ({each.by})" * bool(each.by) for each in ledger.interventions]
    if (hidden := len(lines) - 1 - _SHOWN_INTERVENTIONS) > 1:
        lines[1 : 1 + hidden] = [f"… {hidden:,} more, which --json and --html list"]
    return lines


def _incidents(ledger: Ledger) -> list[str]:
    interruptions = ledger.interruptions
    planned = sum(each.incident.planned for each in interruptions)
    heading = f"{len(interruptions):,}" + f", {planned:,} of them planned" * bool(planned)
    if len(interruptions) > _SHOWN_INCIDENTS:
        heading += f"; the {_SHOWN_INCIDENTS} that cost most:"
    costliest = sorted(interruptions, key=lambda each: -each.lost_seconds)[:_SHOWN_INCIDENTS]
    return [heading] + [
        f"{incident_and_action(each.incident)}; "
        f"{duration(each.downtime_seconds)} down, {wording.steps_lost(each.steps_lost)}"
        for each in sorted(costliest, key=lambda each: each.at)
    ]
