"""Works out from the records each node's standing, and which nodes a job should leave out.

Nothing here does I/O or reads a clock.

A record is void once one of the node's GPUs has been replaced. To find out, the next job admits an
excluded node that has rebooted, and compares its GPUs' UUIDs. If it lists none, later jobs leave it
out. Some records have no UUIDs, and so stay with the node's name. They are those made by hand, with
`slurm.exclusive=false`, for a dead batch host, or by Outlast 0.1.0.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from ...run.system.backoff import Backoff
from .records import NodeRecord

DAY = 86_400.0
STRIKE_SECONDS = 7 * DAY
EXCLUSION_LENGTHS = Backoff(first=DAY, longest=32 * DAY)
PROBATION_SECONDS = 7 * DAY
OFFENCE_SECONDS = 90 * DAY

# struck: it has one strike.
# suspect: it has two strikes, which exclude it once the same work has run well on other nodes.
# expired: its exclusion has run out, and it should pass a check before it trains again.
# probation: it has passed that check, and one more strike makes it a suspect.
State = Literal["good", "struck", "suspect", "excluded", "expired", "probation"]


@dataclass(frozen=True)
class Standing:
    """What a node's records add up to at one time."""

    state: State = "good"
    until: float = math.inf
    """When the state ends by itself."""
    records: tuple[NodeRecord, ...] = ()
    """The evidence for the state."""
    offences: tuple[float, ...] = ()
    """When each remembered exclusion began."""


def standings(records: Iterable[NodeRecord], now: float) -> dict[str, Standing]:
    """Gives the standing of every node with a record, by name. Records may come in any order."""
    return {node: _fold(_valid(own), now) for node, own in _by_node(records).items()}


def excluded_nodes(records: Iterable[NodeRecord], now: float) -> list[str]:
    """Gives the nodes that are excluded now. Suspects are not among them."""
    return [node for node, found in standings(records, now).items() if found.state == "excluded"]


def valid_records(records: Iterable[NodeRecord]) -> list[NodeRecord]:
    """Gives the records that no later one has voided, by node and then by time."""
    return [record for own in _by_node(records).values() for record in _valid(own)]


def strike_ends(strike: NodeRecord) -> float:
    """Gives the time at which a strike stops counting."""
    return strike.time + (STRIKE_SECONDS if isinstance(strike.seconds, str) else strike.seconds)


def _by_node(records: Iterable[NodeRecord]) -> dict[str, list[NodeRecord]]:
    by_node: dict[str, list[NodeRecord]] = defaultdict(list)
    # Repeats are dropped, since a run may list a record that it has also read from the folder.
    for record in sorted(set(records), key=lambda record: (record.time, repr(record))):
        by_node[record.node].append(record)
    return dict(sorted(by_node.items()))


def _valid(records: Sequence[NodeRecord]) -> list[NodeRecord]:
    """Drops those of one node's records that were voided, or are about GPUs it no longer has."""
    gpus = next((record.gpus for record in reversed(records) if record.gpus), ())
    voiding = [record for record in records if record.kind in ("clear", "return", "forgive")]
    return [
        record
        for record in records
        if not _were_replaced(record.gpus, gpus)
        if not any(_voids(later, record) for later in voiding)
    ]


def _were_replaced(before: Sequence[str], now: Sequence[str]) -> bool:
    """Whether one GPU has gone and another come. A broken GPU may simply not be listed."""
    return bool(set(before) - set(now)) and bool(set(now) - set(before))


def _voids(later: NodeRecord, record: NodeRecord) -> bool:
    """Whether a later record undoes this one, which then counts as never having happened.

    A clear undoes strikes, and also an exclusion that rested on them.
    """
    if later.kind == "forgive":
        return record.time < later.time
    if record.source != later.source or not later.since <= record.time <= later.time:
        return False
    if later.kind == "return":
        same_fault = record.cause == later.cause and record.check == later.check
        return record.kind == "exclude" and same_fault
    if record.kind == "exclude":
        return bool(record.work) and record.cause == later.cause
    return record.kind in ("strike", "suspect")


def _fold(records: Sequence[NodeRecord], now: float) -> Standing:
    standing = Standing()
    for record in records:
        standing = _after(_aged(standing, record.time), record)
    return _aged(standing, now)


def _aged(standing: Standing, now: float) -> Standing:
    """Gives the standing once time has passed, with no new record."""
    offences = tuple(time for time in standing.offences if now - time < OFFENCE_SECONDS)
    if standing.state == "excluded" and now >= standing.until:
        standing = replace(standing, state="expired", until=standing.until + OFFENCE_SECONDS)
    return replace(standing if now < standing.until else Standing(), offences=offences)


def _after(standing: Standing, record: NodeRecord) -> Standing:
    """Gives the standing after one more record."""
    strikes = standing.records if standing.state in ("struck", "suspect") else ()
    match record.kind, standing.state:
        case "forgive", _:
            return Standing()
        case "pass", "expired":
            return replace(standing, state="probation", until=record.time + PROBATION_SECONDS)
        case "strike", "good":
            return Standing("struck", strike_ends(record), (record,), standing.offences)
        case "exclude", "excluded":
            # Runs that share a node all report its one fault, which is one offence.
            until = max(
                standing.until, record.time + _exclusion_seconds(record, len(standing.offences))
            )
            return replace(standing, until=until, records=(*standing.records, record))
        case "strike" | "suspect", "good" | "struck" | "suspect" | "expired" | "probation":
            # A brief strike makes a suspect only while it lasts.
            brief = [each for each in strikes[-1:] if each.seconds != "auto"]
            until = min(map(strike_ends, [record, *brief]))
            return Standing("suspect", until, (*strikes, record), standing.offences)
        case "exclude", _:
            offences = (*standing.offences, record.time)
            until = record.time + _exclusion_seconds(record, len(offences))
            return Standing("excluded", until, (*strikes, record), offences)
    # Notably, passing a check does not shorten an exclusion: flaky nodes pass checks.
    return standing


def _exclusion_seconds(record: NodeRecord, offences: int) -> float:
    """Gives how long an exclusion lasts. Unless the record says, each offence doubles it."""
    if record.seconds == "auto":
        return EXCLUSION_LENGTHS.pause(max(offences - 1, 0))
    return math.inf if record.seconds == "forever" else record.seconds


@dataclass(frozen=True)
class Exclusions:
    """The nodes that a job should do without, and which of them are better than none."""

    unfit: frozenset[str] = frozenset()
    """These are never used: a person or a burn-in excluded them, or no check shows their fault."""
    avoided: frozenset[str] = frozenset()
    """These are used only if a job has too few others, and only if they pass their checks."""
    identified_at: Mapping[str, float] = field(default_factory=dict)
    """When the GPUs of these nodes were last listed, for those whose records name their GPUs."""

    @classmethod
    def of(cls, records: Sequence[NodeRecord], now: float) -> "Exclusions":
        """Gives the suspect and excluded nodes, split by whether their fault may be over."""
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
        """Adds these nodes to those that are avoided, unless they are unfit."""
        return Exclusions(self.unfit, self.avoided.union(nodes) - self.unfit, self.identified_at)

    def looked_at(self, nodes: Iterable[str], when: float) -> "Exclusions":
        """Notes that a job has had these nodes. The next would learn no more about their GPUs."""
        known = self.identified_at
        later = {node: max(known[node], when) for node in nodes if node in known}
        return replace(self, identified_at={**known, **later})

    def without_rebooted(self, booted_at: Mapping[str, float]) -> "Exclusions":
        """Lets in the nodes that may be new machines. Only a job can look at their GPUs."""
        rebooted = {node for node, at in self.identified_at.items() if booted_at.get(node, 0) > at}
        return Exclusions(self.unfit - rebooted, self.avoided - rebooted)


def _may_be_over(exclusion: NodeRecord) -> bool:
    """Whether a node that passes its checks again is worth a try. One that miscomputed is not."""
    if exclusion.seconds != "auto":
        return False
    return bool(exclusion.check) or exclusion.cause not in ("gpu_hardware", "numerics")
