"""Splits a weighted graph between groups of limited size, cutting as little weight as it can.

The problem is NP-hard. This improves given splits by local search, then shakes the best and
improves it again. Effort is counted in steps, not seconds, so the answer is the same anywhere.
"""

import random
from collections import Counter
from collections.abc import Iterable, Sequence

from .flows import Flows

MOST_STEPS = 400_000

Split = list[int]
"""The group of each position. A position, a node's place in rank order, is a vertex."""


def cut(weights: Flows, split: Sequence[int]) -> int:
    """Gives the weight of the edges that run between groups."""
    return sum(weight for (one, other), weight in weights.items() if split[one] != split[other])


def fill(walk: Sequence[int], sizes: Sequence[int], order: Sequence[int], unit: int) -> Split:
    """Gives stretches of `walk` to the groups in turn: whole units first, then what is left."""
    places = [group for group in order for _ in range(sizes[group] // unit * unit)]
    left_over = sorted(order, key=lambda group: -(sizes[group] % unit))
    places += [group for group in left_over for _ in range(sizes[group] % unit)]
    split = [0] * len(walk)
    for position, group in zip(walk, places, strict=False):
        split[position] = group
    return split


def best_split(weights: Flows, sizes: Sequence[int], starts: Iterable[Split]) -> Split:
    """Gives the best split found, which cuts no more than any of `starts`.

    It is the first of them unless another cuts less.
    """
    ranked = sorted(starts, key=lambda split: cut(weights, split))
    best = ranked[0]
    least = cut(weights, best)
    search = _Search(weights, sizes, len(best))
    rng = random.Random(0)
    while least and search.steps > 0:
        split = search.improve(ranked.pop(0) if ranked else search.shake(best, rng))
        if (weight := cut(weights, split)) < least:
            best, least = split, weight
    return best


class _Search:
    """A local search, which stops when it has used up its `steps`."""

    def __init__(self, weights: Flows, sizes: Sequence[int], count: int) -> None:
        self.steps = min(MOST_STEPS, 100 * count**3)
        self._sizes = sizes
        self._links: list[dict[int, int]] = [{} for _ in range(count)]
        for (one, other), weight in weights.items():
            self._links[one][other] = self._links[other][one] = weight

    def shake(self, split: Split, rng: random.Random) -> Split:
        """Empties a few groups and grows them anew, so that tightly bound positions move as one."""
        start = rng.randrange(len(split))
        chosen = {split[start], rng.randrange(len(self._sizes))}
        chosen |= {split[other] for other in self._links[start]} | {rng.choice(split)}
        loose = [position for position, group in enumerate(split) if group in chosen]
        self.steps -= len(loose) ** 2 // 2
        if self.steps <= 0:
            return split
        rng.shuffle(loose)
        room = sum(self._sizes[group] for group in chosen) - len(loose)
        split = list(split)
        for group in rng.sample(sorted(chosen), len(chosen)):
            unused = rng.choice([0, rng.randint(0, min(room, self._sizes[group]))])
            room -= unused
            pull: Counter[int] = Counter()
            for _ in range(min(self._sizes[group] - unused, len(loose))):
                position = max(loose, key=pull.__getitem__)
                loose.remove(position)
                split[position] = group
                pull.update(self._links[position])
        return split

    def improve(self, split: Split) -> Split:
        """Moves and swaps positions until none gains by it."""
        split = list(split)
        members: list[set[int]] = [set() for _ in self._sizes]
        for position, group in enumerate(split):
            members[group].add(position)
        moved = True
        while moved and self.steps > 0:
            moved = False
            for position in range(len(split)):
                for one, group in self._best_move(position, split, members):
                    members[split[one]].remove(one)
                    members[group].add(one)
                    split[one] = group
                    moved = True
        return split

    def _best_move(
        self, position: int, split: Split, members: Sequence[set[int]]
    ) -> list[tuple[int, int]]:
        """Finds the position's best move or swap, as (position, new group) pairs. May be empty."""
        home = split[position]
        pull = self._pull(position, split)
        most = 0
        best = []
        for group, weight in pull.items():
            # A swap gains only if one of the two would gain alone, and both are looked at.
            if (gain := weight - pull.get(home, 0)) <= 0 or self.steps <= 0:
                continue
            if len(members[group]) < self._sizes[group] and gain > most:
                most, best = gain, [(position, group)]
            for other in members[group]:
                theirs = self._pull(other, split)
                both = gain + theirs.get(home, 0) - theirs.get(group, 0)
                both -= 2 * self._links[position].get(other, 0)
                if both > most:
                    most, best = both, [(position, group), (other, home)]
        return best

    def _pull(self, position: int, split: Split) -> dict[int, int]:
        """Gives the weight between a position and each group."""
        self.steps -= 1 + len(self._links[position])
        pull: dict[int, int] = {}
        for other, weight in self._links[position].items():
            pull[split[other]] = pull.get(split[other], 0) + weight
        return pull
