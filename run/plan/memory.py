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
    """The estimated bytes on one GPU, by what they hold."""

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
    """Estimates a stage's memory at the worst instant of a step."""
    train, parameters = stage.settings.train, stage.parameters
    weights = stage.gathered_bytes
    if train.precision == "fp8":  # each matrix in fp8, unless it is gathered so, and its transpose
        weights += 2 * stage.matrices - stage.fp8_parameters
    # In fp32, the weights are their own masters.
    state_bytes = BYTES_PER_PARAMETER - _FP32 if train.precision == "fp32" else BYTES_PER_PARAMETER
    optimizer = parameters // stage.optimizer_ranks * state_bytes

    layer = _kept_by_layer(stage, train.recompute)
    activations = layers_in_flight(stage) * layer
    temporaries = [_layer_temporaries(stage)]
    if stage.last:
        logits = stage.tokens * stage.weights.vocab_width * stage.value_bytes
        head = 2 * stage.residual_bytes + logits
        with_head = layers_in_flight(stage, after=len(stage.chunks) - 1) * layer + head
        in_layers = activations + temporaries[0] - with_head
        activations = with_head
        temporaries = [in_layers, logits, _linear_backward(stage, stage.weights.vocab_matrix)]
    if stage.first:  # the embedding's gradient is dense, and comes when its chunk has been freed
        temporaries.append(stage.weights.vocab_matrix * stage.value_bytes - stage.chunks[0] * layer)
    temporaries.append(_update_temporaries(stage) - activations)
    working = max(temporaries) + _buffers(stage)
    return Memory(weights, stage.gradient_bytes * parameters, optimizer, activations, working)


def layers_in_flight(stage: Stage, after: int | None = None) -> int:
    """Gives the most layers whose activations await a backward pass.

    That is at any time, or with `after`, just after that chunk's forward pass.
    """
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
    """Plays the interleaved schedule, and gives the most layers alive after each chunk.

    Backward passes take the chunks in reverse.
    """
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
    """Gives the bytes that one layer keeps of one micro-batch for its backward pass."""
    if recompute == "full":
        return stage.residual_bytes
    column = stage.tokens * stage.value_bytes
    # Each norm's input, and its output in the form that the matmul took.
    normed = stage.residual_bytes // stage.value_bytes * stage.operand_bytes
    queries_and_result = 2 * stage.weights.query_width * column
    # The rotated keys, and the whole QKV projection, of which the values are a view.
    keys_and_values = (stage.weights.query_width + 3 * stage.weights.key_width) * column
    if stage.settings.model.spec.qk_norm:
        queries_and_result += _kept_by_qk_norm(stage)
    if recompute == "selective":
        # Transformer Engine's MLP has its norm inside, so that is recomputed too.
        norms = 2 * stage.residual_bytes + (1 if stage.engine else 2) * normed
        return norms + queries_and_result + keys_and_values
    norms = 2 * (stage.residual_bytes + normed)
    log_sums = _FP32 * stage.tokens * stage.settings.model.heads // stage.layout.tensor
    # Its two inputs and its output.
    swiglu = stage.weights.ffn_width * (2 * column + stage.tokens * stage.operand_bytes)
    return norms + queries_and_result + _kept_by_sdpa(stage, keys_and_values) + log_sums + swiglu


def _kept_by_qk_norm(stage: Stage) -> int:
    """Gives the bytes of the queries and keys that go into their norms, and of their scales."""
    weights, model = stage.weights, stage.settings.model
    width = weights.query_width + weights.key_width
    scales = _FP32 * width // model.head_size
    if not stage.engine:  # the keys are a view of the projection, which is kept anyway
        width -= weights.key_width
    return stage.tokens * (width * stage.value_bytes + scales)


def _kept_by_sdpa(stage: Stage, keys_and_values: int) -> int:
    """Gives the bytes of the keys, values and mask that attention keeps.

    Torch's attention gathers or repeats keys and values, and keeps a mask in every layer.
    """
    train, context = stage.settings.train, stage.layout.context
    if stage.engine:  # it copies the values, which frees the projection
        return 2 * stage.weights.key_width * stage.tokens * stage.value_bytes
    masked = context > 1 or train.mask_documents
    repeated = train.device != "cpu" and (masked or train.precision == "fp32")
    if repeated or context > 1:
        width = stage.weights.query_width if repeated else stage.weights.key_width
        keys_and_values = 2 * width * stage.tokens * context * stage.value_bytes
    if not masked:
        return keys_and_values
    mask_rows = stage.tokens if train.mask_documents else stage.tokens // train.micro_batch
    return keys_and_values + mask_rows * train.seq_len * stage.value_bytes


def _layer_temporaries(stage: Stage) -> int:
    """Gives the bytes that a layer's backward pass needs beside the activations.

    It is widest in the MLP, where each gradient soon frees an activation.
    """
    model, recompute = stage.settings.model, stage.settings.train.recompute
    wide = stage.tokens * stage.weights.ffn_width * stage.value_bytes
    down_weights = stage.weights.ffn_width * model.hidden
    gathered = stage.hidden_bytes if stage.sequence_parallel and not stage.user_buffers else 0
    down = wide + gathered + _empty_gradient(stage, down_weights)
    # The gradients of its output and its inputs, once the output itself is freed.
    swiglu = 3 * wide - stage.tokens * stage.weights.ffn_width * stage.operand_bytes
    up = _linear_backward(stage, 2 * down_weights) - wide
    recomputed = {
        "none": 0,
        "selective": 3 * wide,
        "full": _kept_by_layer(stage, "none"),
    }
    return recomputed[recompute] + stage.residual_bytes + max(down, swiglu, up)


def _linear_backward(stage: Stage, weights: int) -> int:
    """Gives the bytes of a matmul's gradients: its input's, whole and scattered, and its own."""
    scattered = stage.residual_bytes if stage.sequence_parallel else 0
    return stage.hidden_bytes + scattered + _empty_gradient(stage, weights)


def _empty_gradient(stage: Stage, weights: int) -> int:
    """Gives the bytes of the placeholder that autograd is handed as a weight's gradient.

    Transformer Engine's placeholders are counted among the buffers.
    """
    return 0 if stage.engine else weights * stage.value_bytes


def _update_temporaries(stage: Stage) -> int:
    """Gives the bytes that the optimizer's step needs for a moment.

    Adam takes its share of the gradients in fp32, and masters reach fp8 by way of bf16.
    """
    widened = _FP32 * stage.parameters if stage.gradient_bytes < _FP32 else 0
    narrowed = stage.value_bytes * stage.fp8_parameters
    return (widened + narrowed) // stage.optimizer_ranks


def _buffers(stage: Stage) -> int:
    """Gives the bytes that are set aside for communication and for the kernels' workspaces."""
    # An activation and a gradient are on their way to or from each neighbour.
    neighbours = 2 if stage.layout.virtual_stages > 1 else 2 - stage.ends
    transfers = 2 * neighbours * stage.residual_bytes
    gathered = stage.hidden_bytes if stage.sequence_parallel else 0
    if not stage.engine:
        return gathered + transfers
    # Transformer Engine keeps one empty gradient of each shape, and a workspace.
    empty_gradients, workspaces = stage.weights.layer_matrices, 1
    if stage.user_buffers:
        workspaces += 3  # one for each stream that overlaps
    if stage.last:  # the output layer is still Megatron's own, with a workspace for each pass
        empty_gradients += stage.weights.vocab_matrix
        workspaces += 2
    elif stage.user_buffers:  # which then hold all that is gathered
        gathered = 0
    empty_bytes = empty_gradients * stage.value_bytes
    return gathered + transfers + empty_bytes + workspaces * _WORKSPACE_BYTES
