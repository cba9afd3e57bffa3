"""Whether a layout fits a card, at every size that the run may shrink to."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..model.layout import Layout
from ..settings import Settings
from .cards import Card
from .memory import memory
from .stage import Stage, distinct_stages

# Assumed room for what is not a tensor.
CONTEXT_BYTES = 2**30
"""CUDA's context and kernels."""
COMMUNICATION_BYTES = 3 * 2**30
"""NCCL's buffers, where there are several ranks."""
FRAGMENTATION = 0.05
# Three passes of four matrices, each for a micro-batch's hidden states. Under fp8 some are smaller.
_USER_BUFFERS = 12


@dataclass(frozen=True)
class Fit:
    """The estimated bytes on the fullest GPU, against the card's capacity."""

    peak_bytes: int
    """Of tensors, on all the nodes."""
    worst_bytes: int
    """The same at the worst size: a shrink can change the schedule as well as the shares."""
    worst_nodes: int
    reserve_bytes: int
    capacity_bytes: int

    @property
    def fits(self) -> bool:
        return self.worst_bytes + self.reserve_bytes <= self.capacity_bytes


def fit(settings: Settings, card: Card) -> Fit:
    """Estimates the fullest GPU at each number of nodes that the run may have."""
    peaks = dict(_peaks(settings))
    worst = max(reversed(peaks), key=peaks.__getitem__)
    reserve = _reserve(settings, peaks[worst])
    return Fit(peaks[settings.cluster.nodes], peaks[worst], worst, reserve, card.memory_bytes)


def fits(settings: Settings, card: Card) -> bool:
    """Gives `fit(...).fits` sooner, since it stops at the first size that is too tight."""
    return all(peak + _reserve(settings, peak) <= card.memory_bytes for _, peak in _peaks(settings))


def _reserve(settings: Settings, peak: int) -> int:
    """Gives the room that a GPU needs beside its `peak` bytes of tensors."""
    stage = Stage(settings, Layout.of(settings, settings.ranks), 0)
    reserve = CONTEXT_BYTES + round(FRAGMENTATION * peak)
    if settings.ranks > 1:
        reserve += COMMUNICATION_BYTES
    if stage.user_buffers:  # Transformer Engine takes them from the driver, not from torch
        reserve += _USER_BUFFERS * stage.hidden_bytes
    return reserve


def _peaks(settings: Settings) -> Iterator[tuple[int, int]]:
    """Gives the nodes and the peak bytes for each size that holds a replica, fewest first."""
    cluster, replica = settings.cluster, settings.parallel.replica_ranks
    for nodes in range(cluster.fewest_nodes, cluster.nodes + 1):
        if (ranks := nodes * cluster.ranks_per_node) >= replica:
            yield nodes, _peak(settings, Layout.of(settings, ranks))


def _peak(settings: Settings, layout: Layout) -> int:
    """Gives the most over the ramp's batches: interleaving may hold more of a smaller one."""
    train = settings.train
    smaller = (layout.for_batch(s.global_batch, train.micro_batch) for s in train.batch_ramp)
    layouts = {layout, *smaller}
    return max(memory(stage).total for each in layouts for stage in distinct_stages(settings, each))
