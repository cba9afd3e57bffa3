"""Queues `outlast tune` with sbatch, with the account, set-up and image that the run would have."""

import os
import shutil

from ...run.callbacks import check_callbacks
from ...run.errors import UserError
from ...run.journal.state import RunState
from ...run.schedule.data import check_run_data
from ...run.settings import Settings
from ...run.settings.kernels import check_kernels
from ...run.settings.stored import BATCH_SCRIPT, SETTINGS
from ...run.system.files import is_there, names_in, write_atomically
from ...run.tuning.record import TuningFolder
from ...run.tuning.trial_files import trial_settings
from ..slurm.batch_script import sbatch_options, tuning_script
from ..slurm.commands import call_once
from ..slurm.images import check_image, fetch_image
from ..slurm.queue import jobs_from
from ..slurm.site import excluded_by_history, node_lines, with_architecture
from ..topology.hostlist import compress, expand
from .session import Options, in_folder


def refuse_if_queued(folder: TuningFolder) -> None:
    """Raises UserError if another job waits or runs to tune in this folder."""
    scripts = (folder.starts / name / BATCH_SCRIPT for name in names_in(folder.starts))
    if not (any(map(is_there, scripts)) and shutil.which("squeue")):
        return
    for job in jobs_from(folder.starts):
        if job["JobID"] != os.environ.get("SLURM_JOB_ID"):
            raise UserError(f"job {job['JobID']} is already tuning in {folder.root}")


def batch_script(settings: Settings, folder: TuningFolder, options: Options) -> str:
    """Checks what the login node can, and gives the next job's script. It writes nothing."""
    if not settings.slurm.enabled:
        raise UserError("slurm.enabled=false: a job would use only one of its nodes")
    check_callbacks(settings, (), in_job=True)
    check_image(in_folder(settings, folder))
    check_kernels(settings)
    check_run_data(trial_settings(settings, folder.work, options.steps), RunState())
    frozen = folder.next_start().folder
    arguments = [str(frozen / SETTINGS), f"--output={folder.root}", *options.arguments]
    return tuning_script(settings, _options(settings, folder), arguments, frozen)


def submit(settings: Settings, folder: TuningFolder, options: Options) -> str:
    """Freezes the code and the settings, queues the job, and gives its id."""
    settings = with_architecture(settings)
    script = batch_script(settings, folder, options)
    folder.claim()
    fetch_image(settings, folder.root)
    (frozen := folder.next_start()).freeze(settings, ())
    path = frozen.folder / BATCH_SCRIPT
    write_atomically(path, script.encode(), private=True)  # slurm.setup may hold tokens
    # On the command line too, where SBATCH_* variables cannot override them.
    command = ["sbatch", "--parsable", *_options(settings, folder), *_exclusion(settings)]
    return call_once(*command, str(path)).split()[-1].partition(";")[0]


def _options(settings: Settings, folder: TuningFolder) -> list[str]:
    return sbatch_options(in_folder(settings, folder), folder.starts, str(settings.cluster.nodes))


def _exclusion(settings: Settings) -> list[str]:
    """Leaves out the nodes that history excludes, but for those that are gone from the cluster."""
    nodes = set(excluded_by_history(settings).nodes)
    if nodes and (listed := node_lines("T")) is not None:
        nodes &= dict(listed).keys()
    own = expand(settings.slurm.option("--exclude") or "") if nodes else []
    return [f"--exclude={compress(sorted({*nodes, *own}))}"] if nodes else []
