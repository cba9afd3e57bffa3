"""Where snapshots go, and which of them a run can resume from."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ..protocol import SnapshotKey, SnapshotSetId


@dataclass(frozen=True)
class CompleteSet:
    """One step's snapshots, of every rank, with the nodes that hold each."""

    step: int
    attempt: int
    holders: Mapping[SnapshotKey, Sequence[str]]

    @property
    def ranks(self) -> int:
        return len(self.holders)

    @property
    def set_id(self) -> SnapshotSetId:
        return self.step, self.attempt, self.ranks


def complete_sets(held: Mapping[str, Iterable[SnapshotKey]]) -> list[CompleteSet]:
    """Gives the sets of which every rank's snapshot is held somewhere, newest first."""
    sets: dict[SnapshotSetId, dict[SnapshotKey, list[str]]] = defaultdict(lambda: defaultdict(list))
    for node, keys in held.items():
        for key in keys:
            sets[key.set_id][key].append(node)
    return [
        CompleteSet(step, attempt, dict(holders))
        for (step, attempt, ranks), holders in sorted(sets.items(), reverse=True)
        if len(holders) == ranks
    ]


def choose_buddies(
    active: Sequence[str], spares: Sequence[str], switches: Mapping[str, str | None]
) -> dict[str, str]:
    """Gives the one node that holds each node's copies, under another switch where that can be."""
    if len(active) == 1:
        others = sorted(spares, key=lambda spare: switches[spare] == switches[active[0]])
        return {active[0]: others[0]} if others else {}
    ring = sorted(active, key=lambda node: switches[node] or "")
    # A stride as long as the largest switch's nodes leaves every switch that it can.
    largest = max(Counter(switches[node] for node in ring).values())
    stride = largest if largest < len(ring) else 1
    return {node: ring[(index + stride) % len(ring)] for index, node in enumerate(ring)}
