"""Takes snapshots: `Saver` decides when and into which slot, and `Stager` makes the copy.

A slot is shared memory that the agent owns. The rank copies its state there, beside the next step's
forward and backward passes, and that is all that it does. The agent sends the slot to the buddy
node or writes it to disk, even if the rank dies meanwhile.

A restart needs one step that every rank can get, so a rank keeps a snapshot until every rank's
buddy holds the next one, and sends no further one until then. At most one slot is on its way to
disk. That is why three slots suffice:

- When all buddies hold the last snapshot, only that is kept. With the one being written, that is
  two slots at most, and the third takes the new snapshot.
- When some buddy is behind, two are kept, and only a save to disk can be due. It waits for the
  write before it, and takes the third.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ...run.checkpoint.snapshot import Counters
from ...run.link.client import ControlClient
from ...run.settings import Settings
from ..step import StepFlags
from .staging import Stager

# A short wait for a write that is nearly done keeps checkpoints on their round steps.
_BRIEF_WAIT_SECONDS = 1.0


@dataclass(frozen=True)
class SaveDecision:
    """Where a step's snapshot goes, if anywhere. It is the same on every rank."""

    to_buddy: bool
    to_disk: bool
    buddies_hold_last: bool
    """Whether every rank's previous snapshot is safe, so that the one before that may go."""


class Saver:
    """Decides which steps are saved, and counts the time for which that blocks training.

    In each step the loop calls `wait_for_copy` and `local_flags`, and after the all-reduce,
    `decide` and `save`.
    """

    def __init__(
        self,
        settings: Settings,
        last_step: int | None,
        client: ControlClient,
        stager: Stager,
        step: int,
    ) -> None:
        """`step` is the one that was restored. `last_step`, if it is known, is always saved."""
        self._settings = settings
        self._last_step = last_step
        self._client = client
        self._stager = stager
        self._last_snapshot = step
        # This may be older than `step`, so that a save which a failure cut short is due again.
        on_disk = client.assignment.config.disk_steps
        self._last_save = max((saved for saved in on_disk if saved <= step), default=0)
        self._disk_is_slow = False
        self._kept_slots = [] if stager.restored_slot is None else [stager.restored_slot]
        self._blocked_seconds = 0.0

    def wait_for_copy(self) -> None:
        """Returns once the last snapshot is in its slot, so that the state may change."""
        with self._in_saving_phase() if self._stager.is_opening else self._counted_as_blocked():
            self._stager.wait()

    def local_flags(self, step: int) -> StepFlags:
        """Gives what this rank knows of stops and saves, for the step's all-reduce."""
        client = self._client
        is_requested = client.is_requested("save", self._last_save)
        disk_due = is_requested or _is_due(step, self._last_save, client.intervals.disk)
        if disk_due and client.slots_being_written and not self._disk_is_slow:
            self._wait_for_disk(_BRIEF_WAIT_SECONDS)
        return StepFlags(
            stop=client.stop_requested,
            memory_due=_is_due(step, self._last_snapshot, client.intervals.memory),
            disk_due=disk_due,
            buddy_behind=client.buddy_is_behind,
            disk_busy=bool(client.slots_being_written),
            is_milestone=client.in_force(self._settings).checkpoint.is_milestone(step),
        )

    def decide(self, step: int, flags: StepFlags) -> SaveDecision:
        """Decides from the flags of all ranks.

        A slow buddy or disk puts the copy off. Only a last step or a milestone waits for the disk.
        """
        is_last = flags.stop or step == self._last_step
        is_required = is_last or flags.is_milestone
        to_disk = is_required or (flags.disk_due and not flags.disk_busy)
        # A disk that missed the brief wait gets no more of them until a save is on time again.
        is_round_step = step % max(self._client.intervals.disk, 1) == 0
        if flags.disk_due and (flags.disk_busy or is_round_step):
            self._disk_is_slow = flags.disk_busy
        can_send = self._client.assignment.config.snapshots and not flags.buddy_behind
        return SaveDecision(
            to_buddy=can_send and (flags.memory_due or to_disk),
            to_disk=to_disk,
            buddies_hold_last=not flags.buddy_behind,
        )

    def save(self, counters: Counters, decision: SaveDecision) -> None:
        """Starts the copy into a free slot, if the step is to be saved."""
        if decision.buddies_hold_last:
            self._kept_slots = self._kept_slots[-1:]
        to_buddy, to_disk = decision.to_buddy, decision.to_disk
        if not (to_buddy or to_disk):
            return
        if to_disk and self._client.slots_being_written:
            self._wait_for_disk(None)
        with self._counted_as_blocked():
            taken = {*self._kept_slots, *self._client.slots_being_written}
            slot = min(set(range(self._stager.count)) - taken)
            if to_buddy:
                self._kept_slots.append(slot)
                self._last_snapshot = counters.step
            if to_disk:
                self._last_save = counters.step
            self._client.expect_copies(slot, to_buddy=to_buddy, to_disk=to_disk)
            self._stager.stage(slot, counters, to_buddy, to_disk)

    def finish(self) -> None:
        """Returns once the agent has the last step, which it writes even if this rank dies."""
        self._client.enter("saving")
        self._stager.wait()

    def take_blocked_seconds(self) -> float:
        """Gives the time for which saving has blocked training since this was last called."""
        seconds = self._blocked_seconds
        self._blocked_seconds = 0.0
        return seconds

    def _wait_for_disk(self, timeout: float | None) -> None:
        with self._in_saving_phase():
            self._client.wait_for_disk(timeout)

    @contextmanager
    def _in_saving_phase(self) -> Iterator[None]:
        """Encloses a wait that may be longer than the watchdog allows a step."""
        phase = self._client.phase
        self._client.enter("saving")
        with self._counted_as_blocked():
            yield
        self._client.enter(phase)

    @contextmanager
    def _counted_as_blocked(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._blocked_seconds += time.perf_counter() - began


def _is_due(step: int, last: int, every: int) -> bool:
    """Whether a multiple of `every` has passed since step `last`."""
    return every > 0 and step // every > last // every
