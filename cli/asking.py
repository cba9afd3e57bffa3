"""What the commands that steer a run share: leaving a request, and seeing it through."""

import os
import sys
import time
from collections.abc import Sequence
from typing import Any

from ..launch.slurm.submission import Submission
from ..launch.supervisor.milestones import release_ended_holds
from ..report.status import read_status
from ..run import requests
from ..run.control.offline import apply_requests_offline
from ..run.control.opening import refuse_shared_checkpoints
from ..run.directory import RunDirectory
from ..run.errors import UserError
from ..run.journal.pulse import read_pulse
from ..run.journal.reading import read_state
from ..run.journal.state import RunState
from ..run.saving.readers import readers_after
from ..run.schedule.resuming import journalled_settings
from ..run.schedule.values import CHANGEABLE, flatten
from ..run.settings import Settings
from ..run.settings.yaml_text import parse_yaml
from ..run.system.files import is_there
from .output import echo

_POLL_SECONDS = 0.1


def settings_of(run: RunDirectory, state: RunState) -> Settings:
    """What the run last started with, or else what its first job will."""
    if state.started and (state.furthest_step or not Submission.all_of(run)):
        return journalled_settings(state.started, run.root)
    if not (submissions := Submission.all_of(run)):
        raise UserError(f"{run.root} has never been started")
    return submissions[-1].read_settings()


def parse_values(overrides: Sequence[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise UserError(f"{override!r} is not key=value, such as {CHANGEABLE[0]}=1e-4")
        values |= flatten({key.strip(): parse_yaml(text, override)})
    return values


def is_live(run: RunDirectory) -> bool:
    return bool((pulse := read_pulse(run.journal)) and pulse.is_live())


def is_mine(run: RunDirectory) -> bool:
    """A teammate's files in the journal could keep the owner's next supervisor out."""
    return run.journal.stat().st_uid == os.geteuid()


def ask(run: RunDirectory, request: requests.Request, wait: bool) -> bool:
    """Gives whether it has been carried out. If not, it waits in the run's directory."""
    steers = isinstance(request, requests.Change | requests.Rewind)
    if not (steers or is_live(run)) and (state := read_status(run).state) != "queued":
        raise UserError(f"{run.root} is neither running nor queued: it is {state}")
    refuse_shared_checkpoints(run)
    if isinstance(request, requests.Rewind) and is_live(run):
        for reader in readers_after(run, request.step):
            echo(f"The rewind waits, and training goes on, while {reader}.")
    name = requests.leave(run, request)
    try:
        while wait and is_live(run) and is_there(run.requests / name):
            time.sleep(_POLL_SECONDS)
    except KeyboardInterrupt:
        print(
            f"\nThe request stands. To withdraw it, delete {run.requests / name}", file=sys.stderr
        )
        raise
    state = read_state(run.journal)
    at_rest = name not in state.answers and not is_live(run) and _is_at_rest(run, state)
    if at_rest and not steers:
        requests.remove(run, name)
        raise UserError(f"{run.root} ended before it could do that")
    if at_rest and is_mine(run):
        if isinstance(request, requests.Rewind):
            _release_holds(run, name, request.step)
        apply_requests_offline(run, settings_of(run, state))
    answer = read_state(run.journal).answers.get(name)
    if answer and not answer.granted:
        raise UserError(answer.text)
    when = "as soon as it can" if is_live(run) else "when it next starts"
    echo(answer.text if answer else f"asked: the run will do it {when} ({run.requests / name})")
    return answer is not None


def _release_holds(run: RunDirectory, request: str, step: int) -> None:
    """With no supervisor, nobody has ended the holds of the milestones' jobs that are over."""
    try:
        release_ended_holds(run, run.read_settings().checkpoint.milestone_command, step)
    except UserError:
        requests.remove(run, request)
        raise


def _is_at_rest(run: RunDirectory, state: RunState) -> bool:
    """A dead supervisor's last saves are first seen to by the next, and a job may start now."""
    if state.started is None or read_status(run).state == "queued":
        return False
    return state.ended is not None or not state.started.trains
