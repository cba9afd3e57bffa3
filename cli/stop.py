import os
import time

import typer

from .arguments import Run

_POLL_SECONDS = 0.2


def stop(run: Run) -> None:
    """Save a run at its next step and stop it, or cancel its queued job. Returns once it has."""
    from ..launch.slurm.submitting import withdraw
    from ..report.status import read_status, status_text
    from ..run import requests
    from ..run.directory import RunDirectory
    from ..run.errors import UserError
    from ..run.journal.reading import read_state
    from .asking import is_live, is_mine

    directory, asked = RunDirectory.existing(run), False
    while is_live(directory):
        # Again and again, because a supervisor that is just starting clears old requests.
        try:
            requests.open_for_requests(directory)
            if not os.path.lexists(directory.stop_request):
                directory.stop_request.touch()
        except OSError as error:
            raise UserError(f"cannot write {directory.stop_request}: {error.strerror}") from None
        asked = True
        time.sleep(_POLL_SECONDS)
    found = read_status(directory)
    if found["state"] in ("queued", "lost") and found["job"] and not is_mine(directory):
        job = found["job"] if found["state"] == "queued" else None
        name = requests.leave(directory, requests.Stop(job))
        print(f"asked: its next job will stop as soon as it starts ({directory.requests / name})")
        return
    if is_mine(directory) and withdraw(directory, found["state"]):
        asked = True
    found = read_status(directory)
    print(("" if asked else "not running: ") + status_text(found).splitlines()[0])
    state = read_state(directory.journal)
    if asked and state.started and not state.started.script:
        saved = max(directory.checkpoints.steps(), default=0)
        if saved < state.step:
            last = f"The last checkpoint is of step {saved}" if saved else "There is no checkpoint"
            print(f"Step {state.step} was not saved. {last}.")
    if asked and found["state"] in ("failed", "lost"):
        raise typer.Exit(1)
