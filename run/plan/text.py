"""A plan as people read it."""

from collections.abc import Iterator, Sequence
from dataclasses import astuple, fields

from ..settings import Settings
from ..text import duration, plural, si, size
from .memory import Memory
from .saving import COPY_RATE, DISK_RATE
from .speed import ERROR
from .summary import Alternative, Estimate, Plan


def plan_lines(plan: Plan, settings: Settings) -> Iterator[str]:
    """Gives the plan's sections as lines of text, each indented under its heading."""
    sections = (_counts, _gpu_memory, _traffic, _time, _saving, _sources, _layouts)
    for number, section in enumerate(sections):
        if lines := list(section(plan, settings)):
            if number > 0:
                yield ""
            yield lines[0]
            yield from (f"  {line}" for line in lines[1:])


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for first, *rest in rows:
        yield "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])


def _tokens(count: int) -> str:
    return si(count).replace("G", "B")


def _counts(plan: Plan, settings: Settings) -> Iterator[str]:
    cluster, train = settings.cluster, settings.train
    spares = f" and {plural(cluster.spares, 'spare')}" if cluster.spares else ""
    gpus = f"{cluster.ranks_per_node} x {plan.gpu.name}"
    yield f"{plural(cluster.nodes, 'node')}{spares}, each with {gpus}"
    yield f"{plan.parameters:,} parameters; {si(plan.flops_per_token, ' ')}FLOP per token (causal)"
    sizes = (f"{plural(each.steps, 'step')} of {each.sequences:,}" for each in train.batch_sizes())
    yield f"{_tokens(plan.tokens)} tokens: {', then '.join(sizes)} sequences of {train.seq_len:,}"
    yield (
        f"{plan.layout}; micro-batches per step: {plan.layout.micro_batches} of "
        f"{plural(train.micro_batch, 'sequence')}; pipeline bubble {plan.bubble:.1%}"
    )


def _gpu_memory(plan: Plan, settings: Settings) -> Iterator[str]:
    yield "Memory per GPU (estimated)"
    yield from _table(
        [
            ["stage", "layers", *(field.name for field in fields(Memory)), "peak"],
            *(
                [
                    str(index),
                    str(stage.layers),
                    *map(size, (*astuple(stage.memory), stage.peak_memory_bytes)),
                ]
                for index, stage in enumerate(plan.stages)
            ),
        ]
    )
    fit = plan.fit
    if fit.worst_nodes < settings.cluster.nodes:
        yield f"Shrunk to {plural(fit.worst_nodes, 'node')}, the peak is {size(fit.worst_bytes)}."
    yield (
        f"{'Fits' if plan.fits else 'DOES NOT FIT'}: {size(fit.worst_bytes + fit.reserve_bytes)} "
        f"of {size(fit.capacity_bytes)}, with {size(fit.reserve_bytes)} assumed for CUDA, NCCL "
        "and fragmentation."
    )


def _traffic(plan: Plan, _: Settings) -> Iterator[str]:
    rows = []
    for kind in plan.stages[0].traffic:
        sent = max((stage.traffic[kind] for stage in plan.stages), key=lambda one: one.bytes)
        link = "in the node" if sent.link == "node" else "network"
        rows.append([kind, link, size(sent.bytes), f"{sent.seconds:.3f} s"])
    if rows:
        yield "Traffic per GPU and step, on the busiest stage (times estimated, before overlap)"
        yield from _table([["parallelism", "link", "sent", "time"], *rows])


def _time(plan: Plan, settings: Settings) -> Iterator[str]:
    precision, estimate = settings.train.precision, plan.estimate
    if estimate is None:
        yield f"Time, cost and save intervals are unknown: the card has no listed {precision} peak."
        return
    yield from _step(estimate, settings)
    spares = ", spares included" if settings.cluster.spares else ""
    yield (
        f"{duration(estimate.run_seconds)} without failures; {si(estimate.gpu_hours)} GPU-hours"
        f"{spares}; ${si(estimate.cost)} at ${estimate.price:.2f} each"
    )
    if estimate.validation_seconds:
        yield f"Validation takes {duration(estimate.validation_seconds)} of that."


def _step(estimate: Estimate, settings: Settings) -> Iterator[str]:
    step, seconds, (low, high) = estimate.step, estimate.step_seconds, estimate.mfu_range
    if is_estimated := estimate.source == "estimated":
        yield f"Time and cost (estimated, by a method within {ERROR:.0%} of five published steps)"
    else:
        yield f"Time and cost (the step is {estimate.method}; the rest follows from it)"
    line = f"{seconds:.2f} s per step" if is_estimated else f"{seconds:.4g} s per step"
    if step:
        line += "" if is_estimated else ", in estimated proportions"
        line += (
            f": computing {step.compute:.2f}, "
            f"communication not hidden {step.communication:.2f}, bubble {step.bubble:.2f}"
        )
    yield line
    share = f"{100 * low:.0f} to {high:.0%}" if is_estimated else f"{estimate.mfu:.1%}"
    peak = estimate.peak_flops / 1e12
    yield (
        f"{si(settings.tokens_per_step / seconds)} tokens/s; MFU {share} of the dense "
        f"{settings.train.precision} peak of {peak:,.{0 if peak >= 10 else 2}f} TFLOP/s"
    )


def _saving(plan: Plan, settings: Settings) -> Iterator[str]:
    host = plan.host_memory
    snapshots = 0 if settings.checkpoint.memory_every_steps == 0 else host.snapshots
    standby = 0 if settings.recovery.standby is False else host.standby
    yield "Saving (estimated)"
    yield (
        f"{size(plan.checkpoint_bytes)} per checkpoint; "
        f"{size(plan.checkpoint_bytes * plan.checkpoints_kept)} for the "
        f"{plan.checkpoints_kept:,} that are kept"
    )
    yield (
        f"{size(host.base + snapshots + standby)} of host memory per node: "
        f"ranks {size(host.base)}, snapshots {size(snapshots)}, warm standby {size(standby)}"
    )
    if plan.estimate:
        yield from _intervals(plan.estimate)


def _intervals(estimate: Estimate) -> Iterator[str]:
    saving = estimate.saving
    steps = saving.memory_every_steps
    snapshot = f"a snapshot every {plural(steps, 'step')}" if steps else "no snapshots"
    yield (
        f"At an MTTF of {duration(saving.mttf_seconds)}: {snapshot}, "
        f"a checkpoint every {plural(saving.disk_every_steps, 'step')}"
    )
    yield (
        f"Copying takes at most {saving.snapshot_overhead:.3%} of the time, "
        f"and redone steps {saving.redone_share:.3%}"
    )
    yield (
        f"Assumes {size(COPY_RATE)}/s from each GPU to the host, "
        f"and {size(DISK_RATE)}/s from each node to disk."
    )


def _sources(plan: Plan, _: Settings) -> Iterator[str]:
    yield "Data"
    if plan.sources_unknown:
        yield f"Epochs are unknown: {plan.sources_unknown}"
        return
    rows = [
        [s.name, f"{s.weight:.1%}", _tokens(s.tokens), f"{s.epochs:,.2f}"] for s in plan.sources
    ]
    yield from _table([["source", "share", "tokens", "epochs"], *rows])
    yield from (f"Warning: {warning}" for warning in plan.warnings)


def _layouts(plan: Plan, settings: Settings) -> Iterator[str]:
    if not plan.layouts:
        yield "No layout fits. Use more GPUs, a larger card or a shorter train.seq_len."
        return
    is_measured = plan.estimate and plan.estimate.source != "estimated"
    order = ", fastest first" + ("" if is_measured else " (estimated)")
    yield "Layouts that fit" + (order if any(other.mfu for other in plan.layouts) else "")
    rows = [["layout", "micro-batch", "recompute", "peak", "MFU"]]
    for other in plan.layouts:
        mark = " (this one)" if _is_set(other, plan, settings) else ""
        source = f" {other.source:>8}" if is_measured and other.source else ""
        rows.append(
            [
                f"{other.layout}{mark}",
                str(other.micro_batch),
                other.recompute,
                size(other.peak_memory_bytes),
                f"{other.mfu:.1%}{source}" if other.mfu else "unknown",
            ]
        )
    yield from _table(rows)
    if not _is_set(plan.layouts[0], plan, settings):
        yield f"For the first: {' '.join(plan.layouts[0].overrides)}"


def _is_set(other: Alternative, plan: Plan, settings: Settings) -> bool:
    return (other.layout, other.recompute) == (plan.layout, settings.train.recompute)
