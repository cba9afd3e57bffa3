"""The asking side of requests: leaves one in a run's directory, and waits for the answer.

A live supervisor answers in the journal and then removes the request's file. With no supervisor,
the owner's own command applies a change or a rewind. Anything else waits for the next supervisor.
"""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from .. import requests
from ..directory import RunDirectory
from ..errors import UserError
from ..journal.pulse import read_pulse
from ..journal.reading import epochs, read_state
from ..journal.state import RunState
from ..pretrained.copies import load_stored_settings
from ..saving.readers import readers_after
from ..schedule.resuming import journalled_settings
from ..settings import Settings
from ..settings.stored import SETTINGS
from ..system.files import is_there
from ..system.logs import log
from .offline import apply_requests_offline
from .opening import refuse_shared_checkpoints
from .scoring import check_scores, record_scores_offline

_ANSWER_POLL_SECONDS = 0.1
_STOP_POLL_SECONDS = 0.2
_RIVAL_POLL_SECONDS = 0.5


def current_settings(run: RunDirectory, state: RunState) -> Settings:
    """Gives the settings that the run last started with, or else those that its first job will."""
    if state.started and (state.furthest_step or not run.submissions()):
        return journalled_settings(state.started, run.root)
    if not (submissions := run.submissions()):
        raise UserError(f"{run.root} has never been started")
    return load_stored_settings(submissions[-1] / SETTINGS)


class StateAndJob(Protocol):
    """The two fields of `outlast status` that decide who can answer a request."""

    @property
    def state(self) -> str: ...

    @property
    def job(self) -> str | None: ...


@dataclass(frozen=True)
class Reply:
    """What became of a request that was not refused."""

    done: bool
    """If not, the request still waits in the run's directory."""
    text: str
    request: str = field(default="", compare=False)
    """The name of a request that is done."""


@dataclass(frozen=True)
class StopResult:
    """What `RequestClient.stop` did."""

    was_active: bool
    """Whether there was a supervisor or a job to stop."""
    waiting_request: Path | None = None
    """The request that was left instead, since only its owner can cancel a queued job."""


@dataclass(frozen=True)
class RequestClient:
    """Sends requests to one run. What takes a report or the scheduler is passed in."""

    run: RunDirectory
    status: Callable[[], StateAndJob]
    release_holds: Callable[[int], None]
    """Ends the holds on checkpoints beyond this step, if their milestones' jobs are over."""
    cancel_jobs: Callable[[str], bool]
    """Cancels the jobs of a run in this state, and gives whether it was waiting for one."""

    def send(self, request: requests.Request, *, wait: bool) -> Reply:
        """Leaves a request, and with `wait` returns only once a live supervisor has answered it.

        Raises UserError if it is refused.
        """
        run = self.run
        is_edit = isinstance(request, requests.Change | requests.Rewind | requests.Adjust)
        if isinstance(request, requests.DumpStacks) and not self._is_live():
            raise UserError(f"{run.root} is not running: it is {self.status().state}")
        if not (is_edit or self._is_live()) and (now := self.status().state) != "queued":
            raise UserError(f"{run.root} is neither running nor queued: it is {now}")
        refuse_shared_checkpoints(run)
        if isinstance(request, requests.Rewind) and self._is_live():
            for reader in readers_after(run, request.step):
                log.info(f"The rewind waits, and training goes on, while {reader}.")
        name = requests.leave(run, request)
        if wait:
            self._wait_for_answer(run.requests / name)

        state = read_state(run.journal)
        if name not in state.answers and self._is_offline(state):
            if not is_edit:
                requests.remove(run, name)
                raise UserError(f"{run.root} ended before it could do that")
            if self._is_mine():
                self._apply_offline(name, request, state)
        return self._reply(name)

    def send_scores(self, request: requests.Score) -> Reply:
        """Leaves scores, and sees them into the journal unless the run is between two jobs.

        Several milestones' jobs may end together after the run has. One of them then gets the
        journal, and records the scores of all.
        """
        run = self.run
        check_scores(read_state(run.journal), request)
        refuse_shared_checkpoints(run)
        name = requests.leave(run, request)
        while True:
            claimed = epochs(run.journal)
            self._wait_for_answer(run.requests / name)
            state = read_state(run.journal)
            if name in state.answers or not is_there(run.requests / name):
                break
            if self._is_mine() and self._is_offline(state):
                try:
                    record_scores_offline(run, current_settings(run, state))
                    break
                except UserError:
                    if not self._is_live() and epochs(run.journal) == claimed:
                        raise
                time.sleep(_RIVAL_POLL_SECONDS)
            elif not self._is_live() and epochs(run.journal) == claimed:
                break
        return self._reply(name)

    def stop(self) -> StopResult:
        """Stops a live run and waits until it has, and cancels any job that it has queued."""
        was_live = False
        while self._is_live():
            # Again and again, because a supervisor that is just starting clears old requests.
            self._request_stop()
            was_live = True
            time.sleep(_STOP_POLL_SECONDS)
        status = self.status()
        if self._is_mine():
            return StopResult(was_active=self.cancel_jobs(status.state) or was_live)
        if status.state in ("queued", "lost") and status.job:
            job = status.job if status.state == "queued" else None
            name = requests.leave(self.run, requests.StopJob(job))
            return StopResult(was_active=True, waiting_request=self.run.requests / name)
        return StopResult(was_active=was_live)

    def _wait_for_answer(self, request_file: Path) -> None:
        try:
            while self._is_live() and is_there(request_file):
                time.sleep(_ANSWER_POLL_SECONDS)
        except KeyboardInterrupt:
            log.warning(f"the request stands. To withdraw it, delete {request_file}")
            raise

    def _apply_offline(self, name: str, request: requests.Request, state: RunState) -> None:
        if isinstance(request, requests.Rewind):
            try:
                self.release_holds(request.step)  # which is otherwise the supervisor's work
            except UserError:
                requests.remove(self.run, name)
                raise
        apply_requests_offline(self.run, current_settings(self.run, state))

    def _reply(self, name: str) -> Reply:
        answer = read_state(self.run.journal).answers.get(name)
        if answer is None:
            when = "as soon as it can" if self._is_live() else "when it next starts"
            return Reply(False, f"asked: the run will do it {when} ({self.run.requests / name})")
        if not answer.granted:
            raise UserError(answer.text)
        return Reply(True, answer.text, name)

    def _request_stop(self) -> None:
        path = self.run.stop_request
        try:
            requests.open_for_requests(self.run)
            if not os.path.lexists(path):
                path.touch()
        except OSError as error:
            raise UserError(f"cannot write {path}: {error.strerror}") from None

    def _is_live(self) -> bool:
        pulse = read_pulse(self.run.journal)
        return pulse is not None and pulse.is_live()

    def _is_offline(self, state: RunState) -> bool:
        """Whether the run has ended in good order, and no supervisor is about to start.

        A run whose supervisor died does not count: the next one must first commit its last saves.
        """
        if self._is_live() or state.started is None or self.status().state == "queued":
            return False
        return state.ended is not None or not state.started.trains

    def _is_mine(self) -> bool:
        """Whether this user may write to the journal.

        A teammate's files in it could keep the owner's next supervisor out.
        """
        return self.run.owner() == os.geteuid()
