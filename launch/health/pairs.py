"""Finds the node behind a fabric fault that names none, by testing nodes in pairs. Pure.

rounds = []
while pairs := next_round(nodes, rounds):
    rounds.append([Trial(a, b, passed=...) for a, b in pairs])  # all at once
culprits(nodes, rounds)
"""

from collections.abc import Sequence
from dataclasses import dataclass

MOST_ROUNDS = 6
# One failure could be the partner's fault, or chance.
FAILURES_THAT_CONVICT = 2


@dataclass(frozen=True)
class Trial:
    first: str
    second: str
    passed: bool | None
    """None where the test itself could not be run, which is evidence of nothing."""


type Rounds = Sequence[Sequence[Trial]]


def next_round(nodes: Sequence[str], rounds: Rounds) -> list[tuple[str, str]]:
    """Disjoint pairs that have not met. Empty when testing is over."""
    if len(rounds) >= MOST_ROUNDS:
        return []
    met = _meetings(nodes, rounds)
    good = _good(met)
    if good:
        waiting = [node for node in nodes if node not in good and not _convicted(node, met, good)]
        free = list(good)
    else:
        waiting = [node for node in nodes if len(met[node]) < FAILURES_THAT_CONVICT]
        waiting.sort(key=lambda node: len(met[node]))
        # Neighbours share a switch, so partners are sought half the list away.
        half = len(waiting) // 2
        free = waiting[half:] + waiting[:half]
    pairs: list[tuple[str, str]] = []
    busy: set[str] = set()
    for node in waiting:
        partners = (other for other in free if other not in busy and other not in met[node])
        partner = next((other for other in partners if other != node), None)
        if node not in busy and partner is not None:
            pairs.append((node, partner))
            busy |= {node, partner}
    return pairs


def culprits(nodes: Sequence[str], rounds: Rounds) -> dict[str, str]:
    """Each node to blame, with the evidence. Nobody, unless most nodes are known to be good."""
    met = _meetings(nodes, rounds)
    good = _good(met)
    if 2 * len(good) <= len(nodes):
        return {}
    return {
        node: f"failed a pair test with each of {', '.join(partners)}, which passed with others"
        for node in nodes
        if node not in good and (partners := _convicted(node, met, good))
    }


type _Meetings = dict[str, dict[str, bool | None]]


def _meetings(nodes: Sequence[str], rounds: Rounds) -> _Meetings:
    """A node may be lost between rounds: its trials then count for nothing."""
    met: _Meetings = {node: {} for node in nodes}
    for trial in (trial for trials in rounds for trial in trials):
        if trial.first in met and trial.second in met:
            met[trial.first][trial.second] = met[trial.second][trial.first] = trial.passed
    return met


def _good(met: _Meetings) -> list[str]:
    return [node for node, partners in met.items() if any(partners.values())]


def _convicted(node: str, met: _Meetings, good: Sequence[str]) -> list[str]:
    """The good nodes that it failed with, if they are enough."""
    failed = [other for other, passed in met[node].items() if passed is False and other in good]
    return failed if len(failed) >= FAILURES_THAT_CONVICT else []
