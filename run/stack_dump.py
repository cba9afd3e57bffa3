"""Every rank's stacks at one moment, grouped where they are alike, as `outlast stacks` shows."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path, PurePath

import msgspec

from .link.stacks import MAIN_THREAD, Frame, ThreadStack
from .system.files import write_atomically
from .text import at_step, plural

# What fits on a screen.
_DETAILED_GROUPS = 3
_DETAILED_FRAMES = 6
_BRIEF_GROUPS = 6
_RANGES = 4


class StackGroup(msgspec.Struct):
    """The ranks that have a thread of this name with just these calls, the innermost first."""

    thread: str
    frames: tuple[Frame, ...]
    ranks: list[int]


class Unanswered(msgspec.Struct):
    """Ranks that did not answer, for one reason. Their stacks may have been read from outside."""

    why: str
    ranks: list[int]


class StackDump(msgspec.Struct):
    """What `outlast stacks --json` prints, and the run's folder keeps."""

    attempt: int
    step: int | None
    """The step that was under way."""
    nodes: dict[str, list[int]]
    """The ranks of each node."""
    groups: list[StackGroup]
    """The main threads come first, and the groups of each kind from the largest down."""
    unanswered: list[Unanswered]

    def write(self, path: Path) -> None:
        """Writes it as JSON to `path`, and in full as text beside that."""
        path.parent.mkdir(exist_ok=True)
        write_atomically(path.with_suffix(".txt"), self.full_text().encode(), durable=False)
        write_atomically(path, msgspec.json.encode(self), durable=False)

    def full_text(self) -> str:
        lines = [self._heading(), *self._unanswered_lines(None)]
        for group in self.groups:
            lines += ["", f"{group.thread} of {self._name(group.ranks, None)}"]
            lines += [f"  {each.file}:{each.line} in {each.function}" for each in group.frames]
        return "\n".join([*lines, ""])

    def summary(self) -> str:
        """Gives a screenful. Beside the usual stack it prefers the rarest, which explain a hang."""
        mains = [group for group in self.groups if group.thread == MAIN_THREAD]
        mains[1:] = reversed(mains[1:])
        lines = [self._heading(), *_at_most(self._unanswered_lines(_RANGES), "reason")]
        for group in mains[:_DETAILED_GROUPS]:
            lines += ["", f"The main thread of {self._name(group.ranks, _RANGES)}:"]
            lines += [f"  {_short(frame)}" for frame in group.frames[:_DETAILED_FRAMES]]
        if others := mains[_DETAILED_GROUPS:]:
            brief = [f"  {self._name(g.ranks, _RANGES)}: {_innermost(g)}" for g in others]
            lines += ["", "Other main threads:", *_at_most(brief, "stack")]
        if beside := self._other_threads():
            lines += ["", "Other threads:", *_at_most(beside, "stack")]
        return "\n".join(lines)

    def _other_threads(self) -> list[str]:
        """Gives a line for each place that a kind of thread is at, the rarest first."""
        places: dict[str, set[int]] = defaultdict(set)
        for group in self.groups:
            if group.thread != MAIN_THREAD:
                places[f"{group.thread}, at {_innermost(group)}"].update(group.ranks)
        rarest = sorted(places.items(), key=lambda place: len(place[1]))
        return [f"  {place}: {self._name(sorted(ranks), _RANGES)}" for place, ranks in rarest]

    def _heading(self) -> str:
        ranks = plural(sum(map(len, self.nodes.values())), "rank")
        return f"{ranks} of attempt {self.attempt}, {at_step(self.step)}. Innermost calls first."

    def _unanswered_lines(self, ranges: int | None) -> list[str]:
        return [f"No answer from {self._name(e.ranks, ranges)}: {e.why}" for e in self.unanswered]

    def _name(self, ranks: Sequence[int], most_ranges: int | None) -> str:
        """Names sorted ranks by their ranges, and their node if they share one."""
        runs = [[r for _, r in run] for _, run in groupby(enumerate(ranks), lambda p: p[1] - p[0])]
        ranges = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
        shown = ranges[:most_ranges]
        listed = ", ".join(shown) + (", …" if len(shown) < len(ranges) else "")
        text = f"rank {listed}" if len(ranks) == 1 else f"{len(ranks):,} ranks ({listed})"
        nodes = (node for node, own in self.nodes.items() if ranks[0] in own and ranks[-1] in own)
        return f"{text} on {node}" if (node := next(nodes, None)) else text


def group_stacks(stacks: Iterable[tuple[ThreadStack, Iterable[int]]]) -> list[StackGroup]:
    """Merges equal stacks, each of which comes with ranks that have it."""
    found: dict[ThreadStack, set[int]] = defaultdict(set)
    for stack, ranks in stacks:
        found[stack].update(ranks)
    groups = [StackGroup(each.thread, each.frames, sorted(found[each])) for each in found]
    return sorted(groups, key=lambda g: (g.thread != MAIN_THREAD, -len(g.ranks), g.ranks[0]))


def _innermost(group: StackGroup) -> str:
    return _short(group.frames[0]) if group.frames else "no Python call"


def _short(frame: Frame) -> str:
    return f"{PurePath(*PurePath(frame.file).parts[-2:])}:{frame.line} in {frame.function}"


def _at_most(lines: list[str], noun: str) -> list[str]:
    left = len(lines) - _BRIEF_GROUPS
    return [*lines[:_BRIEF_GROUPS], f"  and {plural(left, f'more {noun}')}"] if left > 1 else lines
