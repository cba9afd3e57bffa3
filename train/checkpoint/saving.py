"""When to snapshot, and into which slot. All ranks decide alike, from the step's vote."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ...run.checkpoint.snapshot import Counters
from ...run.link.base import ControlClient
from ...run.schedule import TrainingSchedule
from ..vote import Ballot
from .staging import Stager

# Keeps checkpoints on their round steps when the last write is nearly done.
_BRIEF_WAIT_SECONDS = 1.0


@dataclass(frozen=True)
class Plan:
    to_buddy: bool
    to_disk: bool
    buddies_hold_last: bool


def _is_due(step: int, last: int, every: int) -> bool:
    return every > 0 and step // every > last // every


class Saver:
    def __init__(
        self, schedule: TrainingSchedule, link: ControlClient, stager: Stager, step: int
    ) -> None:
        self._schedule, self._link, self._stager = schedule, link, stager
        self._last_snapshot = step
        # Not `step`: a save that the failure cut short is due again.
        self._last_save = max(
            (n for n in link.assignment.config.disk_steps if n <= step), default=0
        )
        self._disk_is_slow = False
        # A snapshot's slot is kept until every rank's buddy holds the next snapshot.
        self._kept = [] if stager.restored_slot is None else [stager.restored_slot]
        self._blocked_seconds = 0.0

    def before_update(self) -> None:
        with self._saving() if self._stager.is_opening else self._blocking():
            self._stager.wait()

    def ballot(self, step: int) -> Ballot:
        link = self._link
        disk_due = _is_due(step, self._last_save, link.intervals.disk)
        disk_due |= self._last_save <= link.wanted["save"]
        if disk_due and link.writing and not self._disk_is_slow:
            self._await_disk(_BRIEF_WAIT_SECONDS)
        return Ballot(
            stop=link.stop_requested,
            memory_due=_is_due(step, self._last_snapshot, link.intervals.memory),
            disk_due=disk_due,
            buddy_behind=not link.copied,
            disk_busy=bool(link.writing),
        )

    def plan(self, step: int, vote: Ballot) -> Plan:
        """A slow buddy or disk puts the copy off; only stops and milestones wait for the disk."""
        last = vote.stop or step == self._schedule.last_step
        required = last or self._schedule.base.checkpoint.is_milestone(step)
        to_disk = required or (vote.disk_due and not vote.disk_busy)
        if vote.disk_due and (vote.disk_busy or step % max(self._link.intervals.disk, 1) == 0):
            self._disk_is_slow = vote.disk_busy
        possible = self._link.assignment.config.snapshots and not vote.buddy_behind
        return Plan(possible and (vote.memory_due or to_disk), to_disk, not vote.buddy_behind)

    def save(self, counters: Counters, plan: Plan) -> None:
        if plan.buddies_hold_last:
            self._kept = self._kept[-1:]
        if not (plan.to_buddy or plan.to_disk):
            return
        link = self._link
        if plan.to_disk and link.writing:
            self._await_disk(None)
        with self._blocking():
            slot = min(set(range(self._stager.count)) - set(self._kept) - link.writing)
            if plan.to_buddy:
                self._kept.append(slot)
                self._last_snapshot, link.copied = counters.step, False
            if plan.to_disk:
                link.writing.add(slot)
                self._last_save = counters.step
            self._stager.stage(slot, counters, plan.to_buddy, plan.to_disk)

    def finish(self) -> None:
        """Returns once the agent has the last step, which it writes even if this rank dies."""
        self._link.enter("saving")
        self._stager.wait()

    def take_blocked_seconds(self) -> float:
        """Since this was last called."""
        seconds, self._blocked_seconds = self._blocked_seconds, 0.0
        return seconds

    def _await_disk(self, timeout: float | None) -> None:
        with self._saving():
            self._link.wait_until(lambda: not self._link.writing, timeout)

    @contextmanager
    def _saving(self) -> Iterator[None]:
        """For a wait that may be longer than the watchdog allows a step."""
        phase = self._link.phase
        self._link.enter("saving")
        with self._blocking():
            yield
        self._link.enter(phase)

    @contextmanager
    def _blocking(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._blocked_seconds += time.perf_counter() - began
