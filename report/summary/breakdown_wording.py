"""The words and tables for a step's breakdown, which the text summary and the HTML page share."""

from ...run.journal.parts import COMPUTE, PARTS, Part
from ...run.text import percent, plural
from .schema import BreakdownFields, SlowGroup, SlowRank

LABELS: dict[Part, str] = {
    "data": "data loading",
    "forward": "forward",
    "backward": "backward",
    "optimizer": "optimizer",
    "tensor_parallel": "tensor-parallel traffic",
    "context_parallel": "context-parallel traffic",
    "data_parallel": "data-parallel traffic",
    "pipeline_parallel": "pipeline traffic",
    "bubble": "pipeline bubble",
    "sync": "agreeing on the step",
    "saving": "saving",
    "callbacks": "callbacks and checks",
}
# A part below this share of the step, measured and planned, has no row.
_WORTH_A_ROW = 0.0005
_SHOWN_SUSPECTS = 3


def seconds(value: float) -> str:
    return f"{value:.4f}" if abs(value) < 1 else f"{value:.3f}"


def shown_parts(breakdown: BreakdownFields) -> list[Part]:
    columns = [*breakdown["stages"], breakdown["predicted"] or {}]
    least = _WORTH_A_ROW * breakdown["step_seconds"]
    return [part for part in PARTS if any(each.get(part, 0.0) >= least for each in columns)]


def table(breakdown: BreakdownFields) -> list[list[str]]:
    """Gives the slowest stage's parts, with the plan's if there is one, headings first."""
    step, predicted = breakdown["step_seconds"], breakdown["predicted"]

    def row(name: str, measured: float, planned: float | None) -> list[str]:
        cells = [name, seconds(measured), f"{measured / step:.1%}"]
        return [*cells, seconds(planned) if planned else "-"] if predicted else cells

    rows = [["step (s)", "measured", "share", *(["plan"] if predicted else [])]]
    for part in shown_parts(breakdown):
        rows.append(
            row(LABELS[part], breakdown["parts"][part], predicted[part] if predicted else None)
        )
    rows.append(row("unaccounted", breakdown["unaccounted_seconds"], None))
    return [*rows, row("whole step", step, sum(predicted.values()) if predicted else None)]


def stages_table(breakdown: BreakdownFields) -> list[list[str]]:
    """Gives each stage's parts, headings first."""
    stages = breakdown["stages"]
    rows = [
        [LABELS[part], *(seconds(stage[part]) for stage in stages)]
        for part in shown_parts(breakdown)
    ]
    return [["stage", *map(str, range(len(stages)))], *rows]


def notes(breakdown: BreakdownFields) -> list[str]:
    """Says which steps were measured, what cannot be seen, and who was slowest."""
    lines = [
        f"the mean of {plural(breakdown['steps'], 'measured step')} of attempt "
        f"{breakdown['attempt']}, up to step {breakdown['step']:,}"
    ]
    if breakdown["predicted"] is None:
        lines[0] += "; plan has no estimate for this device"
    work = [sum(stage[part] for part in COMPUTE) for stage in breakdown["stages"]]
    if len(work) > 1:
        lines.append(
            f"the table is of stage {breakdown['slowest_stage']}, which computes longest: "
            f"{seconds(max(work))} s, against {seconds(min(work))} s in stage "
            f"{work.index(min(work))}"
        )
    if breakdown["has_user_buffers"]:
        lines.append(
            "tensor-parallel traffic in Transformer Engine's user buffers cannot be seen, and is "
            "part of forward and backward"
        )
    lines += map(slow_rank, breakdown["slowest_ranks"][:_SHOWN_SUSPECTS])
    lines += map(slow_group, breakdown["slowest_groups"][:_SHOWN_SUSPECTS])
    return lines


def slow_rank(slow: SlowRank) -> str:
    where = f" on {slow['node']}" if slow["node"] else ""
    return (
        f"rank {slow['rank']}{where} is slowest in {LABELS[slow['part']]}: "
        f"{seconds(slow['seconds'])} s, against a median of {seconds(slow['usual_seconds'])} s"
    )


def slow_group(slow: SlowGroup) -> str:
    ranks = [str(rank) for rank in slow["ranks"]]
    if len(ranks) > 4:  # they are evenly spaced
        ranks[2:-1] = ["…"]
    text = (
        f"the group of ranks {', '.join(ranks)} is slowest in {LABELS[slow['part']]}: at least "
        f"{seconds(slow['seconds'])} s, against a median of {seconds(slow['usual_seconds'])} s"
    )
    if slow["rank"] is None:
        return text
    where = f" on {slow['node']}" if slow["node"] else ""
    return f"{text}; rank {slow['rank']}{where} alone is slow in its other groups too"


def advice(breakdown: BreakdownFields | None) -> list[str]:
    change = breakdown["advice"] if breakdown else None
    return [f"{change['text']} At stake: {percent(change['share'])} of a step."] if change else []
