"""Commits, prunes and recovers a run's checkpoints, under a supervisor or plain torchrun alike.

Each fact about checkpoints has one owner. The disk, read through `CheckpointFolder`, says which
exist. `CheckpointStore` decides which to commit and prune, and keeps no list of them.
`RunState.saved_step` is the journal's record of the newest commit, which tells a run that has lost
its checkpoints from one that never had any.
"""

import contextlib
import errno
import fnmatch
import math
import time
from collections.abc import Collection, Iterable

import msgspec

from .. import requests
from ..checkpoint.folder import HOLD, KEPT, PIN
from ..checkpoint.snapshot import Damaged
from ..directory import RunDirectory
from ..errors import UserError
from ..journal import events as ev
from ..journal.reading import read_events
from ..journal.state import Adjustment, RunState
from ..journal.writing import Journal
from ..pretrained.copies import Copy
from ..schedule import TrainingSchedule
from ..schedule.in_force import SettingsInForce
from ..schedule.values import flatten
from ..settings import Settings
from ..settings.schema import Checkpoint
from ..system.files import is_there, names_in
from ..system.outages import await_room
from .description import describe
from .readers import commands_reading

# The settings that keep a checkpoint for good, and all those that make a step a milestone.
_KEEPING = ("checkpoint.keep_every_steps", "checkpoint.keep_steps")
_MILESTONES = (*_KEEPING, "checkpoint.milestone_every_steps")


class CheckpointStore:
    """Turns complete saves into checkpoints, and applies retention.

    Only the holder of the run's journal uses it, one call at a time. The methods block on storage,
    so a supervisor calls them in threads. That is why they give their events back, for the caller
    to journal. A storage error is raised, and removes nothing.
    """

    def __init__(self, settings: Settings, journal: Journal, *, starts_jobs: bool) -> None:
        """`settings` are the start's own, and the journal says what has been changed since.

        `starts_jobs` says whether anyone will start the milestones' jobs and end their holds.
        """
        self._run = RunDirectory.of(settings)
        self._journal = journal
        self._starts_jobs = starts_jobs
        self._checkpoints = self._run.checkpoints
        self._settings = SettingsInForce(settings, journal.state)
        self._kept: set[int] = set()
        self._pinned: set[int] = set()
        """Both are also marked on disk, but a full disk must not cost a checkpoint its place."""
        self._rewound = journal.state.rewound
        self._kept_as_of = self._changes_of_keeping()
        self._device = self._run.root.stat().st_dev
        self._sound_steps = journal.state.coverage.sound_steps()
        """Those of the coverage, as far as the journal is known to be durable."""

    @property
    def _policy(self) -> Checkpoint:
        return self._settings().checkpoint

    def recover(self, past: RunState) -> list[ev.AnyEvent]:
        """Commits what the last start left pending. Comes before all else, and can be repeated.

        `past` is the state that it left. Follow this with `clear_pending`.
        """
        checkpoints = self._checkpoints
        events: list[ev.AnyEvent] = []
        self._mark_kept(past)
        newest = max(checkpoints.steps(), default=0)
        if left := self._complete_saves():
            await_room(checkpoints.folder, self._settings().watchdog.storage_seconds)
            attempt, step = left[-1]
            events += self._commit_milestones_before(step)
            if step > newest or self._is_missing_milestone(step):
                events += self._commit(attempt, step, 0.0)
        # Each newer checkpoint gets an event: the last start may have died just after a commit.
        steps = checkpoints.steps()
        saves = [self._saved(step) for step in steps if step > past.saved_step]
        return [
            *self._unreported_steps(past, max(steps, default=0)),
            *filter(None, saves),
            *(event for event in events if not isinstance(event, ev.Saved)),
        ]

    def clear_pending(self) -> None:
        """Empties `pending/`. Journal the events from `recover` first, since some lie there."""
        if self._journal.sync():
            self._checkpoints.discard_all_pending()

    def commit(self, attempt: int, step: int, write_seconds: float) -> list[ev.AnyEvent]:
        """Ends a save whose writers are all done. Raises Damaged if it lacks a shard.

        An incomplete save is removed, since it would only keep a full disk full. A complete one
        that cannot be committed stays, for another try or the next start.
        """
        checkpoints, began = self._checkpoints, time.monotonic()
        self._forget_rewound()
        self._require_mounted()
        if self._journal.is_superseded():
            return []
        if not self._journal.state.may_load(attempt, step):
            checkpoints.discard(attempt, step)
            return []
        if not checkpoints.is_complete(attempt, step):
            checkpoints.discard(attempt, step)
            raise Damaged("not every rank's shard was written")
        # The journal first: a checkpoint ahead of it would leave a gap in the run's steps.
        self._journal.sync()
        self._follow_adjustments(step)
        events = self._commit_milestones_before(step)
        for other_attempt, other_step in checkpoints.pending():
            if (other_step, other_attempt) < (step, attempt):
                checkpoints.discard(other_attempt, other_step)
        return events + self._commit(attempt, step, write_seconds + time.monotonic() - began)

    def prune(self, just_committed: int) -> list[int]:
        """Removes what retention no longer keeps, and gives those steps."""
        self._follow_adjustments()
        spared = self._kept | self._pinned | {each.step for each in commands_reading(self._run)}
        asks = (asked.request for asked in requests.waiting(self._run))
        rewinds = {ask.step for ask in asks if isinstance(ask, requests.Rewind)}
        steps, rollbacks = self._checkpoints.steps(), self._rollback_limits()
        # The checkpoints beyond a rewind are about to go.
        spared |= {step for step in steps if step <= max(rewinds, default=0)}
        spared |= newest_up_to(steps, rollbacks)
        if steps and steps[0] <= min({self._journal.state.saved_step, *rewinds, *rollbacks}):
            Copy.of_weights(self._run.root).remove()  # nothing leads back to step 0 any more
        return self._checkpoints.prune(self._policy, just_committed, spared)

    def _rollback_limits(self) -> set[int]:
        """Gives the steps that a failed check for silent corruption would go back to, or beyond."""
        sound = self._journal.state.coverage.sound_steps()
        if sound != self._sound_steps and self._journal.sync():
            self._sound_steps = sound
        return sound | self._sound_steps

    def pin_before(self, spike: int) -> list[ev.AnyEvent]:
        """Keeps the last checkpoint before a loss spike, for a rewind to go back to."""
        step = max((each for each in self._checkpoints.steps() if each < spike), default=None)
        if step is None:
            return []
        try:
            self._checkpoints.pin(step, f"before the loss spike at step {spike}")
        except OSError as error:
            self._pinned.add(step)
            text = f"the checkpoint of step {step} cannot be pinned ({error.strerror})"
            return [ev.Notice("warning", f"{text}, so it is kept only until the run next starts")]
        return [ev.Notice("info", f"the checkpoint of step {step} is pinned")]

    def _require_mounted(self) -> None:
        """Raises OSError if the run's file system is no longer mounted.

        Writers then make the run's folder anew on the disk beneath the mount, where a commit is
        lost.
        """
        root = self._run.root
        if not is_there(self._run.journal) and root.stat().st_dev != self._device:
            raise OSError(errno.ENOTCONN, "the run's file system is not mounted", str(root))

    def _adjustments_of(self, keys: Iterable[str]) -> list[Adjustment]:
        adjustments = self._journal.state.adjustments
        return [adjustments[key] for key in keys if key in adjustments]

    def _changes_of_keeping(self) -> list[Adjustment | ev.Restarted]:
        restarted = self._journal.state.restarted
        restarts = [restarted] if restarted and restarted.values.keys() & _KEEPING else []
        return [*self._adjustments_of(_KEEPING), *restarts]

    def _follow_adjustments(self, saving: float = math.inf) -> None:
        """Marks what was kept for good before a change or restart altered that, or is kept since.

        That includes a save which was under way at the time. `saving` is about to be committed.
        """
        now = self._changes_of_keeping()
        is_new = [*map(id, now)] != [*map(id, self._kept_as_of)]  # an equal one may hide another
        if is_new or any(saving <= each.step for each in now):
            if not self._journal.sync():
                raise OSError(errno.EIO, "the journal cannot be written", str(self._run.journal))
            self._mark_kept()
            self._kept_as_of = now

    def _forget_rewound(self) -> None:
        """Forgets the marks beyond a rewind, since those steps will name other checkpoints."""
        if (rewound := self._journal.state.rewound) and rewound is not self._rewound:
            self._rewound = rewound
            self._kept = {step for step in self._kept if step <= rewound.step}
            self._pinned = {step for step in self._pinned if step <= rewound.step}

    def _commit(self, attempt: int, step: int, seconds: float) -> list[ev.AnyEvent]:
        began = time.monotonic()
        marks: dict[str, str] = {}
        notices: list[ev.AnyEvent] = []
        if self._policy.is_kept(step) or step in self._kept:
            marks[KEPT] = ""
        if self._starts_jobs and self._policy.has_job(step):
            marks[HOLD] = ""
        if lost := self._milestone_lost_before(step):  # the ranks will not come by it again
            text = f"the milestone at step {lost} was lost before it reached the disk"
            notices.append(ev.Notice("warning", f"{text}. Step {step} is pinned in its place"))
            marks[PIN] = f"{text}\n"
        notices += self._describe(attempt, step)
        size = self._checkpoints.commit(attempt, step, marks)
        return [ev.Saved(step, size, seconds + time.monotonic() - began), *notices]

    def _describe(self, attempt: int, step: int) -> list[ev.AnyEvent]:
        """Adds what lets a save stand alone. The run resumes without that, so a failure warns."""
        state = self._journal.state
        if state.workload.uses_recipe:
            try:
                schedule = TrainingSchedule.of(self._settings(), state)
                describe(self._checkpoints.pending_path(attempt, step), step, schedule)
            except (OSError, UserError) as error:
                text = f"the checkpoint of step {step} can be used only inside its run: {error}"
                return [ev.Notice("warning", text)]
        return []

    def _milestone_lost_before(self, step: int) -> int | None:
        """Gives a milestone that lies between the newest checkpoint and `step`, if any does."""
        saved = [*self._checkpoints.steps(), self._journal.state.saved_step]
        if max(saved) >= step:
            return None
        # Steps that were made before they became milestones were never due.
        after = max(*saved, *(each.step for each in self._adjustments_of(_MILESTONES)), 0)
        return next(filter(self._policy.is_milestone, range(after + 1, step)), None)

    def _commit_milestones_before(self, step: int) -> list[ev.AnyEvent]:
        events = []
        for attempt, earlier in self._complete_saves(before=step):
            if self._is_missing_milestone(earlier):
                events += self._commit(attempt, earlier, 0.0)
        return events

    def _is_missing_milestone(self, step: int) -> bool:
        is_milestone = self._policy.is_milestone(step) or step in self._kept
        return is_milestone and step not in self._checkpoints.steps()

    def _complete_saves(self, before: float = math.inf) -> list[tuple[int, int]]:
        """Gives the attempt and step of each pending save that could be committed, oldest first."""
        saves = [
            (attempt, step)
            for attempt, step in self._checkpoints.pending()
            if step < before
            and self._journal.state.may_load(attempt, step)
            and self._checkpoints.is_complete(attempt, step)
        ]
        return sorted(saves, key=lambda save: (save[1], save[0]))

    def _mark_kept(self, past: RunState | None = None) -> None:
        """Marks what any of the run's settings have kept for good, and has no mark yet."""
        checkpoints = self._checkpoints
        committed = [step for step in checkpoints.steps() if not checkpoints.is_kept(step)]
        if not (steps := {*committed, *(step for _, step in checkpoints.pending())}):
            return
        self._kept |= _kept_by_history(read_events(self._run.journal), steps)
        self._kept |= set(filter(self._policy.is_kept, committed))
        if past and past.started:  # its agents may have saved steps that it never heard of
            unheard = (step for step in steps if step > past.furthest_step)
            self._kept |= set(filter(_policy_of(past).is_kept, unheard))
        for step in self._kept.intersection(committed):
            with contextlib.suppress(OSError):  # each start finds it in the journal again
                checkpoints.keep(step)

    def _saved(self, step: int) -> ev.Saved | None:
        try:
            shards = self._checkpoints.open(step).manifest.shards
        except Damaged:  # the ranks will say so, and set it aside
            return None
        return ev.Saved(step, sum(shard.bytes for shard in shards), 0.0)

    def _unreported_steps(self, past: RunState, saved: int) -> list[ev.Step]:
        """Gives the steps up to `saved` that agents could no longer tell their supervisor of."""
        pattern = self._checkpoints.unreported_steps()
        steps: list[ev.Step] = []
        for name in fnmatch.filter(names_in(pattern.parent), pattern.name):
            with contextlib.suppress(msgspec.MsgspecError):
                told = pattern.with_name(name).read_bytes()
                steps += msgspec.json.decode(told, type=list[ev.Step])
        steps.sort(key=lambda step: (step.step, step.attempt))
        last_attempts = {step.step: step for step in steps}.values()
        return [
            step
            for step in last_attempts
            if past.step < step.step <= saved and not past.is_void(step.attempt)
        ]


def newest_up_to(steps: Collection[int], limits: Iterable[int]) -> set[int]:
    """Gives the newest of the steps up to each limit, for those limits that have one."""
    return {max((step for step in steps if step <= limit), default=0) for limit in limits} - {0}


def _kept_by_history(events: Iterable[ev.AnyEvent], steps: Collection[int]) -> set[int]:
    """Gives those of `steps` that were kept for good by the settings of their time, or a later one.

    Checkpoints of format 1 may have no mark, so only the journal knows this. Settings that had
    been replaced before a step was made do not count for it.
    """
    wanted = set(steps)
    kept: set[int] = set()
    policy, starts = Checkpoint(), RunState()
    furthest = 0
    for event in events:
        match event:
            case ev.Step() | ev.Saved() | ev.Forked():
                furthest = max(furthest, event.step)
                if event.step in wanted and policy.is_kept(event.step):
                    kept.add(event.step)
            case ev.Started() | ev.Adjusted() | ev.Restarted():
                starts.apply(event)
                policy = _policy_of(starts)
                kept |= {step for step in wanted if step <= furthest and policy.is_kept(step)}
            case ev.Rewound():
                furthest, kept = event.step, {step for step in kept if step <= event.step}
    return kept


def _policy_of(state: RunState) -> Checkpoint:
    """Gives the two settings that keep a checkpoint for good in that state, in any release."""
    values = dict(flatten(state.started.settings)) if state.started else {}
    values |= {key: each.value for key, each in state.adjustments.items()}
    return Checkpoint.model_validate(
        {key.removeprefix("checkpoint."): values[key] for key in _KEEPING if key in values}
    )
