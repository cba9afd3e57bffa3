"""One GPU's share of the model and of a step. These counts are exact."""

from dataclasses import dataclass
from functools import cached_property

from ..model.arithmetic import TRAINING_PASSES, attention_flops, matmul_flops
from ..model.layout import Layout
from ..model.weights import WeightCounts, weight_counts
from ..settings import Settings
from ..settings.kernels import expected_kernels
from ..settings.padding import padded_seq_len


@dataclass(frozen=True)
class Stage:
    """What one GPU of a pipeline stage holds and computes, by the model's table of weights."""

    settings: Settings
    layout: Layout
    index: int

    @property
    def first(self) -> bool:
        return self.index == 0

    @property
    def last(self) -> bool:
        return self.index == self.layout.pipeline - 1

    @property
    def ends(self) -> int:
        """How many of the pipeline's two ends it holds."""
        return [self.first, self.last].count(True)

    @cached_property
    def chunks(self) -> tuple[int, ...]:
        """The layers of each virtual stage."""
        return self.layout.stage_chunks(self.settings.model.layers, self.index)

    @cached_property
    def layers(self) -> int:
        return sum(self.chunks)

    @cached_property
    def engine(self) -> bool:
        """Whether it is expected to run Transformer Engine's kernels."""
        return expected_kernels(self.settings) == "transformer_engine"

    @property
    def user_buffers(self) -> bool:
        return self.engine and self.settings.user_buffers

    @property
    def tokens(self) -> int:
        """The tokens of one micro-batch that this GPU works on."""
        length = padded_seq_len(self.settings, expected_kernels(self.settings))
        return self.settings.train.micro_batch * length // self.layout.context

    @property
    def value_bytes(self) -> int:
        """The size of a weight or an activation. Under fp8, all but matmuls' operands are bf16."""
        return 4 if self.settings.train.precision == "fp32" else 2

    @property
    def operand_bytes(self) -> int:
        """The size of a value that goes into one of a layer's matmuls."""
        return 1 if self.settings.train.precision == "fp8" else self.value_bytes

    @property
    def gradient_bytes(self) -> int:
        return 4 if self.settings.train.gradient_precision == "fp32" else 2

    @property
    def sequence_parallel(self) -> bool:
        return self.settings.sequence_parallel

    @property
    def hidden_bytes(self) -> int:
        """The size of a micro-batch's hidden states, whole, as the matmuls take them."""
        return self.tokens * self.settings.model.hidden * self.value_bytes

    @property
    def residual_bytes(self) -> int:
        """The part of `hidden_bytes` that this GPU holds between the matmuls."""
        return self.hidden_bytes // (self.layout.tensor if self.sequence_parallel else 1)

    @cached_property
    def weights(self) -> WeightCounts:
        """This GPU's share of each kind of weight."""
        return weight_counts(self.settings.model, self.layout.tensor)

    @property
    def matrices(self) -> int:
        """The elements of the matrices in all its layers."""
        return self.layers * self.weights.layer_matrices

    @cached_property
    def parameters(self) -> int:
        """The elements of all its weights. Each end of a pipeline holds its own tied weight."""
        weights = self.weights
        count = self.matrices + self.layers * weights.layer_vectors
        if self.first:
            count += weights.vocab_matrix
        if self.last:
            count += weights.final_norm
            if not (self.first and self.settings.model.tied_embeddings):
                count += weights.vocab_matrix
        return count

    @property
    def fp8_parameters(self) -> int:
        """Those of its parameters that are kept and gathered in fp8, with no bf16 copy."""
        return self.matrices if self.settings.fp8_weights else 0

    @property
    def gathered_bytes(self) -> int:
        """The size of its weights in the form in which replicas exchange them."""
        return self.fp8_parameters + (self.parameters - self.fp8_parameters) * self.value_bytes

    @property
    def optimizer_ranks(self) -> int:
        """How many ranks hold the same weights, and so split the optimizer's state."""
        return self.layout.data * self.layout.context

    @property
    def layer_flops(self) -> int:
        """A micro-batch's FLOPs in the layers' matmuls, with those that are recomputed."""
        weights = self.weights
        again = {"none": 0, "selective": weights.mlp_matrices, "full": weights.layer_matrices}
        multiplied = TRAINING_PASSES * weights.layer_matrices + again[self.settings.train.recompute]
        return self.tokens * self.layers * matmul_flops(multiplied)

    @property
    def output_flops(self) -> int:
        """A micro-batch's FLOPs in the output layer, which only the last stage has."""
        if not self.last:
            return 0
        return TRAINING_PASSES * self.tokens * matmul_flops(self.weights.vocab_matrix)

    @property
    def attention_flops(self) -> int:
        """A micro-batch's FLOPs in attention, with the forward pass that is recomputed."""
        train = self.settings.train
        passes = TRAINING_PASSES if train.recompute == "none" else TRAINING_PASSES + 1
        forward = attention_flops(self.weights.query_width, train.seq_len)
        return passes * self.tokens * self.layers * forward

    @property
    def matmul_flops_per_step(self) -> int:
        return self.layout.micro_batches * (self.layer_flops + self.output_flops)


def stages(settings: Settings, layout: Layout) -> list[Stage]:
    return [Stage(settings, layout, index) for index in range(layout.pipeline)]


def distinct_stages(settings: Settings, layout: Layout) -> list[Stage]:
    """Gives the stages that may be the fullest or the slowest, beginning with the last.

    Of the others with the same chunks, the earliest has the most in flight.
    """
    last = layout.pipeline - 1
    backwards = range(last - 1, -1, -1)
    earliest = {layout.stage_chunks(settings.model.layers, index): index for index in backwards}
    return [Stage(settings, layout, index) for index in (last, *earliest.values())]
