"""The whole plan, as data. Its fields are those of `outlast plan --json`."""

import math
from dataclasses import dataclass

from ..data import source_tokens
from ..directory import RunDirectory
from ..errors import UserError
from ..journal.reading import read_state
from ..journal.speed import mfu
from ..model.arithmetic import datasheet_peak, flops_per_token, parameters
from ..model.layout import Layout
from ..saving.host_memory import HostMemory, host_memory
from ..schedule import TrainingSchedule
from ..schedule.data import data_ahead, validation_ahead
from ..schedule.validation_cost import ValidationCost
from ..schedule.values import with_values
from ..settings import Settings
from .cards import Card
from .fit import Fit, fit
from .measured import Measured, Source, timing
from .memory import Memory, memory
from .ranking import Candidate, rank_layouts
from .saving import Saving, checkpoint_bytes, checkpoints_kept, saving
from .speed import ERROR, StepTime, bubble_share
from .stage import stages
from .traffic import Kind, Traffic, traffic


@dataclass(frozen=True)
class StagePlan:
    """What one GPU of a pipeline stage holds, computes and sends in one step."""

    layers: int
    parameters: int
    matmul_flops: int
    peak_memory_bytes: int
    memory: Memory
    traffic: dict[Kind, Traffic]


@dataclass(frozen=True)
class Estimate:
    """The time and cost of a run with no failures."""

    step_seconds: float
    source: Source
    method: str
    step: StepTime | None
    """Its parts, in estimated proportions. None for a measured device that has no estimate."""
    mfu: float
    mfu_range: tuple[float, float]
    """It has no width where the step was measured."""
    peak_flops: float
    run_seconds: float
    validation_seconds: float | None
    """Its part of `run_seconds`. None, and left out of that, if the data cannot be found."""
    gpu_hours: float
    """The spares' too."""
    price: float
    cost: float
    saving: Saving


@dataclass(frozen=True)
class SourcePlan:
    """How much of one data source the run will read."""

    name: str
    weight: float
    tokens: int
    epochs: float


@dataclass(frozen=True)
class Alternative:
    """A layout that fits, and the overrides that select it."""

    layout: Layout
    micro_batch: int
    recompute: str
    peak_memory_bytes: int
    mfu: float | None
    source: Source | None
    overrides: list[str]


@dataclass(frozen=True)
class Plan:
    """Everything that `outlast plan` shows."""

    parameters: int
    flops_per_token: int
    peak_memory_bytes: int
    fits: bool
    tokens: int
    gpu: Card
    layout: Layout
    bubble: float
    fit: Fit
    stages: list[StagePlan]
    host_memory: HostMemory
    checkpoint_bytes: int
    checkpoints_kept: int
    estimate: Estimate | None
    """None where the card has no published peak for the precision."""
    sources: list[SourcePlan]
    sources_unknown: str | None
    """Why there are no sources."""
    layouts: list[Alternative]
    warnings: list[str]
    version: int = 1


def own_part(settings: Settings) -> Settings:
    """Gives a fork's settings the length of its own steps. Any other run's stay as they are."""
    state = read_state(RunDirectory.of(settings).journal)
    if not state.forked_at:
        return settings
    schedule = TrainingSchedule.of(settings, state)
    tokens = schedule.tokens(schedule.last_step) - schedule.tokens(state.forked_at)
    return with_values(settings, {"train.tokens": max(tokens, 1), "train.batch_ramp": []})


def make_plan(
    settings: Settings, card: Card, price: float, layouts: int, measured: Measured | None = None
) -> Plan:
    """Plans a run on `card` at `price` per GPU-hour, with up to `layouts` alternatives.

    With `measured`, every time comes from that, and `card` decides only the memory and traffic.
    """
    layout, room = Layout.of(settings, settings.ranks), fit(settings, card)
    sequences = sum(size.steps * size.sequences for size in settings.train.batch_sizes())
    tokens = sequences * settings.train.seq_len
    sources, unknown = _sources(settings, tokens)
    past = None if unknown else read_state(RunDirectory.of(settings).journal)
    validation = validation_ahead(settings, past) if past else None
    return Plan(
        parameters=parameters(settings.model),
        flops_per_token=flops_per_token(settings.model, settings.train.seq_len),
        peak_memory_bytes=room.peak_bytes,
        fits=room.fits,
        tokens=tokens,
        gpu=card,
        layout=layout,
        bubble=bubble_share(layout),
        fit=room,
        stages=[
            StagePlan(
                stage.layers,
                stage.parameters,
                stage.matmul_flops_per_step,
                memory(stage).total,
                memory(stage),
                traffic(stage, card),
            )
            for stage in stages(settings, layout)
        ],
        host_memory=host_memory(settings),
        checkpoint_bytes=checkpoint_bytes(settings),
        checkpoints_kept=checkpoints_kept(settings),
        estimate=_estimate(settings, layout, card, price, measured, validation),
        sources=sources,
        sources_unknown=unknown,
        layouts=_alternatives(settings, card, layouts, measured),
        warnings=[validation.warning] if validation and validation.warning else [],
    )


def _estimate(
    settings: Settings,
    layout: Layout,
    card: Card,
    price: float,
    measured: Measured | None,
    validation: ValidationCost | None,
) -> Estimate | None:
    step, peak = timing(settings, layout, card, measured), _peak(settings, card, measured)
    if not step or not peak:
        return None
    cluster, seconds = settings.cluster, 0.0
    for size in settings.train.batch_sizes():
        smaller = layout.for_batch(size.sequences, settings.train.micro_batch)
        seconds += size.steps * (timing(settings, smaller, card, measured) or step).seconds
    steps = sum(size.steps for size in settings.train.batch_sizes())  # of a fork, its own
    every = settings.data.validate_every_steps
    times = math.ceil(steps / every) if every else 0
    validating = validation.steps * times * step.seconds if validation else None
    seconds += validating or 0.0
    gpu_hours = (cluster.nodes + cluster.spares) * cluster.ranks_per_node * seconds / 3600
    error = 0 if step.source == "measured" else ERROR
    return Estimate(
        step_seconds=step.seconds,
        source=step.source,
        method=step.method,
        step=step.parts,
        mfu=_mfu(settings, step.seconds, peak),
        mfu_range=(
            _mfu(settings, step.seconds * (1 + error), peak),
            _mfu(settings, step.seconds * (1 - error), peak),
        ),
        peak_flops=peak,
        run_seconds=seconds,
        validation_seconds=validating,
        gpu_hours=gpu_hours,
        price=price,
        cost=gpu_hours * price,
        saving=saving(settings, step.seconds),
    )


def _peak(settings: Settings, card: Card, measured: Measured | None) -> float | None:
    return measured.peak_flops if measured else datasheet_peak(card.name, settings.train.precision)


def _mfu(settings: Settings, step_seconds: float, peak: float) -> float:
    flops = flops_per_token(settings.model, settings.train.seq_len) * settings.tokens_per_step
    share = mfu(flops, step_seconds, settings.ranks * peak)
    assert share is not None
    return share


def _alternatives(
    settings: Settings, card: Card, count: int, measured: Measured | None
) -> list[Alternative]:
    found = [_alternative(one, card, measured) for one in rank_layouts(settings, card, count)]
    return sorted(found, key=lambda one: -(one.mfu or 0)) if measured else found


def _alternative(found: Candidate, card: Card, measured: Measured | None) -> Alternative:
    settings, peak = found.settings, _peak(found.settings, card, measured)
    step = timing(settings, found.layout, card, measured)
    if step and step.source == "scaled" and not step.parts:  # FLOPs cannot tell layouts apart
        step = None
    return Alternative(
        found.layout,
        settings.train.micro_batch,
        settings.train.recompute,
        found.fit.peak_bytes,
        _mfu(settings, step.seconds, peak) if step and peak else None,
        step.source if step else None,
        found.overrides,
    )


def _sources(settings: Settings, tokens: int) -> tuple[list[SourcePlan], str | None]:
    """Gives each source's epochs, or else none and the reason that they are unknown."""
    try:
        past = read_state(RunDirectory.of(settings).journal)
        found = source_tokens(settings, data_ahead(settings, past))
    except UserError as error:
        return [], str(error)
    if empty := [source.name for source in found if source.weight and not source.tokens]:
        return [], f"{empty[0]} has no tokens to train on."
    plans = [
        SourcePlan(name, weight, size, epochs=tokens * weight / max(size, 1))
        for name, weight, size in found
    ]
    return plans, None
