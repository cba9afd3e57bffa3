"""Where snapshots go, and which of them a run can resume from."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ..protocol import SnapshotKey


@dataclass(frozen=True)
class CompleteSet:
    """One step's snapshots, of every rank."""

    step: int
    attempt: int
    holders: Mapping[SnapshotKey, Sequence[str]]

    @property
    def ranks(self) -> int:
        return len(self.holders)

    @property
    def name(self) -> tuple[int, int, int]:
        return self.step, self.attempt, self.ranks


def complete_sets(held: Mapping[str, Iterable[SnapshotKey]]) -> list[CompleteSet]:
    """Newest first."""
    sets: dict[tuple[int, int, int], dict[SnapshotKey, list[str]]] = defaultdict(
        lambda: defaultdict(list)
    )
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
    """Who holds each node's copies: one node each, under another switch wherever that can be."""
    if len(active) == 1:
        others = sorted(spares, key=lambda spare: switches[spare] == switches[active[0]])
        return {active[0]: others[0]} if others else {}
    ring = sorted(active, key=lambda node: switches[node] or "")
    # A stride as long as the largest switch's nodes leaves every switch that it can.
    largest = max(Counter(switches[node] for node in ring).values())
    stride = largest if largest < len(ring) else 1
    return {node: ring[(index + stride) % len(ring)] for index, node in enumerate(ring)}
