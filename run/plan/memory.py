"""The tensors that are alive on a GPU at the worst instant of a step.

Each term is a tensor in train/model or in Megatron's layers. A compiled function counts as one
kernel, which leaves its results and no temporaries. scripts/dry-run checks the sum.
"""

from dataclasses import dataclass

from ..host_memory import BYTES_PER_PARAMETER
from .stage import Stage

_FP32 = 4


@dataclass(frozen=True)
class Memory:
    """Estimated bytes."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    """Kept for the backward pass, by all the micro-batches in flight."""
    working: int
    """Communication buffers, and the largest set of temporaries on top of the activations."""

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations + self.working


def memory(stage: Stage) -> Memory:
    train, parameters = stage.settings.train, stage.parameters
    weights = stage.value_bytes * parameters
    if train.precision == "fp8":  # a quantised copy of each matrix, and its transpose
        weights += 2 * stage.layers * stage.layer_weights
    share = parameters // stage.optimizer_ranks
    # In fp32, the weights are their own masters.
    optimizer = share * (BYTES_PER_PARAMETER - _FP32 * (train.precision == "fp32"))

    chunk = stage.layers // stage.layout.virtual_stages * _kept_by_layer(stage, train.recompute)
    activations = chunks_in_flight(stage) * chunk
    temporaries = [_layer_temporaries(stage)]
    if stage.last:
        logits = stage.tokens * stage.vocab_width * stage.value_bytes
        head = 2 * stage.residual_bytes + logits
        activations += head
        temporaries = [temporaries[0] - head, logits, _linear_backward(stage, stage.vocab_weights)]
    if stage.first:  # the embedding's gradient is dense, and comes when its chunk has been freed
        temporaries.append(stage.vocab_weights * stage.value_bytes - chunk)
    working = max(temporaries) + _buffers(stage)
    return Memory(weights, _FP32 * parameters, optimizer, activations, working)


def chunks_in_flight(stage: Stage) -> int:
    """Forward passes that Megatron's schedules run before the first backward pass."""
    layout = stage.layout
    warm_up = layout.pipeline - stage.index - 1
    if layout.virtual_stages > 1:
        warm_up = 2 * warm_up + (layout.virtual_stages - 1) * layout.interleave_group
    return min(warm_up + 1, layout.micro_batches * layout.virtual_stages)


def _kept_by_layer(stage: Stage, recompute: str) -> int:
    if recompute == "full":
        return stage.residual_bytes
    column = stage.tokens * stage.value_bytes
    norms = 4 * stage.residual_bytes  # each norm's input and output
    queries_and_result = 2 * stage.query_width * column
    # The rotated keys, and the whole QKV projection, of which the values are a view.
    keys_and_values = (stage.query_width + 3 * stage.key_width) * column
    if recompute == "selective":
        return norms + queries_and_result + keys_and_values
    log_sums = _FP32 * stage.tokens * stage.settings.model.heads // stage.layout.tensor
    swiglu = 3 * stage.ffn_width * column  # its two inputs and its output
    return norms + queries_and_result + _kept_by_sdpa(stage, keys_and_values) + log_sums + swiglu


def _kept_by_sdpa(stage: Stage, keys_and_values: int) -> int:
    """Torch's attention gathers or repeats keys and values, and keeps a mask in every layer."""
    train, context = stage.settings.train, stage.layout.context
    if train.kernels == "transformer_engine":
        return keys_and_values
    masked = context > 1 or train.mask_documents
    repeated = train.device != "cpu" and (masked or train.precision == "fp32")
    if repeated or context > 1:
        width = stage.query_width if repeated else stage.key_width
        keys_and_values = 2 * width * stage.tokens * context * stage.value_bytes
    mask_rows = stage.tokens if train.mask_documents else stage.tokens // train.micro_batch
    return keys_and_values + masked * mask_rows * train.seq_len * stage.value_bytes


def _layer_temporaries(stage: Stage) -> int:
    """The backward pass is widest in the MLP, where each gradient soon frees an activation."""
    model, recompute = stage.settings.model, stage.settings.train.recompute
    wide = stage.tokens * stage.ffn_width * stage.value_bytes
    down_weights = stage.ffn_width * model.hidden
    down = wide + stage.hidden_bytes * stage.sequence_parallel + down_weights * stage.value_bytes
    swiglu = 2 * wide
    up = _linear_backward(stage, 2 * down_weights) - wide
    recomputed = {
        "none": 0,
        "selective": 3 * wide,
        "full": _kept_by_layer(stage, "none"),
    }
    return recomputed[recompute] + stage.residual_bytes + max(down, swiglu, up)


def _linear_backward(stage: Stage, weights: int) -> int:
    """The input's gradient, and the empty weight gradient that Megatron hands to autograd."""
    scattered = stage.residual_bytes * stage.sequence_parallel
    return stage.hidden_bytes + scattered + weights * stage.value_bytes


def _buffers(stage: Stage) -> int:
    gathered = stage.hidden_bytes * stage.sequence_parallel
    # An activation and a gradient are on their way to or from each neighbour.
    neighbours = 2 if stage.layout.virtual_stages > 1 else 2 - stage.first - stage.last
    return gathered + 2 * neighbours * stage.residual_bytes
