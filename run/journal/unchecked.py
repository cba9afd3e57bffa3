"""Which nodes have made steps that no check for silent corruption of theirs has covered."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ..text import natural_order, plural, printable

_MOST_NAMED = 2


@dataclass(frozen=True)
class Gap:
    """Steps that these nodes worked on, without passing a check afterwards."""

    first_step: int
    last_step: int
    nodes: list[str]


def describe_gaps(gaps: Sequence[Gap]) -> str:
    """Names the first few, such as `steps 41 to 44 of node2`, and counts the rest."""
    named = []
    for gap in gaps[:_MOST_NAMED]:
        first, last = gap.first_step, gap.last_step
        steps = f"step {first}" if first == last else f"steps {first} to {last}"
        nodes = printable(gap.nodes[0]) if len(gap.nodes) == 1 else plural(len(gap.nodes), "node")
        named.append(f"{steps} of {nodes}")
    rest = [plural(len(gaps) - _MOST_NAMED, "more range")] if len(gaps) > _MOST_NAMED else []
    return ", nor ".join([*named, *rest])


@dataclass
class UncheckedSteps:
    """Holds one range of steps for each node, so it does not grow with the run.

    A node's passed check covers all its earlier steps, even those of an earlier job.
    """

    ranges: dict[str, tuple[int, int | None]] = field(default_factory=dict)
    """Each node's first such step and its last, which is None for a node of the last attempt."""

    def through(self, step: int) -> dict[str, tuple[int, int]]:
        """Gives the ranges that have gone into the state after `step`."""
        return {
            node: (first, min(last or step, step))
            for node, (first, last) in self.ranges.items()
            if first <= step
        }

    def gaps(self, step: int) -> list[Gap]:
        """Gives the same in order, with the nodes that share a range together."""
        nodes = defaultdict(list)
        for node, steps in self.through(step).items():
            nodes[steps].append(node)
        return [Gap(*steps, sorted(nodes[steps], key=natural_order)) for steps in sorted(nodes)]

    def resume(self, nodes: Iterable[str], step: int) -> None:
        """Notes that these nodes, and no others, go on from the state after `step`."""
        before = self.through(step)
        first_steps = {node: before[node][0] if node in before else step + 1 for node in nodes}
        self.ranges = {**before, **{node: (first, None) for node, first in first_steps.items()}}

    def cover(self, nodes: Iterable[str], step: int) -> None:
        """Notes that these active nodes have passed a check after `step`."""
        self.ranges |= dict.fromkeys(nodes, (step + 1, None))
