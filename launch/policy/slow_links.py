"""Finds the node with a slow link, from the rates of all-reduces between pairs of nodes.

A pair is as slow as its slower node. The pairs of a round run at once, so one slow node takes two
rounds to find, among four nodes or among thousands.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import median_low

from ...run.text import plural, size
from ..health import pair_test
from ..health.pair_test import PairTrial, Rounds
from .slowdowns import name_nodes

ENOUGH_NODES = 4
"""So many make two pairs, which can be compared in the first round."""
USUAL_ROUNDS = 2
# A port that has lost half its lanes, or fallen back by a generation, has half the rate.
_SLOW_SHARE = 0.7


@dataclass(frozen=True)
class LinkFinding:
    """What the tests have shown."""

    evidence: str
    node: str | None = None
    """The node that they single out."""


def next_round(nodes: Sequence[str], rounds: Rounds) -> list[tuple[str, str]]:
    """Gives the pairs to time next, or none when testing is over."""
    if len(nodes) < ENOUGH_NODES:  # one pair at a time has nothing to be compared with
        return list(combinations(nodes, 2))[len(rounds) :][:1]
    # Each slow node drags its partner down, so the upper quartile stands for the sound ones.
    rates = sorted(_best_rates(rounds).values())
    usual = rates[len(rates) * 3 // 4] if rates else 0.0
    return pair_test.next_round(nodes, _graded(rounds, usual))


def judge_links(nodes: Sequence[str], rounds: Rounds) -> LinkFinding:
    """Names a node that is slow with two sound partners, unless another node is as slow."""
    rates = _best_rates(rounds)
    if not (usual := median_low(rates.values() or [0.0])):
        return LinkFinding("too few of the pair tests gave a rate, so no node is blamed")
    slow = sorted(pair_test.culprits(nodes, _graded(rounds, usual)), key=rates.__getitem__)
    typical = f"{size(usual)}/s"
    if not slow:
        tested = plural(len(rates), "node")
        return LinkFinding(f"pair tests of {tested} single out none: most reach {typical}")
    node = slow[0]
    speed = f"{size(rates[node])}/s in pair tests, where most nodes reach {typical}"
    alike = [each for each in slow if rates[each] * _SLOW_SHARE <= rates[node]]
    if len(alike) > 1:
        shared = "They may share a switch, so none is blamed"
        return LinkFinding(f"{name_nodes(alike)} reach as little as {speed}. {shared}")
    return LinkFinding(f"{node} reaches at most {speed}", node)


def _best_rates(rounds: Rounds) -> Mapping[str, float]:
    """Gives each node's best rate with any partner. A test that failed has a rate of 0."""
    rates: dict[str, float] = {}
    for trial in (trial for trials in rounds for trial in trials if trial.passed is not None):
        for node in (trial.first, trial.second):
            rates[node] = max(rates.get(node, 0.0), trial.rate)
    return rates


def _graded(rounds: Rounds, usual: float) -> Rounds:
    """Gives the same trials, where only those that were fast enough have passed."""
    least = usual * _SLOW_SHARE
    return [
        [PairTrial(t.first, t.second, t.passed and t.rate >= least) for t in trials]
        for trials in rounds
    ]
