"""Calls Slurm's commands. None can hang, and a busy controller is asked again, ever slower."""

import itertools
import os
import re
import subprocess
import time
from collections.abc import Callable

from ...run.errors import UserError
from ...run.system.backoff import Backoff
from ...run.system.logs import log
from ..scheduler import SchedulerBusy

CALL_SECONDS = 60.0
BACKOFF = Backoff(first=3.0, longest=60.0)
RETRIES = 5

_BUSY = re.compile(
    "timed out|unable to contact|temporarily|connection (refused|reset|failure)|zero bytes"
    "|try again|standby mode|rate limit|transport endpoint",
    re.IGNORECASE,
)
# What one job's environment says about its own nodes would mislead the next step or job.
_OF_THIS_JOB = re.compile(
    r"SLURM(?!_CONF|_JWT|_NETWORK$)|SRUN_|SQUEUE_|SINFO_|SCANCEL_|SCONTROL_"
    r"|(CUDA|ROCR)_VISIBLE_DEVICES$|GPU_DEVICE_ORDINAL$"
)


class SlurmRefused(UserError):
    """Slurm refused the command, or could not be run. Asking again would not help."""


class SlurmBusy(SchedulerBusy):
    """Slurm gave no answer, and may or may not have done what was asked."""


def clean_environment() -> dict[str, str]:
    """Gives this process's environment without the variables that describe its own job."""
    return {name: value for name, value in os.environ.items() if not _OF_THIS_JOB.match(name)}


def call(*command: str) -> str:
    """Runs a command that is harmless to repeat, retrying while Slurm is busy. Gives its output."""
    return retry(lambda: call_once(*command))


def retry[T](work: Callable[[], T]) -> T:
    """Calls `work`, and again up to `RETRIES` times while it raises `SlurmBusy`."""
    for pause in itertools.islice(BACKOFF, RETRIES):
        try:
            return work()
        except SlurmBusy:
            time.sleep(pause)
    return work()


def retry_forever[T](work: Callable[[], T]) -> T:
    """Calls `work` until Slurm answers.

    This is for the start of a job, whose failure would leave nothing to queue the next.
    """
    pauses = iter(BACKOFF)
    while True:
        try:
            return work()
        except SlurmBusy as error:
            log.warning(f"waiting for Slurm's controller: {error}")
            time.sleep(next(pauses))


def means_busy(message: str) -> bool:
    """Whether this error message of Slurm's says that the controller did not answer."""
    return bool(_BUSY.search(message))


def call_once(*command: str, seconds: float | None = None, errors: bool = False) -> str:
    """Runs a command and gives its output, or its `errors`. Raises `SlurmBusy` or `SlurmRefused`.

    `run_command` would not do: this must remove variables, keep all of a large cluster's output,
    and tell a time-out from a missing program.
    """
    seconds = seconds or CALL_SECONDS
    environment = clean_environment() | {"SLURM_TIME_FORMAT": "%s"}
    if "SLURM_JOB_ID" in os.environ:  # often a folder that goes with the job
        environment.pop("TMPDIR", None)
    try:
        done = subprocess.run(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=seconds,
        )
    except subprocess.TimeoutExpired:
        raise SlurmBusy(f"{command[0]} gave no answer within {seconds:g} s") from None
    except OSError as error:
        raise SlurmRefused(f"cannot run {command[0]}: {error.strerror}. Is Slurm here?") from None
    if done.returncode == 0:
        return done.stderr if errors else done.stdout
    message = " ".join(done.stderr.split()) or f"status {done.returncode}"
    # The SIGTERM that ends a job reaches this command too.
    kind = SlurmBusy if done.returncode < 0 or means_busy(message) else SlurmRefused
    raise kind(f"{command[0]} failed: {message}")
