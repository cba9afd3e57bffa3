"""Folds records into each node's standing. Pure."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from .records import Record

DAY = 86_400.0
STRIKE_SECONDS = 7 * DAY
FIRST_EXCLUSION_SECONDS = DAY
LONGEST_EXCLUSION_SECONDS = 32 * DAY
PROBATION_SECONDS = 7 * DAY
OFFENCE_SECONDS = 90 * DAY

# expired: its exclusion has run out, and it should pass a check before it trains again.
State = Literal["good", "struck", "excluded", "expired", "probation"]


@dataclass(frozen=True)
class Standing:
    state: State = "good"
    until: float = math.inf
    """When the state ends by itself."""
    records: tuple[Record, ...] = ()
    """The evidence for the state."""
    offences: tuple[float, ...] = ()
    """When each remembered exclusion began."""


def standings(records: Iterable[Record], now: float) -> dict[str, Standing]:
    """Of every node with a record, sorted by name. The records may come in any order."""
    by_node: dict[str, list[Record]] = defaultdict(list)
    # A set, so that a run may list a record that it has also read back from the folder.
    for record in sorted(set(records), key=lambda record: (record.time, repr(record))):
        by_node[record.node].append(record)
    return {node: _fold(by_node[node], now) for node in sorted(by_node)}


def excluded_nodes(records: Iterable[Record], now: float) -> list[str]:
    return [node for node, found in standings(records, now).items() if found.state == "excluded"]


def _fold(records: Sequence[Record], now: float) -> Standing:
    clears = [record for record in records if record.kind == "clear"]
    standing = Standing()
    for record in records:
        if not any(_voids(clear, record) for clear in clears):
            standing = _after(_aged(standing, record.time), record)
    return _aged(standing, now)


def _voids(clear: Record, record: Record) -> bool:
    """A voided strike never happened, and so neither did an exclusion that rested on it."""
    in_time = clear.since <= record.time <= clear.time
    return record.kind == "strike" and record.source == clear.source and in_time


def _aged(standing: Standing, now: float) -> Standing:
    offences = tuple(time for time in standing.offences if now - time < OFFENCE_SECONDS)
    if standing.state == "excluded" and now >= standing.until:
        standing = replace(standing, state="expired", until=standing.until + OFFENCE_SECONDS)
    return replace(standing if now < standing.until else Standing(), offences=offences)


def _after(standing: Standing, record: Record) -> Standing:
    match record.kind, standing.state:
        case "forgive", _:
            return Standing()
        case "pass", "expired":
            return replace(standing, state="probation", until=record.time + PROBATION_SECONDS)
        case "strike", "good":
            return Standing("struck", record.time + STRIKE_SECONDS, (record,), standing.offences)
        case "exclude", "excluded":
            # Runs that share a node all report its one fault, which is one offence.
            until = max(standing.until, record.time + _sentence(record, len(standing.offences)))
            return replace(standing, until=until, records=(*standing.records, record))
        case ("exclude", _) | ("strike", "struck" | "expired" | "probation"):
            offences = (*standing.offences, record.time)
            earlier = standing.records if standing.state == "struck" else ()
            until = record.time + _sentence(record, len(offences))
            return Standing("excluded", until, (*earlier, record), offences)
    # Notably, passing a check does not shorten an exclusion: flaky nodes pass checks.
    return standing


def _sentence(record: Record, offences: int) -> float:
    if record.seconds == "auto":
        doublings = min(max(offences - 1, 0), 32)
        return min(FIRST_EXCLUSION_SECONDS * 2.0**doublings, LONGEST_EXCLUSION_SECONDS)
    return math.inf if record.seconds == "forever" else record.seconds
