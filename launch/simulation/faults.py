"""What goes wrong in a simulation: at random, or as the `faults` setting rehearses it."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ...run.errors import UserError
from ...run.journal.causes import Cause
from ...run.settings.schema import Fault as Rehearsal

DAY = 86_400
MOST_FAULTS = 200_000

# Llama 3's 419 unexpected interruptions (arXiv:2407.21783, Table 5), sorted into our causes.
CAUSE_COUNTS: dict[Cause, int] = {
    "gpu_hardware": 268,
    "crash": 56,
    "node_lost": 46,
    "interconnect": 42,
    "hang": 7,
}

Sign = Literal["notice", "notice_hang", "notice_silence"]
"""How a fault shows, by the name of the cost of noticing it."""

_SIGNS: dict[Cause, Sign] = {
    "hang": "notice_hang",
    "interconnect": "notice_hang",
    "node_lost": "notice_silence",
}
_HANGS = ("hang", "freeze", "spin", "wrong_collective", "cut_off", "stuck_stream")
_REHEARSED_CAUSES: dict[str, Cause] = {
    "kill": "crash",
    "error": "crash",
    "kill_node": "node_lost",
    "freeze_node": "node_lost",
    **dict.fromkeys(_HANGS, "hang"),
}


@dataclass(frozen=True)
class Fault:
    at: float
    node: str
    cause: Cause
    rank: int | None = None
    rehearsed: str | None = None
    """Its kind, if it comes from the `faults` setting."""

    @property
    def sign(self) -> Sign:
        # A killed agent's connection closes, so nobody waits for it to fall silent.
        return "notice" if self.rehearsed == "kill_node" else _SIGNS.get(self.cause, "notice")

    @property
    def is_hardware(self) -> bool:
        return self.cause not in ("crash", "hang")


def node_names(count: int) -> list[str]:
    return [f"node{index}" for index in range(count)]


def random_faults(nodes: int, node_mttf: float, seconds: float, seed: int) -> list[Fault]:
    """Each node has its own stream, so that adding spares changes no other node's faults."""
    refuse_too_many(nodes * seconds / node_mttf)
    faults, causes, weights = [], list(CAUSE_COUNTS), list(CAUSE_COUNTS.values())
    for node in node_names(nodes):
        draw, at = random.Random(f"{seed} {node}"), 0.0
        while (at := at + draw.expovariate(1 / node_mttf)) < seconds:
            faults.append(Fault(at, node, draw.choices(causes, weights)[0]))
    return sorted(faults, key=lambda fault: fault.at)


def refuse_too_many(faults: float) -> None:
    if faults > MOST_FAULTS:
        raise UserError(f"that is about {faults:.3g} failures, over {MOST_FAULTS:,}: lower --days")


def rehearsed_cause(rehearsal: Rehearsal) -> Cause:
    if rehearsal.kind not in _REHEARSED_CAUSES:
        kinds = ", ".join(_REHEARSED_CAUSES)
        raise UserError(f"a fault of kind {rehearsal.kind} cannot be simulated; these can: {kinds}")
    return _REHEARSED_CAUSES[rehearsal.kind]


def rehearsed_fault(
    rehearsal: Rehearsal, at: float, active: Sequence[str], ranks_per_node: int
) -> Fault:
    place = min((rehearsal.rank or 0) // ranks_per_node, len(active) - 1)
    cause = rehearsed_cause(rehearsal)
    return Fault(at, rehearsal.node or active[place], cause, rehearsal.rank, rehearsal.kind)
