"""Whether a layout fits a card, at every size that the run may shrink to."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..layout import Layout
from ..settings import Settings
from .cards import Card
from .memory import memory
from .stage import Stage

# Assumed room for what is not a tensor.
CONTEXT_BYTES = 2**30
"""CUDA's context, kernels and library workspaces."""
COMMUNICATION_BYTES = 4 * 2**30
"""NCCL's buffers and Transformer Engine's, where there are several ranks."""
FRAGMENTATION = 0.05


@dataclass(frozen=True)
class Fit:
    """Estimated bytes on the fullest GPU."""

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
    peaks = dict(_peaks(settings))
    worst = max(reversed(peaks), key=peaks.__getitem__)
    reserve = _reserve(settings, peaks[worst])
    return Fit(peaks[settings.cluster.nodes], peaks[worst], worst, reserve, card.memory_bytes)


def fits(settings: Settings, card: Card) -> bool:
    """The same verdict, sooner: it stops at the first size that is too tight."""
    return all(peak + _reserve(settings, peak) <= card.memory_bytes for _, peak in _peaks(settings))


def _reserve(settings: Settings, peak: int) -> int:
    return CONTEXT_BYTES + COMMUNICATION_BYTES * (settings.ranks > 1) + round(FRAGMENTATION * peak)


def _peaks(settings: Settings) -> Iterator[tuple[int, int]]:
    """For each number of nodes that holds a replica, fewest first."""
    cluster, replica = settings.cluster, settings.parallel.replica_ranks
    for nodes in range(cluster.fewest_nodes, cluster.nodes + 1):
        if (ranks := nodes * cluster.ranks_per_node) >= replica:
            yield nodes, _peak(settings, Layout.of(settings, ranks))


def _peak(settings: Settings, layout: Layout) -> int:
    """A stage in the middle has fewer weights than the first, and less in flight."""
    ends = {0, layout.pipeline - 1}
    return max(memory(Stage(settings, layout, index)).total for index in ends)
