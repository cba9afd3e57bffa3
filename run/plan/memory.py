"""The tensors that are alive on a GPU at the worst instant of a step.

Each term is a tensor in train/model or in Megatron's layers. A compiled function counts as one
kernel, which leaves its results and no temporaries. scripts/dry-run checks the sum for torch's
kernels, and scripts/check-stage for Transformer Engine's.
"""

from dataclasses import dataclass
from functools import cache

from ..saving.host_memory import BYTES_PER_PARAMETER
from .stage import Stage

_FP32 = 4
# What torch and Transformer Engine each give cuBLAS on an H100, per stream or thread.
_WORKSPACE_BYTES = 32 * 2**20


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
    weights = stage.gathered_bytes
    if train.precision == "fp8":  # each matrix in fp8, unless it is gathered so, and its transpose
        weights += (2 - stage.settings.fp8_weights) * stage.layers * stage.layer_weights
    share = parameters // stage.optimizer_ranks
    # In fp32, the weights are their own masters.
    optimizer = share * (BYTES_PER_PARAMETER - _FP32 * (train.precision == "fp32"))

    layer = _kept_by_layer(stage, train.recompute)
    activations = layers_in_flight(stage) * layer
    temporaries = [_layer_temporaries(stage)]
    if stage.last:
        logits = stage.tokens * stage.vocab_width * stage.value_bytes
        head = 2 * stage.residual_bytes + logits
        with_head = layers_in_flight(stage, after=len(stage.chunks) - 1) * layer + head
        in_layers = activations + temporaries[0] - with_head
        activations = with_head
        temporaries = [in_layers, logits, _linear_backward(stage, stage.vocab_weights)]
    if stage.first:  # the embedding's gradient is dense, and comes when its chunk has been freed
        temporaries.append(stage.vocab_weights * stage.value_bytes - stage.chunks[0] * layer)
    temporaries.append(_update_temporaries(stage) - activations)
    working = max(temporaries) + _buffers(stage)
    return Memory(weights, stage.gradient_bytes * parameters, optimizer, activations, working)


def layers_in_flight(stage: Stage, after: int | None = None) -> int:
    """The most that await a backward pass: at any time, or just after one chunk's forward pass."""
    layout, chunks = stage.layout, stage.chunks
    warm_up = layout.pipeline - stage.index - 1
    if layout.virtual_stages > 1:
        warm_up = 2 * warm_up + (layout.virtual_stages - 1) * layout.interleave_group
    if min(chunks) == max(chunks):
        return chunks[0] * min(warm_up + 1, layout.micro_batches * layout.virtual_stages)
    # The warm-up is under three groups long, and the groups after it repeat each other.
    group = layout.interleave_group
    micro_batches = min(layout.micro_batches, 4 * group + layout.micro_batches % group)
    most = _most_in_flight(chunks, micro_batches, group, warm_up)
    return max(most) if after is None else most[after]


@cache
def _most_in_flight(
    chunks: tuple[int, ...], micro_batches: int, group: int, warm_up: int
) -> tuple[int, ...]:
    """After each chunk's forward passes. Interleaved backward passes take the chunks in reverse."""
    order = [
        chunk
        for start in range(0, micro_batches, group)
        for chunk in range(len(chunks))
        for _ in range(min(group, micro_batches - start))
    ]
    alive, most = 0, [0] * len(chunks)
    for number, chunk in enumerate(order):
        alive += chunks[chunk]
        most[chunk] = max(most[chunk], alive)
        if number >= warm_up:
            alive -= chunks[-1 - order[number - warm_up]]
    return tuple(most)


def _kept_by_layer(stage: Stage, recompute: str) -> int:
    if recompute == "full":
        return stage.residual_bytes
    column = stage.tokens * stage.value_bytes
    # Each norm's input, and its output in the form that the matmul took.
    normed = stage.residual_bytes // stage.value_bytes * stage.operand_bytes
    queries_and_result = 2 * stage.query_width * column
    # The rotated keys, and the whole QKV projection, of which the values are a view.
    keys_and_values = (stage.query_width + 3 * stage.key_width) * column
    if recompute == "selective":
        # Transformer Engine's MLP has its norm inside, so that is recomputed too.
        norms = 2 * stage.residual_bytes + (2 - stage.engine) * normed
        return norms + queries_and_result + keys_and_values
    norms = 2 * (stage.residual_bytes + normed)
    log_sums = _FP32 * stage.tokens * stage.settings.model.heads // stage.layout.tensor
    # Its two inputs and its output.
    swiglu = stage.ffn_width * (2 * column + stage.tokens * stage.operand_bytes)
    return norms + queries_and_result + _kept_by_sdpa(stage, keys_and_values) + log_sums + swiglu


def _kept_by_sdpa(stage: Stage, keys_and_values: int) -> int:
    """Torch's attention gathers or repeats keys and values, and keeps a mask in every layer."""
    train, context = stage.settings.train, stage.layout.context
    if stage.engine:  # it copies the values, which frees the projection
        return 2 * stage.key_width * stage.tokens * stage.value_bytes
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
    gathered = stage.hidden_bytes * (stage.sequence_parallel and not stage.user_buffers)
    down = wide + gathered + _empty_gradient(stage, down_weights)
    # The gradients of its output and its inputs, once the output itself is freed.
    swiglu = 3 * wide - stage.tokens * stage.ffn_width * stage.operand_bytes
    up = _linear_backward(stage, 2 * down_weights) - wide
    recomputed = {
        "none": 0,
        "selective": 3 * wide,
        "full": _kept_by_layer(stage, "none"),
    }
    return recomputed[recompute] + stage.residual_bytes + max(down, swiglu, up)


def _linear_backward(stage: Stage, weights: int) -> int:
    """The input's gradient, whole and scattered, and the weight's."""
    scattered = stage.residual_bytes * stage.sequence_parallel
    return stage.hidden_bytes + scattered + _empty_gradient(stage, weights)


def _empty_gradient(stage: Stage, weights: int) -> int:
    """What autograd is handed for a weight. Transformer Engine's are among the buffers."""
    return 0 if stage.engine else weights * stage.value_bytes


def _update_temporaries(stage: Stage) -> int:
    """Adam takes its share of the gradients in fp32, and masters reach fp8 by way of bf16."""
    widened = _FP32 * stage.parameters * (stage.gradient_bytes < _FP32)
    narrowed = stage.value_bytes * stage.layers * stage.layer_weights * stage.settings.fp8_weights
    return (widened + narrowed) // stage.optimizer_ranks


def _buffers(stage: Stage) -> int:
    # An activation and a gradient are on their way to or from each neighbour.
    neighbours = 2 if stage.layout.virtual_stages > 1 else 2 - stage.first - stage.last
    transfers = 2 * neighbours * stage.residual_bytes
    gathered = stage.hidden_bytes * stage.sequence_parallel
    if not stage.engine:
        return gathered + transfers
    # It keeps one empty gradient of each shape. The output layer is still Megatron's own.
    empty = (stage.layer_weights + stage.vocab_weights * stage.last) * stage.value_bytes
    # Its own, one for each stream that overlaps, and torch's for the output layer's two passes.
    workspaces = (1 + 3 * stage.user_buffers + 2 * stage.last) * _WORKSPACE_BYTES
    return gathered * (stage.last or not stage.user_buffers) + transfers + empty + workspaces
