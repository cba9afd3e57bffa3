"""Lays out a run's figures as one screen of text."""

import textwrap

from ...run.progress import describe_slowdown, incident_and_action
from ...run.text import duration, percent, si
from ..ledger import Ledger
from ..ledger.evaluations import Curves
from . import breakdown_wording, wording
from .figures import build_report
from .schema import Report

_SHOWN_INCIDENTS = 5
_SHOWN_INTERVENTIONS = 5
_SHOWN_STARTS = 5
_SHOWN_SLOWDOWNS = 4
_SHOWN_RECOVERIES = 3
_SHOWN_CURVES = 20
_WIDTH = 100
_INDENT = 11


def summary_text(ledger: Ledger, report: Report | None = None) -> str:
    """Gives what `outlast report` prints. It builds the report unless it is given one."""
    report = report or build_report(ledger)
    rows = figure_rows(report) | {"steering": _steering(ledger), "incidents": _incidents(ledger)}
    rows["slowdowns"] = [describe_slowdown(each) for each in ledger.slowdowns[-_SHOWN_SLOWDOWNS:]]
    parts = [rows_text(rows)]
    if breakdown := report["breakdown"]:
        parts.append(table_text(breakdown_wording.table(breakdown)))
        parts.append(rows_text({"breakdown": breakdown_wording.notes(breakdown)}))
    table, notes = wording.starts(report, _SHOWN_STARTS)
    if table:
        parts.append(table_text(table))
    last_rows = {
        "" if table else "starts": notes,
        "verdict": wording.verdict(report, _SHOWN_RECOVERIES),
        "change": [wording.advice(report), *breakdown_wording.advice(breakdown)],
    }
    return "\n".join([*parts, rows_text(last_rows)])


def drill_failure(ledger: Ledger) -> str | None:
    """Says why a run with injected faults has failed even if it finished, or gives None."""
    if ledger.run.fired_faults and ledger.recovered_losses.verdict == "failed":
        return (
            "THE DRILL FAILED: steps that were done again after a recovery gave other losses. "
            "Do not trust a long run to this set-up until the cause is found."
        )
    return None


def figure_rows(report: Report) -> dict[str, list[str]]:
    """Gives the rows that a real run's summary shares with a simulated one's."""
    tokens = f", {si(report['tokens'])} tokens" if report["tokens"] else ""
    steps = f"{wording.steps(report['steps'])}{tokens}"
    if (fork := report["forked_from"]) and report["steps"] is not None:
        steps = f"{report['steps']:,}; since the fork, {report['steps'] - fork['step']:,}{tokens}"
    return {
        "steps": [steps],
        "loss": _loss(report),
        "validation": _latest(report["validation"])
        + wording.validation_breaks(report)[:_SHOWN_CURVES],
        "scores": _latest(report["scores"]),
        "speed": _speed(report),
        "MFU": _mfu(report),
        "goodput": _goodput(report),
        "ETTR": _ettr(report),
        "time": _time(report),
        "cost": _cost(report),
        "MTTF": _mttf(report),
    }


def rows_text(rows: dict[str, list[str]]) -> str:
    """Sets each name beside its wrapped paragraphs. A row with no paragraphs is left out."""
    lines = []
    for name, paragraphs in rows.items():
        wrapped = [line for text in paragraphs for line in textwrap.wrap(text, _WIDTH - _INDENT)]
        lines += [f"{'' if n else name:<{_INDENT}}{line}" for n, line in enumerate(wrapped)]
    return "\n".join(lines)


def table_text(table: list[list[str]]) -> str:
    """Aligns a table: its first column to the left, and the others to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in table
    )


def _loss(report: Report) -> list[str]:
    if report["loss"] is None:
        return []
    line = f"{report['loss']:.4f}"
    if report["grad_norm"] is not None:
        line += f"; gradient norm {report['grad_norm']:.3g}"
    if report["lr"] is not None:
        line += f"; learning rate {report['lr']:.3g}"
    return [line]


def _latest(curves: Curves) -> list[str]:
    """Gives each curve's last value, with a line for each step at which some end."""
    by_step: dict[int, list[str]] = {}
    for name, curve in list(curves.items())[:_SHOWN_CURVES]:
        step, value = curve[-1]
        by_step.setdefault(step, []).append(f"{name} {value:.4f}")
    lines = [f"{', '.join(values)} (step {step:,})" for step, values in by_step.items()]
    if len(curves) > _SHOWN_CURVES:
        lines.append(f"… {len(curves) - _SHOWN_CURVES:,} more, which --json lists")
    return lines


def _speed(report: Report) -> list[str]:
    if report["step_seconds"] is None:
        return []
    rate = f", {si(report['tokens_per_second'])} tokens/s" if report["tokens_per_second"] else ""
    return [f"{report['step_seconds']:.3g} s per step{rate}"]


def _mfu(report: Report) -> list[str]:
    if report["mfu"] is None:
        return []
    line = f"{percent(report['mfu'])} per step, {percent(report['mfu_end_to_end'])} end to end"
    if report["hfu"] is not None:
        line += f"; {percent(report['mfu_full_attention'])} counting full attention"
        line += f"; hardware {percent(report['hfu'])}"
    return [line, f"on {wording.devices(report)}; {wording.mfu_basis(report)}"]


def _goodput(report: Report) -> list[str]:
    if report["goodput"] is None:
        return ["unknown"]
    return [f"{wording.goodput(report)} {wording.goodput_basis(report)}"]


def _ettr(report: Report) -> list[str]:
    if report["ettr"] is None:
        return ["unknown"]
    line = f"{percent(report['ettr'])} of {duration(report['wall_seconds'])}"
    if report["seconds"]["queued"]:
        line += f"; {percent(report['ettr_without_queue'])} without queueing"
    if report["seconds"]["discarded"]:
        line += f"; {percent(report['ettr_with_discarded'])} counting discarded steps"
    if report["stopped_seconds"]:
        line += f"; {duration(report['stopped_seconds'])} stopped as asked is left out"
    if report["ettr_is_upper_bound"]:
        return [f"at most {line}: the script reports no steps, so all its running time counts"]
    return [line]


def _time(report: Report) -> list[str]:
    spent = sorted(report["seconds"].items(), key=lambda item: -item[1])
    return [
        f"{wording.LABELS[name]:<18} {duration(seconds):>9} {seconds / report['wall_seconds']:7.2%}"
        for name, seconds in spent
        if seconds >= 0.05
    ]


def _cost(report: Report) -> list[str]:
    hours, money = report["gpu_hours"], report["dollars"]
    paid = f"{wording.amount(hours['paid'])} {wording.hours_unit(report)}"
    at_most, at_least = ("at most ", "at least ") if report["ettr_is_upper_bound"] else ("", "")
    line = f"{paid}, spares included: {at_most}{percent(report['paid_share'])} productive"
    line += f", {at_least}{wording.amount(hours['lost'])} lost"
    if money:
        line += f" ({wording.dollars(money['lost'])} of {wording.dollars(money['paid'])})"
    return [line] if hours["paid"] else []


def _mttf(report: Report) -> list[str]:
    mttf, rates = report["mttf_seconds"], report["failure_rates"]
    if not rates["failures"]:
        return [f"{wording.mttf_value(mttf)}: no failure yet"]
    interval = f"{mttf['confidence']:.0%} interval {wording.mttf_range(mttf)}"
    line = f"{wording.mttf_value(mttf)} ({interval})"
    if rates["per_1000_node_days"]:
        line += f"; {wording.amount(rates['per_1000_node_days'])} failures per 1,000 node-days"
    return [line]


def _steering(ledger: Ledger) -> list[str]:
    lines = [
        f"{each.describe()} ({each.by})" if each.by else each.describe()
        for each in ledger.interventions
    ]
    if (hidden := len(lines) - 1 - _SHOWN_INTERVENTIONS) > 1:
        lines[1 : 1 + hidden] = [f"… {hidden:,} more, which --json and --html list"]
    return lines


def _incidents(ledger: Ledger) -> list[str]:
    interruptions = ledger.interruptions
    planned = sum(each.incident.planned for each in interruptions)
    heading = f"{len(interruptions):,}"
    if planned:
        heading += f", {planned:,} of them planned"
    if len(interruptions) > _SHOWN_INCIDENTS:
        heading += f"; the {_SHOWN_INCIDENTS} that cost most:"
    costliest = sorted(interruptions, key=lambda each: -each.lost_seconds)[:_SHOWN_INCIDENTS]
    return [heading] + [
        f"{incident_and_action(each.incident)}; "
        f"{duration(each.downtime_seconds)} down, {wording.steps_lost(each.steps_lost)}"
        for each in sorted(costliest, key=lambda each: each.at)
    ]
