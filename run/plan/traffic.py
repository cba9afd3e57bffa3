"""What a GPU sends in a step, and over which link. Collectives are counted as rings."""

from dataclasses import dataclass
from typing import Literal

from .cards import Card
from .stage import Stage

Kind = Literal["tensor", "context", "data", "pipeline"]

# Assumed: the share of a link's nominal rate that NCCL reaches.
LINK_EFFICIENCY = 0.7


@dataclass(frozen=True)
class Traffic:
    """What one kind of parallelism makes a GPU send in a step."""

    bytes: int
    link: Literal["node", "network"]
    seconds: float
    """Estimated, before any overlap with computation."""


def traffic(stage: Stage, card: Card) -> dict[Kind, Traffic]:
    """Gives the bytes, the link and the time for each kind of parallelism that is in use."""
    layout = stage.layout
    # Each group's stride in ranks, and its size, in the order of train/setup/groups.py.
    groups: dict[Kind, tuple[int, int]] = {
        "tensor": (1, layout.tensor),
        "context": (layout.tensor, layout.context),
        "data": (layout.tensor, stage.optimizer_ranks),
        "pipeline": (layout.ranks // layout.pipeline, layout.pipeline),
    }
    cluster, found = stage.settings.cluster, {}
    for kind, sent in bytes_sent(stage).items():
        stride, size = groups[kind]
        inside = sent / (card.node_rate * LINK_EFFICIENCY)
        if cluster.nodes == 1 or cluster.ranks_per_node % (stride * size) == 0:
            found[kind] = Traffic(sent, "node", inside)
            continue
        # A ring leaves a node once, so its members there share the load between their cards.
        cards = 1 if kind == "pipeline" else max(cluster.ranks_per_node // stride, 1)
        outside = sent / (min(cards, size) * card.network_rate * LINK_EFFICIENCY)
        found[kind] = Traffic(sent, "network", max(inside, outside))
    return found


def bytes_sent(stage: Stage) -> dict[Kind, int]:
    """Gives the bytes that a GPU sends in a step, by kind of parallelism.

    It leaves out scalars, norms' gradients and the loss's statistics, which are tiny.
    """
    layout, gradients = stage.layout, stage.gradient_bytes * stage.parameters
    sent: dict[Kind, int] = {
        "tensor": layout.micro_batches * _ring(_tensor_bytes(stage), layout.tensor),
        "context": layout.micro_batches * _ring(_context_bytes(stage), layout.context),
        # Gradients are scattered, and the new weights gathered.
        "data": _ring(gradients + stage.gathered_bytes, stage.optimizer_ranks),
        "pipeline": _pipeline_bytes(stage),
    }
    return {kind: count for kind, count in sent.items() if count}


def _ring(whole: int, ranks: int) -> int:
    """Gives what each rank sends in an all-gather or reduce-scatter. An all-reduce is both."""
    return whole * (ranks - 1) // ranks


def _tensor_bytes(stage: Stage) -> int:
    """Gives what one micro-batch gathers and scatters among the tensor-parallel ranks."""
    # Attention and the MLP each gather and scatter, forward and backward.
    scatters = 4 + {"none": 0, "selective": 1, "full": 2}[stage.settings.train.recompute]
    gathers, at_the_ends = scatters * stage.hidden_bytes, 2 * stage.ends
    if stage.sequence_parallel:
        # They and the output layer also gather their input again, for its weight gradient. Under
        # fp8, what a layer gathers has been cast already, which an all-reduce's input has not.
        gathers = (scatters + 2) * (stage.hidden_bytes // stage.value_bytes * stage.operand_bytes)
        if stage.last:
            at_the_ends += 1
    in_a_layer = gathers + scatters * stage.hidden_bytes
    return stage.layers * in_a_layer + at_the_ends * stage.hidden_bytes


def _context_bytes(stage: Stage) -> int:
    """Gives the bytes of a micro-batch's keys and values, and of their gradients coming back."""
    train = stage.settings.train
    passes = 2
    if stage.engine:  # it keeps no others' keys, so its backward pass sends them round again
        passes += 1
    if train.recompute != "none":
        passes += 1
    whole = 2 * stage.weights.key_width * train.micro_batch * train.seq_len * stage.value_bytes
    return stage.layers * passes * whole


def _pipeline_bytes(stage: Stage) -> int:
    layout = stage.layout
    sends = 2 * layout.virtual_stages - stage.ends
    # The two ends sum the gradients of their copies of a tied weight.
    tied = stage.settings.model.tied_embeddings and stage.first != stage.last
    shared = stage.gradient_bytes * stage.weights.vocab_matrix if tied else 0
    return layout.micro_batches * sends * stage.residual_bytes + shared
