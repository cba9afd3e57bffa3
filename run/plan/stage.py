"""One GPU's share of the model and of a step. These counts are exact."""

from dataclasses import dataclass

from ..layout import Layout
from ..settings import Settings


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

    @property
    def layers(self) -> int:
        return self.settings.model.layers // self.layout.pipeline

    @property
    def tokens(self) -> int:
        """In one micro-batch, on this GPU."""
        train = self.settings.train
        return train.micro_batch * train.seq_len // self.layout.context

    @property
    def value_bytes(self) -> int:
        """Of a weight or an activation. Under fp8, both are still held in bf16."""
        return 4 if self.settings.train.precision == "fp32" else 2

    @property
    def sequence_parallel(self) -> bool:
        return self.settings.parallel.sequence and self.layout.tensor > 1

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

    @property
    def layer_weights(self) -> int:
        attention = 2 * (self.query_width + self.key_width) * self.settings.model.hidden
        return attention + self.mlp_weights

    @property
    def vocab_weights(self) -> int:
        """Of the embedding, or of the output layer."""
        return self.vocab_width * self.settings.model.hidden

    @property
    def parameters(self) -> int:
        """Every tensor-parallel rank has all the norms, and each end has its own tied weight."""
        model = self.settings.model
        shared = model.tied_embeddings and self.first and self.last
        tables = self.first + self.last - shared
        norms = 2 * self.layers + self.last
        return self.layers * self.layer_weights + tables * self.vocab_weights + norms * model.hidden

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
