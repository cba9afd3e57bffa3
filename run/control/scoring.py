"""Takes a checkpoint's scores into the journal. They arrive as requests, from any job or host."""

import math

from msgspec.structs import replace

from .. import requests
from ..directory import RunDirectory
from ..errors import UserError
from ..journal import events as ev
from ..journal.metrics import LONGEST_NAME
from ..journal.state import RunState
from ..journal.writing import Journal
from ..requests import PendingRequest, Score
from ..settings import Settings
from ..text import plural
from .opening import open_offline

ATTEMPT_VARIABLE = "OUTLAST_MILESTONE_ATTEMPT"
"""A milestone's job has it in its environment, so that scores of undone weights are refused."""
MOST_SCORES = 1000
"""How many one request can have."""


def check_scores(state: RunState, request: Score) -> None:
    """Raises UserError unless the journal can take these scores for their step."""
    step, scores, rewound = request.step, request.scores, state.rewound
    if not 0 < len(scores) <= MOST_SCORES:
        raise UserError(f"give from 1 to {MOST_SCORES:,} scores, each as NAME=VALUE")
    for name, value in scores.items():
        if not (name.isprintable() and name.strip() and len(name) <= LONGEST_NAME):
            raise UserError(
                f"a score's name should be printable text of 1 to {LONGEST_NAME} characters, "
                f"not {name!r:.120}"
            )
        if math.isnan(value) or abs(value) > ev.LARGEST:
            raise UserError(f"{name}={value}: should be a number within ±{ev.LARGEST:.0e}")
    if step > max(state.step, state.saved_step):
        raise UserError(
            f"step {step} has not been made, or has been undone: the run is at step {state.step}"
        )
    if rewound and step > rewound.step and (request.attempt or math.inf) <= rewound.attempt:
        raise UserError(f"step {step} has been undone and made again since this job began")


def record_scores(journal: Journal, asked: PendingRequest, request: Score) -> tuple[bool, str]:
    """Journals the scores if it can, and gives whether it has, with the answer's text."""
    try:
        check_scores(journal.state, request)
    except UserError as error:
        return False, str(error)
    journal.write(ev.Scored(request.step, request.scores, asked.by))
    return True, f"recorded {plural(len(request.scores), 'score')} for step {request.step}"


def record_scores_offline(run: RunDirectory, settings: Settings) -> None:
    """Takes in the waiting scores of a run that has ended, and leaves it as it ended.

    Changes and rewinds go on waiting: a milestone's job must not be what applies them.
    """
    journal, past = open_offline(run, settings, trains=False)
    try:
        answered = []
        for asked in requests.waiting(run):
            if isinstance(asked.request, Score):
                if asked.name not in journal.state.answers:
                    answer = record_scores(journal, asked, asked.request)
                    journal.write(ev.Answered(asked.name, asked.by, *answer))
                answered.append(asked.name)
        journal.write(replace(past.ended) if past.ended else ev.Ended.as_asked())
        if not journal.sync():
            raise UserError(f"the journal in {run.journal} cannot be written")
        for name in answered:
            requests.remove(run, name)
    finally:
        journal.close()
