"""One GPU's share of the model and of a step. These counts are exact."""

from dataclasses import dataclass
from functools import cached_property

from ..model.layout import Layout
from ..settings import Settings
from ..settings.kernels import expected_kernels


@dataclass(frozen=True)
class Stage:
    settings: Settings
    layout: Layout
    index: int

    @property
    def first(self) -> bool:
        return self.index == 0

    @property
    def last(self) -> bool:
        return self.index == self.layout.pipeline - 1

    @cached_property
    def chunks(self) -> tuple[int, ...]:
        """The layers of each virtual stage."""
        return self.layout.stage_chunks(self.settings.model.layers, self.index)

    @cached_property
    def layers(self) -> int:
        return sum(self.chunks)

    @cached_property
    def engine(self) -> bool:
        return expected_kernels(self.settings) == "transformer_engine"

    @property
    def user_buffers(self) -> bool:
        return self.engine and self.settings.user_buffers

    @property
    def tokens(self) -> int:
        """In one micro-batch, on this GPU."""
        train = self.settings.train
        return train.micro_batch * train.seq_len // self.layout.context

    @property
    def value_bytes(self) -> int:
        """Of a weight or an activation. Under fp8, those outside the layers' matmuls are bf16."""
        return 4 if self.settings.train.precision == "fp32" else 2

    @property
    def operand_bytes(self) -> int:
        """Of a value that goes into one of a layer's matmuls."""
        return 1 if self.settings.train.precision == "fp8" else self.value_bytes

    @property
    def gradient_bytes(self) -> int:
        return 4 if self.settings.train.gradient_precision == "fp32" else 2

    @property
    def sequence_parallel(self) -> bool:
        return self.settings.sequence_parallel

    @property
    def hidden_bytes(self) -> int:
        """A micro-batch's hidden states, whole, as the matmuls take them."""
        return self.tokens * self.settings.model.hidden * self.value_bytes

    @property
    def residual_bytes(self) -> int:
        """The part of them that this GPU holds between the matmuls."""
        return self.hidden_bytes // (self.layout.tensor if self.sequence_parallel else 1)

    @property
    def query_width(self) -> int:
        return self.settings.model.hidden // self.layout.tensor

    @property
    def key_width(self) -> int:
        model = self.settings.model
        return model.kv_heads * model.head_size // self.layout.tensor

    @property
    def ffn_width(self) -> int:
        return self.settings.model.ffn // self.layout.tensor

    @property
    def vocab_width(self) -> int:
        return self.settings.model.vocab // self.layout.tensor

    @property
    def mlp_weights(self) -> int:
        return 3 * self.ffn_width * self.settings.model.hidden

    @cached_property
    def layer_weights(self) -> int:
        attention = 2 * (self.query_width + self.key_width) * self.settings.model.hidden
        return attention + self.mlp_weights

    @property
    def vocab_weights(self) -> int:
        """Of the embedding, or of the output layer."""
        return self.vocab_width * self.settings.model.hidden

    @cached_property
    def parameters(self) -> int:
        """Every tensor-parallel rank has all the norms, and each end has its own tied weight."""
        model = self.settings.model
        shared = model.tied_embeddings and self.first and self.last
        tables = self.first + self.last - shared
        norms = 2 * self.layers + self.last
        return self.layers * self.layer_weights + tables * self.vocab_weights + norms * model.hidden

    @property
    def gathered_bytes(self) -> int:
        """The weights in the form in which replicas exchange them."""
        in_fp8 = self.layers * self.layer_weights * self.settings.fp8_weights
        return in_fp8 + (self.parameters - in_fp8) * self.value_bytes

    @property
    def optimizer_ranks(self) -> int:
        """Ranks with the same weights, which split the optimizer's state between them."""
        return self.layout.data * self.layout.context

    @property
    def layer_flops(self) -> int:
        """A micro-batch's matmuls by the layers' weights, with those that are recomputed."""
        again = {"none": 0, "selective": self.mlp_weights, "full": self.layer_weights}
        per_token = 6 * self.layer_weights + 2 * again[self.settings.train.recompute]
        return self.tokens * self.layers * per_token

    @property
    def output_flops(self) -> int:
        return 6 * self.tokens * self.vocab_weights * self.last

    @property
    def attention_flops(self) -> int:
        """A micro-batch's, counting the causal half."""
        train = self.settings.train
        passes = 3 if train.recompute == "none" else 4
        return 2 * passes * self.tokens * self.layers * self.query_width * train.seq_len

    @property
    def matmul_flops_per_step(self) -> int:
        return self.layout.micro_batches * (self.layer_flops + self.output_flops)


def stages(settings: Settings, layout: Layout) -> list[Stage]:
    return [Stage(settings, layout, index) for index in range(layout.pipeline)]


def distinct_stages(settings: Settings, layout: Layout) -> list[Stage]:
    """Those that may be the fullest or the slowest, beginning with the last stage.

    Of the others with the same chunks, the earliest has the most in flight.
    """
    last = layout.pipeline - 1
    backwards = range(last - 1, -1, -1)
    earliest = {layout.stage_chunks(settings.model.layers, index): index for index in backwards}
    return [Stage(settings, layout, index) for index in (last, *earliest.values())]
