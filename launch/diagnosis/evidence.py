"""The clues of one job, sorted by what they can prove."""

from collections.abc import Sequence
from dataclasses import dataclass
from signal import SIGABRT

from ...run.journal.causes import Cause
from .clues import Clue, Role, signal_of, was_killed, was_told_to_end
from .places import RankMap, only
from .timeline import Timeline


@dataclass(frozen=True)
class Explanation:
    """A cause that the logs support, with the clues for it and the nodes that it singles out."""

    cause: Cause
    clues: Sequence[Clue]
    rank: int | None = None
    nodes: Sequence[str] = ()
    note: str = ""
    known: bool = True


class JobEvidence:
    """Sorts a job's clues into failures, and the effects of failures on other ranks."""

    def __init__(self, clues: Sequence[Clue]) -> None:
        self.timeline = timeline = Timeline(clues)
        self.places = RankMap(timeline)
        self.waits = timeline.having(Role.WAITING)
        self.collateral = timeline.having(Role.COLLATERAL)
        self.exits = [c for c in timeline.having(Role.DEATH) if not was_told_to_end(c)]
        self.unreachable = timeline.having(Role.UNREACHABLE)
        self.unexplained = list(filter(self._is_failure, timeline.having(Role.FAILURE)))
        # Transfers also fail when their other end has given up or died.
        ended = self.waits[:1] + self.exits[:1]
        links = timeline.having(Role.LINK)
        self.links = [c for c in links if c.rule.name == "port down" or not self._after(c, ended)]
        self.collateral += [
            c for c in links if c.rule.name != "port down" and self._after(c, ended)
        ]
        complaints = [c for c in self.waits + self.collateral if "culprit" not in c.facts]
        self.victims = {self.places.rank(clue) for clue in complaints}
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
        """Every clue that shows something going wrong, in the order of time."""
        found = self.hardware + self.explained + self.exits + self.waits + self.collateral
        found += self.links + self.unreachable + self.unexplained
        return sorted(found, key=self.timeline.order)

    def initiator(self, clues: Sequence[Clue]) -> int | None:
        """Gives the one rank behind these clues, or the one whose timestamp is clearly first."""
        ranked = [clue for clue in clues if self.places.rank(clue) is not None]
        stamps = [stamp for c in ranked if (stamp := self.timeline.stamp(c)) is not None]
        if ranked and len(stamps) == len(ranked):
            ranked = [clue for clue in ranked if self.timeline.when(clue) <= min(stamps) + 1]
        return only(map(self.places.rank, ranked))

    def death_after(self, error: Clue) -> Clue | None:
        """torchrun's report, with the host, of the process that printed an unlabelled error.

        It is the first death reported below the error, unless a victim's could be meant.
        """
        local = error.facts.get("local")
        reports = [
            death
            for death in self.exits
            if (death.file, death.task) == (error.file, error.task)
            and death.line > error.line
            and "local" in death.facts
            and local in (None, death.facts["local"])
        ]
        if not reports:
            return None
        first = min(reports, key=lambda death: death.line)
        named = [d for d in reports if d.host and d.facts["pid"] == first.facts["pid"]]
        rivals = (
            clue
            for clue in self.waits + self.collateral + self.links + self.exceptions
            if clue.file == error.file
            and clue.role is not error.role
            and clue.line < first.line
            and clue.facts.get("local", first.facts["local"]) == first.facts["local"]
        )
        if not named or any(clue.rank in (None, named[0].rank) for clue in rivals):
            return None
        return named[0]

    def _is_failure(self, clue: Clue) -> bool:
        """Tells whether a line that gives no cause really shows that the job failed."""
        last_step = self.timeline.last_step
        if clue.rule.name == "winding up":
            return not any(stop.rule.cause for stop in self.timeline.stops)
        if clue.rule.name != "final output" or last_step is None:
            return True
        if "slurmstepd" in clue.text:  # it also complains as it cleans up after a good job
            return False
        # A file of errors alone may end on one from the start, which the job survived.
        return clue.file == last_step.file or self.timeline.precedes(last_step, clue)

    def _not_after_own_timeout(self, clues: list[Clue]) -> list[Clue]:
        """Drops what a rank said after it timed out, unless that is about its hardware.

        A rank whose collective was aborted goes on with garbage, and may fail in any way.
        """
        kept, gave_up = [], set()
        for clue in clues:
            if clue.role is Role.WAITING and clue.rank is not None:
                gave_up.add(clue.rank)
            elif clue.rank not in gave_up or clue.role is Role.HARDWARE:
                kept.append(clue)
        return kept

    def _is_crash(self, death: Clue) -> bool:
        """Whether the process died of a signal or vanished, and no other's failure explains it."""
        signal = signal_of(death)
        if signal is None and death.rule.name != "worker died":
            return False
        if self.places.rank(death) in self.victims or self._after(death, self.waits[:1]):
            return False
        if signal in (SIGABRT, None) and self._aborted_by_library(death):
            return False
        # A launcher kills the workers that are slow to follow the first.
        if was_killed(death) and death.rule.name == "hydra":  # it lists them in the order of ranks
            return all(was_killed(other) for other in self.exits if other.rule is death.rule)
        if was_killed(death) and not was_killed(self.exits[0]):
            return not self._after(death, self.exits[:1])
        return True

    def _aborted_by_library(self, death: Clue) -> bool:
        """Tells whether NCCL or UCX aborted the process, as they do when a transfer fails."""
        if (rank := self.places.rank(death)) is None:
            lost_peer = self.collateral and death.rule.name != "worker died"
            return bool(self.waits or self.links or lost_peer)
        return any(self.places.rank(clue) in (None, rank) for clue in self.links)

    def _own_exceptions(self) -> list[Clue]:
        """Leaves out those that only wrap another error, or came of another rank's end."""
        others = self.waits + self.collateral + self.symptoms + self.links
        wrapped = {c.speaker: c.line for c in reversed(others) if self.places.rank(c) is not None}
        first = self.waits[:1] + self.crashes[:1]
        return [
            clue
            for clue in self.timeline.having(Role.EXCEPTION)
            if clue.line <= wrapped.get(clue.speaker, clue.line) and not self._after(clue, first)
        ]

    def _after(self, clue: Clue, others: Sequence[Clue]) -> bool:
        return any(self.timeline.precedes(other, clue) for other in others)
