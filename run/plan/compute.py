"""An estimate of the time that one GPU's kernels take, when they wait for no other GPU.

Matmuls and attention are bound by arithmetic, and all else by the bytes that it reads and writes.
docs/benchmarks.md says where each rate comes from.
"""

from dataclasses import dataclass

from ..model.arithmetic import TRAINING_PASSES, datasheet_peak
from .cards import Card
from .stage import Stage

# Shares of the datasheet's figures that kernels sustain on a card that is at its power limit.
MATMUL_EFFICIENCY = {"bf16": 0.66, "fp8": 0.61}
ATTENTION_EFFICIENCY = 0.43
MEMORY_EFFICIENCY = 0.85
# The host's time to launch a layer's kernels, forward and backward. Small layers wait for it.
LAUNCH_SECONDS = 1.5e-3

# Adam reads a gradient and updates three fp32 values. The norm, clipping and the cast add more.
_UPDATE_BYTES = 28 + 18


@dataclass(frozen=True)
class Rates:
    """What a card sustains, in FLOP/s and in bytes per second."""

    layer_matmul: float
    """In the run's precision."""
    bf16_matmul: float
    attention: float
    memory: float

    @classmethod
    def of(cls, card: Card, precision: str) -> "Rates | None":
        """Gives None if the card has no published peak for the precision."""
        peak, bf16_peak = datasheet_peak(card.name, precision), datasheet_peak(card.name, "bf16")
        if not peak or not bf16_peak:
            return None
        return cls(
            layer_matmul=peak * MATMUL_EFFICIENCY[precision],
            bf16_matmul=bf16_peak * MATMUL_EFFICIENCY["bf16"],
            attention=bf16_peak * ATTENTION_EFFICIENCY,
            memory=card.memory_rate * MEMORY_EFFICIENCY,
        )


@dataclass(frozen=True)
class Passes:
    """One micro-batch's seconds on one stage. Recomputation counts as backward."""

    forward: float
    backward: float

    @property
    def total(self) -> float:
        return self.forward + self.backward


def micro_batch_seconds(stage: Stage, rates: Rates) -> Passes:
    """Estimates a micro-batch's time in the stage's layers and its output layer."""
    recompute = stage.settings.train.recompute
    moving = _layer_bytes(stage) / rates.memory
    again = {"none": 0.0, "selective": 0.5, "full": 1.0}[recompute] / TRAINING_PASSES
    layers = stage.layer_flops / rates.layer_matmul + stage.attention_flops / rates.attention
    layers += stage.layers * moving * (1 + again)
    head = stage.output_flops / rates.bf16_matmul + _loss_bytes(stage) / rates.memory

    # The forward pass is a third of the work, before any of it is done again.
    once = TRAINING_PASSES * 2 * stage.tokens * stage.matrices
    forward = (layers * once / stage.layer_flops + head) / TRAINING_PASSES
    total = max(layers, stage.layers * LAUNCH_SECONDS) + head
    forward *= total / (layers + head)
    return Passes(forward, total - forward)


def update_seconds(stage: Stage, rates: Rates) -> float:
    """Estimates the time to zero all the gradients, and to update this GPU's share."""
    own = stage.parameters // stage.optimizer_ranks
    return (own * _UPDATE_BYTES + stage.parameters * stage.gradient_bytes) / rates.memory


def _layer_bytes(stage: Stage) -> int:
    """Gives what one layer reads and writes outside its matmuls and attention, in both passes."""
    weights, context = stage.weights, stage.layout.context
    queries, keys, ffn = weights.query_width, weights.key_width, weights.ffn_width
    column = stage.tokens * stage.value_bytes
    # Each of the two norms moves 2 values forward and 3 backward, and each residual sum 3 and 3.
    moved = 2 * (5 + 6) * stage.residual_bytes
    moved += (3 + 5) * ffn * column  # SwiGLU
    moved += 4 * (queries + keys) * column  # RoPE
    moved += 2 * (queries + 2 * keys) * column  # joining the three gradients for one matmul
    if context > 1:  # each turn of the ring makes partial results and gradients, to be merged
        moved += context * (8 * queries + 8 * keys) * column
    if stage.settings.train.precision == "fp8":
        # Each matmul's input and output gradient is read twice, and written in both orientations.
        cast = 4 * stage.residual_bytes + (2 * queries + 2 * keys + 3 * ffn) * column
        moved += 3 * cast
    return moved


def _loss_bytes(stage: Stage) -> int:
    """Gives the bytes of the logits, which are read twice, and of their gradient."""
    return 3 * stage.tokens * stage.weights.vocab_width * stage.value_bytes if stage.last else 0
