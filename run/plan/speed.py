"""An estimate of a step's time. Every rate here is assumed: none was measured on a GPU."""

from dataclasses import dataclass

from ..model.arithmetic import datasheet_peak
from ..model.layout import Layout
from ..settings import Settings
from .cards import Card
from .stage import Stage, distinct_stages
from .traffic import traffic

# Shares of the datasheet's peak that a layer reaches when it waits for nothing.
KERNEL_EFFICIENCY = {"bf16": 0.62, "fp8": 0.45}
# The host's time to launch a layer's kernels, forward and backward. Small layers wait for it.
LAUNCH_SECONDS = 1.5e-3
# Shares of tensor-parallel traffic that matmuls hide. Megatron alone overlaps 4 collectives in 10.
HIDDEN_BY_ENGINE, HIDDEN_BY_MEGATRON = 0.75, 0.4


@dataclass(frozen=True)
class StepTime:
    """A step's estimated seconds, by what they are spent on."""

    compute: float
    """On the slowest stage."""
    communication: float
    """What computation does not hide."""
    bubble: float

    @property
    def total(self) -> float:
        return self.compute + self.communication + self.bubble


def bubble_share(layout: Layout) -> float:
    """Gives the share of a step that a stage spends filling and draining the pipeline."""
    idle = layout.pipeline - 1
    return idle / (layout.micro_batches * layout.virtual_stages + idle)


def step_time(settings: Settings, layout: Layout, card: Card) -> StepTime | None:
    """Estimates a step's time. Gives None if the card has no published peak for the precision."""
    precision = settings.train.precision
    peak, bf16_peak = datasheet_peak(card.name, precision), datasheet_peak(card.name, "bf16")
    if not peak or not bf16_peak:
        return None
    rate, bf16_rate = peak * KERNEL_EFFICIENCY[precision], bf16_peak * KERNEL_EFFICIENCY["bf16"]

    def micro_batch_seconds(stage: Stage) -> float:
        layers = stage.layer_flops / rate + stage.attention_flops / bf16_rate
        return max(layers, stage.layers * LAUNCH_SECONDS) + stage.output_flops / bf16_rate

    # The slowest stage sets the pace: the last, with its output layer, or one with a layer more.
    stage = max(distinct_stages(settings, layout), key=micro_batch_seconds)
    micro_batch = micro_batch_seconds(stage)
    compute = micro_batch * layout.micro_batches

    seconds = {kind: sent.seconds for kind, sent in traffic(stage, card).items()}
    hidden = HIDDEN_BY_ENGINE if stage.user_buffers else HIDDEN_BY_MEGATRON
    waiting = seconds.get("tensor", 0) * (1 - hidden)
    waiting += seconds.get("context", 0)
    if layout.virtual_stages == 1:  # only the interleaved schedule overlaps its transfers
        waiting += seconds.get("pipeline", 0)
    share = bubble_share(layout)
    bubble = (compute + waiting) * share / (1 - share)
    waiting += _exposed_data_seconds(stage, seconds.get("data", 0), micro_batch)
    return StepTime(compute, waiting, bubble)


def _exposed_data_seconds(stage: Stage, seconds: float, micro_batch: float) -> float:
    """Gives the part of the data-parallel traffic's time that computation does not hide.

    Gathering hides behind the first forward pass, and reducing behind the last backward one.
    """
    parallel, layout = stage.settings.parallel, stage.layout
    if not parallel.overlap_data:
        return seconds
    window = micro_batch * (layout.interleave_group if layout.virtual_stages > 1 else 1)
    # Nothing hides the bucket that is needed first and finished last, which holds the embedding.
    bucket = min(max(parallel.bucket_size, stage.weights.vocab_matrix) / stage.parameters, 1)
    return max(seconds - window, seconds * bucket)
