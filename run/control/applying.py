"""Applies changes and rewinds, for whoever holds the journal while no rank is training."""

import contextlib
from dataclasses import dataclass
from typing import overload

from .. import requests
from ..directory import RunDirectory
from ..errors import UserError
from ..journal import events as ev
from ..journal.state import RunState
from ..journal.writing import Journal
from ..requests import Adjust, Change, PendingRequest, Rewind
from ..saving.initial import keep_initial_checkpoint, require_initial_weights
from ..saving.readers import readers_after
from ..schedule import TrainingSchedule
from ..schedule.data import record_change, recorded_data
from ..schedule.in_force import settings_in_force
from ..settings import Settings
from .adjusting import describe, plan_adjustment
from .changing import plan_change
from .rewinding import finish_rewind, plan_rewind
from .staging import refuse_if_staged_otherwise


@overload
def plan_edit(
    run: RunDirectory, settings: Settings, state: RunState, request: Change
) -> ev.Changed: ...
@overload
def plan_edit(
    run: RunDirectory, settings: Settings, state: RunState, request: Rewind
) -> ev.Rewound: ...
def plan_edit(
    run: RunDirectory, settings: Settings, state: RunState, request: Change | Rewind
) -> ev.Changed | ev.Rewound:
    """Checks a change or a rewind, and gives its event or raises UserError. It writes nothing."""
    if not state.workload.has_snapshots:
        raise UserError(f"{run.root} supervises a script, which has its own settings and saves")
    if not state.workload.uses_recipe and (isinstance(request, Change) or request.skip):
        raise UserError(f"{run.root} supervises a script, which has its own settings and batches")
    settings = settings_in_force(settings, state)
    schedule = TrainingSchedule.of(settings, state)
    if isinstance(request, Rewind):
        if (
            state.rewound
            and request.step > state.furthest_step
            and request.step in run.checkpoints.steps()
        ):
            raise UserError(f"step {request.step} goes with the rewind to {state.rewound.step}")
        if request.step == 0:
            require_initial_weights(settings)
        return plan_rewind(schedule, run.checkpoints, state.attempt, request)
    # A dead supervisor's agents may have saved steps that it never heard of.
    saved = [step for attempt, step in run.checkpoints.pending() if not state.is_void(attempt)]
    return plan_change(
        schedule,
        max([state.furthest_step, *saved]),
        request,
        lambda: recorded_data(settings, state),
    )


def after_pending_edits(
    run: RunDirectory, settings: Settings, state: RunState, new: Change | Rewind
) -> tuple[RunState, list[str]]:
    """Gives the state that a new request will meet, and a line for each edit ahead of it."""
    state, ahead = state.copy(), []
    for asked in requests.waiting(run):
        if isinstance(asked.request, Change | Rewind) and asked.name not in state.answers:
            if asked.request == new:
                raise UserError(
                    f"{asked.by} has asked for that already: {run.requests / asked.name}"
                )
            with contextlib.suppress(UserError):  # it will be refused
                edit = plan_edit(run, settings, state, asked.request)
                state.apply(edit)
                kind = "a rewind to" if isinstance(edit, ev.Rewound) else "a change from"
                ahead.append(
                    f"First comes {kind} step {edit.step}, which {asked.by} has asked for."
                )
    return state, ahead


def after_pending_adjustments(run: RunDirectory, settings: Settings, state: RunState) -> RunState:
    """Gives the state that new operational settings will meet, as in a run that is queued."""
    state = state.copy()
    for asked in requests.waiting(run):
        if isinstance(asked.request, Adjust) and asked.name not in state.answers:
            values = asked.request.values
            with contextlib.suppress(UserError):  # it will be refused
                state.apply(plan_adjustment(settings, state, values, by_owner=asked.is_owners))
    return state


@dataclass
class EditApplier:
    """Answers requests for changes and rewinds.

    Each goes through four steps: `consider` it, journal the outcome, `carry_out` an edit that was
    granted, and `remove_request`. A supervisor takes these steps itself, in threads.
    """

    run: RunDirectory
    settings: Settings
    journal: Journal

    def apply_pending(self) -> None:
        """Takes all four steps for each change or rewind that waits, operational ones too."""
        for asked in requests.waiting(self.run):
            if asked.name in self.journal.state.answers:
                self.remove_request(asked)
            elif isinstance(asked.request, Adjust):
                self.journal.write(self._adjust(asked, asked.request))
                self.remove_request(asked)
            elif asked.is_edit:
                outcome = self.consider(asked)
                self.journal.write(outcome)
                if not isinstance(outcome, ev.Answered):
                    self.journal.write(self.carry_out(outcome))
                self.remove_request(asked)

    def _adjust(self, asked: PendingRequest, request: Adjust) -> ev.Answered:
        """Journals new operational settings if they are granted, and gives the answer."""
        try:
            adjusted = plan_adjustment(
                self.settings, self.journal.state, request.values, by_owner=asked.is_owners
            )
        except (UserError, OSError) as error:
            return ev.Answered(asked.name, asked.by, False, str(error))
        adjusted.request, adjusted.by = asked.name, asked.by
        self.journal.write(adjusted)
        return ev.Answered(asked.name, asked.by, True, f"changed: {describe(adjusted.values)}")

    def consider(self, asked: PendingRequest) -> ev.Changed | ev.Rewound | ev.Answered:
        """Gives the event that grants the request, or the answer that refuses it."""
        assert isinstance(asked.request, Change | Rewind)
        try:
            edit = plan_edit(self.run, self.settings, self.journal.state, asked.request)
            if isinstance(edit, ev.Rewound) and (readers := readers_after(self.run, edit.step)):
                raise UserError(f"{readers[0]}. Rewind once that has ended.")
            if isinstance(edit, ev.Rewound) and edit.step == 0:
                keep_initial_checkpoint(self.settings)
            if isinstance(edit, ev.Changed):
                refuse_if_staged_otherwise(self.run, self.journal.state, edit)
        except (UserError, OSError) as error:
            return ev.Answered(asked.name, asked.by, False, str(error))
        edit.request, edit.by = asked.name, asked.by
        return edit

    def carry_out(self, edit: ev.Changed | ev.Rewound) -> ev.Answered:
        """Applies an edit to the data's record or the checkpoints. Journal its event first."""
        if not self.journal.sync():
            raise UserError(f"the journal in {self.run.journal} cannot be written")
        if isinstance(edit, ev.Changed):
            record_change(self.settings, self.journal.state)
            drops = (f"{prefix} is dropped" for prefix in edit.dropped.values())
            text = f"changed from step {edit.step}: {', '.join([*edit.values, *drops])}"
            return ev.Answered(edit.request, edit.by, True, text)
        text = f"went back to step {edit.step}"
        if edit.skip:
            text += f", without the batches of steps {edit.skip.first_step}-{edit.skip.last_step}"
        try:
            aside = finish_rewind(self.run.checkpoints, self.journal.state)
        except OSError as error:
            raise UserError(f"the later checkpoints cannot be set aside: {error}") from None
        if aside:
            text += f". Later checkpoints are in {aside}, until you delete them"
        return ev.Answered(edit.request, edit.by, True, text)

    def remove_request(self, asked: PendingRequest) -> None:
        """Removes an answered request's file, which tells the asker to look for the answer."""
        if self.journal.sync():
            requests.remove(self.run, asked.name)
