"""How srun starts agents, in the run's main job and in its spare jobs alike."""

import os
from collections.abc import Sequence

from ...run.directory import RunDirectory
from ...run.settings import Settings
from ..channel import Address
from ..protocol import OWN_NAME, SECRET
from .batch_script import SUBMISSION
from .commands import clean_environment
from .images import python_command
from .queue import JobRecord
from .steps import NODE, gpu_options, logged_by_node
from .submission import Submission


def step_environment(submission: Submission, secret: bytes) -> dict[str, str]:
    """Gives the variables with which a step runs the frozen code and can reach the supervisor."""
    path = [str(submission.code), *filter(None, [os.environ.get("PYTHONPATH")])]
    return clean_environment() | {
        SECRET: secret.hex(),
        SUBMISSION: str(submission.folder),
        "PYTHONPATH": os.pathsep.join(dict.fromkeys(path)),
        # A torch.py or outlast/ in the working folder must not shadow the real ones.
        "PYTHONSAFEPATH": "1",
    }


def agent_arguments(
    settings: Settings,
    script: Sequence[str],
    submission: Submission,
    job: JobRecord,
    supervisor: Address,
) -> tuple[list[str], list[str]]:
    """Gives srun's options for a step of agents, and the command that each of its tasks runs."""
    options, python = python_command(settings, script, submission.code)
    options += ["--job-name=agent", *gpu_options(settings, job)]
    agent = [*python, "-m", "outlast.launch.agent", OWN_NAME, *map(str, supervisor)]
    return options, [*logged_by_node(RunDirectory.of(settings).node_log(NODE)), *agent]
