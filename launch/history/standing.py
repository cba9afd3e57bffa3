"""Folds records into each node's standing. Pure."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from .records import NodeRecord

DAY = 86_400.0
STRIKE_SECONDS = 7 * DAY
FIRST_EXCLUSION_SECONDS = DAY
LONGEST_EXCLUSION_SECONDS = 32 * DAY
PROBATION_SECONDS = 7 * DAY
OFFENCE_SECONDS = 90 * DAY

# suspect: it has two strikes, which exclude it once the same work has run well on other nodes.
# expired: its exclusion has run out, and it should pass a check before it trains again.
State = Literal["good", "struck", "suspect", "excluded", "expired", "probation"]


@dataclass(frozen=True)
class Standing:
    state: State = "good"
    until: float = math.inf
    """When the state ends by itself."""
    records: tuple[NodeRecord, ...] = ()
    """The evidence for the state."""
    offences: tuple[float, ...] = ()
    """When each remembered exclusion began."""


def standings(records: Iterable[NodeRecord], now: float) -> dict[str, Standing]:
    """Of every node with a record, sorted by name. The records may come in any order."""
    return {node: _fold(_valid(own), now) for node, own in _by_node(records).items()}


def excluded_nodes(records: Iterable[NodeRecord], now: float) -> list[str]:
    return [node for node, found in standings(records, now).items() if found.state == "excluded"]


def valid_records(records: Iterable[NodeRecord]) -> list[NodeRecord]:
    """Those that no later record has voided, by node and then by time."""
    return [record for own in _by_node(records).values() for record in _valid(own)]


def strike_ends(strike: NodeRecord) -> float:
    return strike.time + (STRIKE_SECONDS if isinstance(strike.seconds, str) else strike.seconds)


def _by_node(records: Iterable[NodeRecord]) -> dict[str, list[NodeRecord]]:
    by_node: dict[str, list[NodeRecord]] = defaultdict(list)
    # A set, so that a run may list a record that it has also read back from the folder.
    for record in sorted(set(records), key=lambda record: (record.time, repr(record))):
        by_node[record.node].append(record)
    return dict(sorted(by_node.items()))


def _valid(records: Sequence[NodeRecord]) -> list[NodeRecord]:
    gpus = next((record.gpus for record in reversed(records) if record.gpus), ())
    voiding = [record for record in records if record.kind in ("clear", "return", "forgive")]
    return [
        record
        for record in records
        if not _were_replaced(record.gpus, gpus)
        if not any(_voids(later, record) for later in voiding)
    ]


def _were_replaced(before: Sequence[str], now: Sequence[str]) -> bool:
    """One GPU must have gone and another come, since a broken GPU may simply not be listed."""
    return bool(set(before) - set(now)) and bool(set(now) - set(before))


def _voids(later: NodeRecord, record: NodeRecord) -> bool:
    """A voided record never happened, and neither did an exclusion that rested on strikes."""
    if later.kind == "forgive":
        return record.time < later.time
    if record.source != later.source or not later.since <= record.time <= later.time:
        return False
    if later.kind == "return":
        return record.kind == "exclude" and (record.cause, record.check) == (
            later.cause,
            later.check,
        )
    if record.kind == "exclude":
        return bool(record.work) and record.cause == later.cause
    return record.kind in ("strike", "suspect")


def _fold(records: Sequence[NodeRecord], now: float) -> Standing:
    standing = Standing()
    for record in records:
        standing = _after(_aged(standing, record.time), record)
    return _aged(standing, now)


def _aged(standing: Standing, now: float) -> Standing:
    offences = tuple(time for time in standing.offences if now - time < OFFENCE_SECONDS)
    if standing.state == "excluded" and now >= standing.until:
        standing = replace(standing, state="expired", until=standing.until + OFFENCE_SECONDS)
    return replace(standing if now < standing.until else Standing(), offences=offences)


def _after(standing: Standing, record: NodeRecord) -> Standing:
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
            until = max(standing.until, record.time + _sentence(record, len(standing.offences)))
            return replace(standing, until=until, records=(*standing.records, record))
        case "strike" | "suspect", "good" | "struck" | "suspect" | "expired" | "probation":
            # A brief strike makes a suspect only while it lasts.
            brief = [each for each in strikes[-1:] if each.seconds != "auto"]
            until = min(map(strike_ends, [record, *brief]))
            return Standing("suspect", until, (*strikes, record), standing.offences)
        case "exclude", _:
            offences = (*standing.offences, record.time)
            until = record.time + _sentence(record, len(offences))
            return Standing("excluded", until, (*strikes, record), offences)
    # Notably, passing a check does not shorten an exclusion: flaky nodes pass checks.
    return standing


def _sentence(record: NodeRecord, offences: int) -> float:
    if record.seconds == "auto":
        doublings = min(max(offences - 1, 0), 32)
        return min(FIRST_EXCLUSION_SECONDS * 2.0**doublings, LONGEST_EXCLUSION_SECONDS)
    return math.inf if record.seconds == "forever" else record.seconds
