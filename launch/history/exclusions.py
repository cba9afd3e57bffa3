"""Which nodes a job should do without, and which of them are better than none. Pure."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from .records import NodeRecord
from .standing import standings


@dataclass(frozen=True)
class Exclusions:
    unfit: frozenset[str] = frozenset()
    """Never used: a person or a burn-in excluded them, or no health check would show the fault."""
    avoided: frozenset[str] = frozenset()
    """Used only by a job that has too few other nodes, and then only if they pass their checks."""
    identified_at: Mapping[str, float] = field(default_factory=dict)
    """When the GPUs of these nodes were last listed, for those whose records name their GPUs."""

    @classmethod
    def of(cls, records: Sequence[NodeRecord], now: float) -> "Exclusions":
        out = {
            node: [record for record in standing.records if record.kind == "exclude"]
            for node, standing in standings(records, now).items()
            if standing.state in ("suspect", "excluded")
        }
        unfit = {node for node, exclusions in out.items() if not all(map(_may_be_over, exclusions))}
        identified_at = {
            record.node: record.time
            for record in sorted(records, key=lambda record: record.time)
            if record.gpus and record.node in out and all(each.gpus for each in out[record.node])
        }
        return cls(frozenset(unfit), frozenset(out.keys() - unfit), identified_at)

    @property
    def nodes(self) -> frozenset[str]:
        return self.unfit | self.avoided

    def avoiding(self, nodes: Iterable[str]) -> "Exclusions":
        return Exclusions(self.unfit, self.avoided.union(nodes) - self.unfit, self.identified_at)

    def without_rebooted(self, booted_at: Mapping[str, float]) -> "Exclusions":
        """Lets in the nodes that may be new machines. Only a job can look at their GPUs."""
        rebooted = {n for n, at in self.identified_at.items() if booted_at.get(n, 0) > at}
        return Exclusions(self.unfit - rebooted, self.avoided - rebooted)


def _may_be_over(exclusion: NodeRecord) -> bool:
    """Whether a node that passes its checks again is worth a try. One that miscomputed is not."""
    if exclusion.seconds != "auto":
        return False
    return bool(exclusion.check) or exclusion.cause not in ("gpu_hardware", "numerics")
