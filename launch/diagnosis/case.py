"""The clues of one job, sorted by what they can prove."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...run.causes import Cause
from .clues import Clue, Role
from .places import Places, only
from .timeline import Timeline

# A process ends this way when someone else has already decided that it must.
_TOLD_TO_END = {"-15", "-2", "-1", "143", "130", "Terminated", "Interrupt", "Hangup"}
_ABORTED = {"-6", "134", "Aborted"}
KILLED = {"-9", "137", "Killed"}


@dataclass(frozen=True)
class Finding:
    cause: Cause
    clues: Sequence[Clue]
    rank: int | None = None
    nodes: Sequence[str] = ()
    note: str = ""
    known: bool = True


class Case:
    def __init__(self, clues: Sequence[Clue]) -> None:
        self.timeline = timeline = Timeline(clues)
        self.places = Places(timeline)
        self.waits = timeline.having(Role.WAITING)
        self.collateral = timeline.having(Role.COLLATERAL)
        self.exits = [c for c in timeline.having(Role.DEATH) if ending(c) not in _TOLD_TO_END]
        # Transfers also fail when their other end has given up or died.
        ended = self.waits[:1] + self.exits[:1]
        links = timeline.having(Role.LINK)
        self.links = [c for c in links if c.rule.name == "port down" or not self._after(c, ended)]
        self.collateral += [
            c for c in links if c.rule.name != "port down" and self._after(c, ended)
        ]
        self.victims = {c.rank for c in self.waits + self.collateral if "culprit" not in c.facts}
        self.victims.discard(None)

        # Slurm reports these when it reaps the step, which may be after it has cancelled it.
        late = [] if timeline.evictions else timeline.named("cgroup oom", "task oom")
        late += timeline.named("node failure")
        found = dict.fromkeys(self._not_after_own_timeout(timeline.before_stop) + late)
        self.hardware = [clue for clue in found if clue.role is Role.HARDWARE]
        self.faults = [clue for clue in found if clue.role is Role.FAULT]
        self.symptoms = [clue for clue in found if clue.role is Role.GPU_SYMPTOM]
        self.crashes = [clue for clue in self.exits if self._is_crash(clue)]
        self.exceptions = self._own_exceptions()

    @property
    def explained(self) -> list[Clue]:
        """The clues that name a cause, which need not be hardware."""
        return self.faults + self.exceptions + self.symptoms

    @property
    def failures(self) -> list[Clue]:
        found = self.hardware + self.explained + self.exits + self.waits + self.collateral
        return sorted(found + self.links, key=self.timeline.order)

    def initiator(self, clues: Sequence[Clue]) -> int | None:
        """The one rank behind these clues, or the one whose own timestamp is clearly first."""
        ranked = [clue for clue in clues if self.places.rank(clue) is not None]
        stamps = [stamp for c in ranked if (stamp := self.timeline.stamp(c)) is not None]
        if ranked and len(stamps) == len(ranked):
            ranked = [clue for clue in ranked if self.timeline.when(clue) <= min(stamps) + 1]
        return only(map(self.places.rank, ranked))

    def _not_after_own_timeout(self, clues: list[Clue]) -> list[Clue]:
        """A rank whose collective was aborted goes on with garbage, and fails in any way."""
        kept, gave_up = [], set()
        for clue in clues:
            if clue.role is Role.WAITING and clue.rank is not None:
                gave_up.add(clue.rank)
            elif clue.rank not in gave_up or clue.role is Role.HARDWARE:
                kept.append(clue)
        return kept

    def _is_crash(self, death: Clue) -> bool:
        code = death.number("code")
        if code is not None and not (code < 0 or 128 < code < 160):
            return False
        if self.places.rank(death) in self.victims or self._after(death, self.waits[:1]):
            return False
        if ending(death) in _ABORTED and self.places.rank(death) is None:
            return not (self.waits or self.collateral or self.links)  # the watchdog aborts
        # A launcher kills the workers that are slow to follow the first.
        if ending(death) in KILLED and ending(self.exits[0]) not in KILLED:
            return not self._after(death, self.exits[:1])
        return True

    def _own_exceptions(self) -> list[Clue]:
        """Leaves out those that only wrap another error, or came of another rank's end."""
        others = self.waits + self.collateral + self.symptoms + self.links
        wrapped = {c.speaker: c.line for c in reversed(others) if c.rank is not None}
        first = self.waits[:1] + self.crashes[:1]
        return [
            clue
            for clue in self.timeline.having(Role.EXCEPTION)
            if clue.line <= wrapped.get(clue.speaker, clue.line) and not self._after(clue, first)
        ]

    def _after(self, clue: Clue, others: Sequence[Clue]) -> bool:
        return any(self.timeline.precedes(other, clue) for other in others)


def ending(death: Clue) -> str:
    """A process's exit code or the first word of its signal's name, as printed."""
    return death.facts.get("code") or death.facts.get("signal", "")
