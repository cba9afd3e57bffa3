"""Tells when whole steps have become slower than the run's best, why, and whether to act.

A slow link holds up every rank alike, so the comparison is with the run's own past.

A test that finds no slow node is repeated only if steps slow by another `watchdog.straggler_ratio`,
or recover and slow again, and the run waits twice as long each time.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...run.breakdown.summary import MeasuredStep, groups
from ...run.journal import events as ev
from ...run.journal.parts import COMPUTE, PARTS, TRAFFIC, Part
from ...run.model.layout import Layout
from ...run.text import natural_order, plural
from ..topology.hostlist import compress

STRETCHES = 4
"""A slowdown is lasting if so many stretches of steps in a row are all slow."""
FEWEST_STEPS = 3
"""In a stretch."""
# A best that is barely better is not worth a line in the journal.
_BETTER = 0.99
MEASURED_STEPS = 8
"""So many of the latest give a part's typical time."""
MEASURED_TO_BLAME = 3
"""With fewer, one stall of one rank would pass for typical."""
_NAMED_NODES = 16


class Stretch(NamedTuple):
    """Some steps in a row, with their total times."""

    first_step: int
    steps: int = 0
    seconds: float = 0.0
    storage_seconds: float = 0.0
    """The part of `seconds` that went to waits for data and saves."""

    @property
    def step_seconds(self) -> float:
        return self.seconds / self.steps


@dataclass(frozen=True)
class Window:
    """The latest stretches, and those of their steps whose parts were measured."""

    stretches: Sequence[Stretch]
    measured: Sequence[MeasuredStep] = ()
    layout: Layout | None = None
    """A script has none, and no measured steps."""

    def times(self) -> ev.StepTimes:
        """Gives a typical step's times. They are medians, so one long save does not count."""
        seconds = median(each.step_seconds for each in self.stretches)
        storage = median(each.storage_seconds / each.steps for each in self.stretches)
        if not self.layout:
            return ev.StepTimes(seconds, storage)
        compute = float(np.median(self._by_step(*COMPUTE).max(axis=1)))
        callbacks = float(np.median(self._by_step("callbacks").max(axis=1)))
        transfer = {part: float(self.transfers(part).max()) for part in TRAFFIC}
        stages = np.median(self.by_rank(*COMPUTE).reshape(self.layout.pipeline, -1), axis=1)
        return ev.StepTimes(seconds, storage, compute, callbacks, transfer, stages.tolist())

    def by_rank(self, *parts: Part) -> NDArray[np.float32]:
        """Gives each rank's typical time in these parts."""
        return np.asarray(np.median(self._by_step(*parts), axis=0))

    def transfers(self, part: Part) -> NDArray[np.float32]:
        """Gives each group's shortest wait, which a slow link lengthens and a late rank cannot."""
        assert self.layout
        return np.asarray(self.by_rank(part)[groups(self.layout, part)].min(axis=1))

    def _by_step(self, *parts: Part) -> NDArray[np.float32]:
        columns = [PARTS.index(part) for part in parts]
        latest = self.measured[-MEASURED_STEPS:]
        return np.array([step.parts[:, columns].sum(axis=1) for step in latest])


def is_new_best(now: ev.StepTimes, best: ev.StepTimes | None) -> bool:
    return best is None or now.seconds < best.seconds * _BETTER


def is_slow(window: Window, than_seconds: float, ratio: float) -> bool:
    """Whether the steps of every stretch take `ratio` times as long."""
    return all(each.step_seconds > than_seconds * ratio for each in window.stretches)


def has_recovered(now: ev.StepTimes, best: ev.StepTimes, ratio: float) -> bool:
    """Whether steps are halfway back, so that a run near the limit does not keep crossing it."""
    return now.seconds < best.seconds * (1 + ratio) / 2


@dataclass(frozen=True)
class Explanation:
    """What the parts of a step say of a slowdown."""

    cause: ev.SlowdownCause
    evidence: str
    node: str | None = None
    """The node that they single out."""
    rank: int | None = None

    @property
    def needs_link_tests(self) -> bool:
        return self.cause in ("link", "unknown") and self.node is None


def explain(window: Window, best: ev.StepTimes, nodes: Sequence[str]) -> Explanation:
    """Finds what accounts for half of the extra time. `nodes` are in rank order.

    The rank with the most work of its own sets the pace. If that work has not grown, all the ranks
    are waiting for transfers.
    """
    now = window.times()
    half = (now.seconds - best.seconds) / 2
    grown: dict[ev.SlowdownCause, float] = {
        "storage": now.storage - best.storage,
        "callbacks": now.callbacks - best.callbacks,
        "compute": now.compute - best.compute,
    }
    if sum(max(each, 0.0) for each in grown.values()) < half:
        if window.layout:
            return _explain_waits(window, now, best, nodes)
        return Explanation("unknown", "a script's steps have no breakdown to say why")
    cause = max(grown, key=grown.__getitem__)
    if cause == "storage":
        waits = f"waits for data and saves take {_against(now.storage, best.storage)}"
        return Explanation(cause, f"{waits}, which blames no node")
    if cause == "callbacks":
        return Explanation(cause, f"callbacks take {_against(now.callbacks, best.callbacks)}")
    compute = window.by_rank(*COMPUTE)
    slow = _nodes_of(np.flatnonzero(compute > best.compute + grown[cause] / 2), len(compute), nodes)
    times = _against(now.compute, best.compute)
    if len(slow) == 1 < len(nodes):
        if _others_have_slowed(compute, best, nodes.index(slow[0]), len(nodes)):
            return Explanation("compute", f"computing takes {times}, and has grown on most nodes")
        rank = int(compute.argmax())
        return Explanation("rank", f"rank {rank} on {slow[0]} computes for {times}", slow[0], rank)
    where = f"the ranks on {name_nodes(slow)}" if slow else "one rank after another"
    return Explanation("compute", f"computing takes {times} for {where}, which blames no node")


def _others_have_slowed(
    compute: NDArray[np.float32], best: ev.StepTimes, place: int, nodes: int
) -> bool:
    """Whether the other nodes' computation has grown by half the share that this one's has.

    The node that always had most to do, such as the last stage's, stands out when all slow alike.
    """
    if not (best.stage_compute and min(best.stage_compute) > 0):
        return False
    before = np.repeat(best.stage_compute, len(compute) // len(best.stage_compute))
    others = np.delete((compute / before).reshape(nodes, -1), place, axis=0)
    return bool(np.median(others) - 1 > (compute.max() / best.compute - 1) / 2)


def _explain_waits(
    window: Window, now: ev.StepTimes, best: ev.StepTimes, nodes: Sequence[str]
) -> Explanation:
    """Names the traffic that has grown, and a node if only the links inside that one are slow."""
    assert window.layout
    grown = {part: now.transfer[part] - best.transfer.get(part, 0.0) for part in TRAFFIC}
    part, half = max(grown, key=grown.__getitem__), (now.seconds - best.seconds) / 2
    if grown[part] < half:
        return Explanation("link", "no rank has more work, and all of them wait longer")
    before, transfers = best.transfer.get(part, 0.0), window.transfers(part)
    members = groups(window.layout, part)[transfers > before + grown[part] / 2]
    slow = _nodes_of(members.ravel(), window.layout.ranks, nodes)
    kind = part.replace("_", "-")
    text = f"{kind} transfers take {_against(now.transfer[part], before)} on {name_nodes(slow)}"
    if len(slow) == 1 < len(nodes):
        return Explanation("link", text, slow[0], int(members.min()))
    return Explanation("link", text)


def name_nodes(nodes: Sequence[str]) -> str:
    """Names a few nodes, and only counts many."""
    if len(nodes) > _NAMED_NODES:
        return plural(len(nodes), "node")
    return compress(sorted(nodes, key=natural_order))


def _nodes_of(ranks: NDArray[np.int64], of: int, nodes: Sequence[str]) -> list[str]:
    return [nodes[place] for place in np.unique(ranks // (of // len(nodes)))]


def _against(seconds: float, best: float) -> str:
    return f"{seconds:.3g} s a step (at best {best:.3g} s)"


def is_worth_stopping(
    now: float, best: float, *, lost: float, left: float | None, cost: float, in_vain: int
) -> bool:
    """Whether to stop for `cost` seconds, in a run whose steps take `now` and once took `best`.

    Nobody knows how long a slowdown will last, so it must first have `lost` what the stop would.
    That doubles with each test that was `in_vain`. The stop must also pay within the seconds of
    training that are `left`, where those are known.
    """
    pays = left is None or left * (1 - best / now) > cost
    return pays and lost >= cost * 2.0**in_vain
