"""Applies changes and rewinds, for whoever holds the journal while no rank is training."""

import contextlib
from dataclasses import dataclass
from typing import overload

from ..checkpoint.readers import readers_after
from ..course import Course
from ..course.data import record_change, recorded_data
from ..directory import RunDirectory
from ..errors import UserError
from ..journal import events as ev
from ..journal.state import RunState
from ..journal.writing import Journal
from ..settings import Settings
from . import requests
from .changing import plan_change
from .requests import Asked, Change, Rewind
from .rewinding import finish_rewind, plan_rewind


@overload
def plan_turn(
    run: RunDirectory, settings: Settings, state: RunState, request: Change
) -> ev.Changed: ...
@overload
def plan_turn(
    run: RunDirectory, settings: Settings, state: RunState, request: Rewind
) -> ev.Rewound: ...
def plan_turn(
    run: RunDirectory, settings: Settings, state: RunState, request: Change | Rewind
) -> ev.Changed | ev.Rewound:
    """Raises UserError if it cannot be done. Writes nothing."""
    if state.started and state.started.script:
        raise UserError(f"{run.root} supervises a script, which has its own settings and saves")
    course = Course.of(settings, state)
    if isinstance(request, Rewind):
        if (
            state.rewound
            and request.step > state.furthest_step
            and request.step in run.shelf.steps()
        ):
            raise UserError(f"step {request.step} goes with the rewind to {state.rewound.step}")
        return plan_rewind(course, run.shelf, state.attempt, request)
    # A dead supervisor's agents may have saved steps that it never heard of.
    saved = [step for attempt, step in run.shelf.pending() if not state.is_void(attempt)]
    return plan_change(
        course, max([state.furthest_step, *saved]), request, lambda: recorded_data(settings, state)
    )


def after_waiting_turns(
    run: RunDirectory, settings: Settings, state: RunState, new: Change | Rewind
) -> tuple[RunState, list[str]]:
    """The state that a new request will meet, and what comes before it."""
    state, ahead = state.copy(), []
    for asked in requests.waiting(run):
        if isinstance(asked.request, Change | Rewind) and asked.name not in state.answers:
            if asked.request == new:
                raise UserError(
                    f"{asked.by} has asked for that already: {run.requests / asked.name}"
                )
            with contextlib.suppress(UserError):  # it will be refused
                state.apply(turn := plan_turn(run, settings, state, asked.request))
                kind = "a rewind to" if isinstance(turn, ev.Rewound) else "a change from"
                ahead.append(
                    f"First comes {kind} step {turn.step}, which {asked.by} has asked for."
                )
    return state, ahead


@dataclass
class Helm:
    run: RunDirectory
    settings: Settings
    journal: Journal

    def steer(self) -> None:
        """Applies or refuses each one that waits. The supervisor takes these steps in threads."""
        for asked in requests.waiting(self.run):
            if asked.name in self.journal.state.answers:
                self.file_away(asked)
            elif asked.steers:
                self.journal.write(outcome := self.consider(asked))
                if not isinstance(outcome, ev.Answered):
                    self.journal.write(self.carry_out(outcome))
                self.file_away(asked)

    def consider(self, asked: Asked) -> ev.Changed | ev.Rewound | ev.Answered:
        assert isinstance(asked.request, Change | Rewind)
        try:
            turn = plan_turn(self.run, self.settings, self.journal.state, asked.request)
            if isinstance(turn, ev.Rewound) and (readers := readers_after(self.run, turn.step)):
                raise UserError(f"{readers[0]}. Rewind once that has ended.")
        except (UserError, OSError) as error:
            return ev.Answered(asked.name, asked.by, False, str(error))
        turn.request, turn.by = asked.name, asked.by
        return turn

    def carry_out(self, turn: ev.Changed | ev.Rewound) -> ev.Answered:
        """Once it is journalled."""
        if not self.journal.sync():
            raise UserError(f"the journal in {self.run.journal} cannot be written")
        if isinstance(turn, ev.Changed):
            record_change(self.settings, self.journal.state)
            text = f"changed from step {turn.step}: {', '.join(turn.values)}"
            return ev.Answered(turn.request, turn.by, True, text)
        text = f"went back to step {turn.step}"
        if turn.skip:
            text += f", without the batches of steps {turn.skip.first_step}-{turn.skip.last_step}"
        try:
            aside = finish_rewind(self.run.shelf, self.journal.state)
        except OSError as error:
            raise UserError(f"the later checkpoints cannot be set aside: {error}") from None
        if aside:
            text += f". Later checkpoints are in {aside}, until you delete them"
        return ev.Answered(turn.request, turn.by, True, text)

    def file_away(self, asked: Asked) -> None:
        """Once it is answered. Whoever asked takes the file's going as the sign to look."""
        if self.journal.sync():
            requests.remove(self.run, asked.name)
