"""An estimate of a step's time: the slowest stage's kernels, the traffic in their way, the bubble.

docs/benchmarks.md gives the method, and its error against published steps.
"""

from dataclasses import dataclass

from ..model.layout import Layout
from ..settings import Settings
from .cards import Card
from .compute import Rates, micro_batch_seconds, update_seconds
from .stage import Stage, distinct_stages
from .traffic import Kind, traffic

ERROR = 0.05
"""The estimate is within this share of each published step, so an MFU is given as such a range."""

# The share of tensor-parallel traffic's time that overlapping saves. It is far from all, since the
# matmuls are cut into pieces and share the GPU. This is fitted to the published steps.
TENSOR_OVERLAP_GAIN = 0.3
# Without user buffers, Megatron overlaps only 4 of a layer's 10 collectives.
_OVERLAPPED_BY_MEGATRON = 0.4
# Traffic in the background takes about 16 of an H100's 132 multiprocessors from the kernels.
_BACKGROUND_COST = 0.12


@dataclass(frozen=True)
class StepTime:
    """A step's estimated seconds on the slowest stage, by what they are spent on."""

    compute: float
    """The sum of `forward`, `backward` and `optimizer`."""
    communication: float
    """The sum of `exposed`."""
    bubble: float
    forward: float
    backward: float
    optimizer: float
    exposed: dict[Kind, float]
    """What each kind of parallelism's traffic adds to the step, after overlap."""

    @property
    def total(self) -> float:
        return self.compute + self.communication + self.bubble


def bubble_share(layout: Layout) -> float:
    """Gives the share of a step that a stage spends filling and draining the pipeline."""
    idle = layout.pipeline - 1
    return idle / (layout.micro_batches * layout.virtual_stages + idle)


def step_time(settings: Settings, layout: Layout, card: Card) -> StepTime | None:
    """Estimates a step's time. Gives None if the card has no published peak for the precision."""
    rates = Rates.of(card, settings.train.precision)
    if rates is None:
        return None
    # The slowest stage sets the pace: the last, with its output layer, or one with a layer more.
    times = (_on_stage(stage, card, rates) for stage in distinct_stages(settings, layout))
    return max(times, key=lambda time: time.total)


def _on_stage(stage: Stage, card: Card, rates: Rates) -> StepTime:
    layout, passes = stage.layout, micro_batch_seconds(stage, rates)
    exposed = {
        kind: _exposed_seconds(kind, sent.seconds, stage, passes.total)
        for kind, sent in traffic(stage, card).items()
    }
    forward, backward = (layout.micro_batches * one for one in (passes.forward, passes.backward))
    in_the_pipeline = forward + backward + sum(exposed.values()) - exposed.get("data", 0)
    share, optimizer = bubble_share(layout), update_seconds(stage, rates)
    return StepTime(
        compute=forward + backward + optimizer,
        communication=sum(exposed.values()),
        bubble=in_the_pipeline * share / (1 - share),
        forward=forward,
        backward=backward,
        optimizer=optimizer,
        exposed=exposed,
    )


def _exposed_seconds(kind: Kind, seconds: float, stage: Stage, micro_batch: float) -> float:
    """Gives what traffic that takes `seconds` by itself adds to the step."""
    if kind == "tensor":
        overlapped = 1.0 if stage.user_buffers else _OVERLAPPED_BY_MEGATRON
        return seconds * (1 - overlapped * TENSOR_OVERLAP_GAIN)
    hidden = 0.0
    if kind == "data" and stage.settings.parallel.overlap_data:
        hidden = _hidden_data_seconds(stage, seconds, micro_batch)
    elif kind == "pipeline" and stage.layout.virtual_stages > 1:  # only that schedule overlaps
        hidden = min(seconds, micro_batch * stage.layout.micro_batches)
    return seconds - hidden * (1 - _BACKGROUND_COST)


def _hidden_data_seconds(stage: Stage, seconds: float, micro_batch: float) -> float:
    """Gathering hides behind the first forward pass, and reducing behind the last backward one."""
    parallel, layout = stage.settings.parallel, stage.layout
    window = micro_batch * (layout.interleave_group if layout.virtual_stages > 1 else 1)
    # Nothing hides the bucket that is needed first and finished last, which holds the embedding.
    bucket = min(max(parallel.bucket_size, stage.weights.vocab_matrix) / stage.parameters, 1)
    return min(window, seconds * (1 - bucket))
