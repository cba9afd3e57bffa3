"""Where `outlast run` trains: in the present allocation, or on this machine."""

import os
from collections.abc import Sequence

from ...run.directory import RunDirectory
from ...run.errors import UserError
from ...run.journal.events import Ended
from ...run.journal.reading import read_state
from ...run.settings import Settings
from ...run.system.logs import log
from ...run.text import plural
from ..local import LocalScheduler
from ..scheduler import Scheduler
from . import submitting
from .batch_script import SUBMISSION
from .commands import retry_forever
from .ending import EndingJob, end_chain
from .job import SlurmJob, like_job
from .node_history import excluded_by_history
from .resizing import cancel_resizers
from .scheduler import SlurmScheduler
from .setup import run_setup

_MAY_RESIZE = "OUTLAST_MAY_RESIZE"


def choose_scheduler(settings: Settings, script: Sequence[str]) -> Scheduler | None:
    """None if this job has nothing to do."""
    if "SLURM_JOB_ID" not in os.environ or not settings.slurm.enabled:
        return LocalScheduler(settings)
    if SUBMISSION not in os.environ:
        run_setup(settings.slurm.setup)
    return retry_forever(lambda: _choose_in_job(settings, script))


def _choose_in_job(settings: Settings, script: Sequence[str]) -> Scheduler | None:
    job, cluster = SlurmJob(settings), settings.cluster
    if job.was_submitted:
        cancel_resizers([job.id])
    if job.is_unwanted():
        log.info(
            f"job {job.id} has nothing to do: the run was stopped or cancelled before it began"
        )
        if read_state(RunDirectory.of(settings).journal).state == "queued":
            ended = Ended.as_asked(f": the job before job {job.id} was cancelled")
            end_chain(settings, EndingJob.current(supervisor_is_gone=False), ended)
        return None
    count, least = len(job.record.nodes), cluster.fewest_nodes
    if count >= least or job.was_submitted:
        if count < (wanted := cluster.nodes + cluster.spares):
            log.warning(f"job {job.id} has {count} of the {wanted} nodes that the run can use")
        return SlurmScheduler(settings, script, job)
    shortage = f"job {job.id} has {plural(count, 'node')}, and the run needs {least}"
    if count > 1:
        raise UserError(f"{shortage}. Try sbatch --nodes={cluster.nodes + cluster.spares}.")
    if _MAY_RESIZE not in os.environ:
        log.info(f"{shortage}, so they are simulated on this one")
        return LocalScheduler(settings)
    resized = like_job(settings, job.record)
    if problems := submitting.check(resized, script)[1]:
        raise UserError("\n".join(problems))
    successor = submitting.submit(resized, script, excluded_by_history(settings))
    log.info(f"{shortage}: it goes on in job {successor}")
    return None
