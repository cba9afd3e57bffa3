"""What a spare job does: it runs one agent for a live supervisor, and ends when that agent does.

The job's script runs `python -m outlast.launch.slurm.spare_node FOLDER INVITATION`.
"""

import asyncio
import contextlib
import os
import signal
import sys
from pathlib import Path

import psutil

from ...run.errors import UserError
from ...run.system.logs import configure_logging, log
from ..channel import Channel
from .agent_step import agent_arguments, step_environment
from .commands import retry_forever
from .queue import find_job
from .spare_jobs import Invitation
from .steps import JobStep
from .submission import Submission

_LEAVING_ITS_PID = "/bin/sh", "-c", 'echo $$ >"$1"; shift; exec "$@"', "sh"
_POLL_SECONDS = 0.2


def main(folder: str, invitation_file: str) -> None:
    """Serves the supervisor that the file names, or returns at once if that is gone."""
    job = os.environ["SLURM_JOB_ID"]
    try:
        invitation = Invitation.read(Path(invitation_file))
        asyncio.run(_greet(invitation))
    except OSError as error:
        log.info(f"job {job} has nothing to do: its supervisor does not answer ({error})")
        return
    record = retry_forever(lambda: find_job(job))
    if record is None:
        raise UserError(f"Slurm does not know job {job}")
    submission = Submission(Path(folder))
    options, agent = agent_arguments(
        submission.read_settings(), invitation.script, submission, record, invitation.address
    )
    pid_file = submission.folder.parent / f"{job}-agent.pid"
    pid_file.unlink(missing_ok=True)
    step = JobStep(
        job,
        record.nodes,
        [*options, *_LEAVING_ITS_PID, str(pid_file), *agent],
        step_environment(submission, invitation.secret),
        submission.folder.parent / f"{job}-srun.log",
    )
    # Slurm's SIGTERM reaches the agent too, and the job must last until its ranks have moved.
    signal.signal(signal.SIGTERM, lambda *_: None)
    _await_agent(step, pid_file)


async def _greet(invitation: Invitation) -> None:
    (await Channel.connect(invitation.address, invitation.secret)).close()


def _await_agent(step: JobStep, pid_file: Path) -> None:
    """Waits for the agent's own process. It ends srun, which on SIGTERM would kill the agent."""
    while step.running:
        step.wait(_POLL_SECONDS)
        with contextlib.suppress(OSError, ValueError, psutil.Error):
            agent = psutil.Process(int(pid_file.read_text()))
            # A container with pids of its own names some other process. Then srun has to stay.
            if agent.environ().get("SLURM_JOB_ID") == os.environ["SLURM_JOB_ID"]:
                pid_file.unlink()
                step.detach()
                agent.wait()
                return
    pid_file.unlink(missing_ok=True)


if __name__ == "__main__":
    configure_logging(times=True)
    main(*sys.argv[1:])
