"""Spare jobs: jobs of one node each, which lend that node to the supervisor of the run's main job.

None may outlive that supervisor. It cancels them as it ends, and if it dies, so do the batch
script, the sentinels, the next job and `outlast stop`. If none of those is left, a running job ends
with its agent, and a waiting one ends as it starts, since it finds no supervisor (`spare_node`).

At most 16 such jobs wait at once, and those that are no longer needed are cancelled. After one
fails or is refused, the next waits from 15 s to an hour.
"""

import contextlib
import math
import threading
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Literal

import msgspec

from ...run.errors import UserError
from ...run.settings import Settings
from ...run.system.files import write_atomically
from ...run.system.logs import log
from ..channel import Address
from ..scheduler import Exclusions, SpareJobStatus
from ..topology.hostlist import compress
from .batch_script import log_pattern
from .commands import SlurmRefused, call, call_once
from .full_size import keeps_spare_job_waiting
from .queue import SPARE_SCRIPT, JobRecord, find_job, spare_job_name, spare_jobs_from
from .site import SiteConfig
from .submission import Submission

_INVITATION = "-invitation.json"
# The options of the main job that do not apply to a spare job.
_NOT_INHERITED = (
    *("--job-name", "--nodes", "--segment", "--switches", "--contiguous", "--ntasks", "--gpus"),
    *("--output", "--error", "--mail-user", "--mail-type", "--licenses", "--signal"),
    *("--requeue", "--no-requeue", "--hold", "--begin", "--deadline", "--time-min"),
    *("--exclude", "--partition"),
)


class Invitation(msgspec.Struct):
    """What a spare job needs to join a supervisor. It lies in a file that only its owner can read.

    Slurm stores a job's script, command line and environment, so none of those may hold the secret.
    """

    address: Address
    secret: bytes
    script: list[str]
    """The workload's command, whose folders a container mounts."""
    version: Literal[1] = 1

    @classmethod
    def read(cls, path: Path) -> "Invitation":
        return msgspec.json.decode(path.read_bytes(), type=cls)

    def write(self, path: Path) -> None:
        write_atomically(path, msgspec.json.encode(self), private=True)


class SlurmSpareJobs:
    """Implements `SpareJobs` with sbatch, for the supervisor of the batch job `main`."""

    def __init__(
        self, settings: Settings, submission: Submission, main: JobRecord, site: SiteConfig
    ) -> None:
        cluster = settings.cluster
        self.obstacle = why_no_spare_jobs(settings, site, is_batch=main.is_batch)
        self.fixed_nodes: Collection[str] = {main["BatchHost"]}
        self.nodes: list[str] = []
        """Those that the jobs had when Slurm was last asked."""
        self.most_nodes = cluster.nodes + cluster.spares
        if any(map(settings.slurm.option, ("--nodes", "--ntasks", "--gpus"))):
            self.most_nodes = min(self.most_nodes, len(main.nodes))  # the user has fixed the size
        self._ranks_per_node = cluster.ranks_per_node
        self._submission = submission
        self._main = main
        self._folder = submission.folder.parent
        self._invitation_file = self._folder / f"{main['JobID']}{_INVITATION}"
        self._invitation: Invitation | None = None
        self._submitting = threading.Lock()

    def open(self, supervisor: Address, secret: bytes, script: Sequence[str]) -> None:
        """Lets jobs be submitted for the supervisor at this address."""
        self._invitation = Invitation(supervisor, secret, list(script))

    def close(self) -> None:
        """Cancels every job, one that is being submitted included, and lets no other follow."""
        with self._submitting:
            self._invitation = None
            cancel_spare_jobs(self._folder, of=self._main["JobID"])

    def submit(self, exclude: Exclusions) -> str:
        command = ["sbatch", "--parsable", *self._options(), *self._time_options()]
        if excluded := self._submission.exclusion(exclude):
            command.append(f"--exclude={excluded}")
        command += [str(self._submission.folder / SPARE_SCRIPT), str(self._invitation_file)]
        with self._submitting:
            if self._invitation is None:
                raise SlurmRefused("the run is leaving its job")
            self._invitation.write(self._invitation_file)
            # Only once: an sbatch that timed out may have been heard, which `statuses` then shows.
            return call_once(*command).split()[-1].partition(";")[0]

    def statuses(self) -> dict[str, SpareJobStatus]:
        main_left = self._own_record().seconds("TimeLeft")
        ours = spare_jobs_from(self._folder, self._main["JobID"])
        self.nodes = [node for job in ours for node in job.nodes]
        return {job["JobID"]: _status(job, main_left) for job in ours}

    def exclude(self, jobs: Sequence[str], exclude: Exclusions) -> None:
        change = f"ExcNodeList={self._submission.exclusion(exclude)}"
        for job in jobs:
            with contextlib.suppress(SlurmRefused):  # it has just started
                call_once("scontrol", "update", f"JobId={job}", change)

    def cancel(self, jobs: Sequence[str]) -> None:
        ours = spare_jobs_from(self._folder, self._main["JobID"])
        _cancel([job for job in ours if job["JobID"] in jobs])

    def release(self, nodes: Sequence[str]) -> None:
        """Shrinks the main job. Slurm kills what runs on these nodes, and its steps go on."""
        main = self._own_record()
        kept = [node for node in main.nodes if node not in nodes]
        if len(kept) < len(main.nodes):
            call_once("scontrol", "update", f"JobId={main.address}", f"NodeList={compress(kept)}")

    def _own_record(self) -> JobRecord:
        record = find_job(self._main["JobID"])
        if record is None or not record.is_live:
            raise SlurmRefused(f"job {self._main['JobID']} is ending")
        return record

    def _options(self) -> list[str]:
        frozen = self._submission.frozen_options()
        options = [each for each in frozen if each.partition("=")[0] not in _NOT_INHERITED]
        given = dict(each.partition("=")[::2] for each in frozen)
        ranks = self._ranks_per_node
        if total := given.get("--gpus"):  # [TYPE:]COUNT, for the whole job
            options.append(f"--gpus-per-node={''.join(total.rpartition(':')[:2])}{ranks}")
        if "--ntasks" in given:
            options.append(f"--ntasks={ranks}")
        return [
            *options,
            *(f"--job-name={spare_job_name(self._main['JobID'])}", "--nodes=1", "--no-requeue"),
            # The main job may have been offered several, each with its own network or GPUs.
            f"--partition={self._main['Partition']}",
            f"--output={log_pattern(self._folder, '%j-spare.log')}",
        ]

    def _time_options(self) -> list[str]:
        """Asks for as long as the main job lasts. With --time-min, backfill gives the least."""
        left = self._own_record().seconds("TimeLeft")
        if left == math.inf:
            return []
        # An administrator may have given the main job more time than a new one can have.
        seconds = min(left + 60, self._main.seconds("TimeLimit"))
        return [f"--time={math.ceil(seconds / 60)}"]


def why_no_spare_jobs(settings: Settings, site: SiteConfig, *, is_batch: bool) -> str | None:
    """Says why a node in a job of its own could not train with the others here, if it could not."""
    if not is_batch:
        return "a run in an interactive allocation keeps to that allocation"
    if site.has_slingshot:
        return "on Slingshot, each job has a network of its own"
    if site.has_imex:
        return "each job has an IMEX channel of its own, so NVLink cannot join two jobs' nodes"
    if site.has_blocks and settings.cluster.ranks_per_node % settings.parallel.tensor:
        return "tensor parallelism spans nodes, and Slurm may give a node in another NVLink block"
    if site.fewest_nodes > 1:
        return f"the partition runs no job of fewer than {site.fewest_nodes} nodes"
    if settings.slurm.option("--nodelist") or settings.slurm.option("--nodefile"):
        return "slurm.options names the run's nodes"
    return None


def cancel_spare_jobs(folder: Path, *, of: str = "*", only_waiting: bool = False) -> None:
    """Cancels the spare jobs in a run's `jobs` folder, or those `of` one main job.

    It only warns of a failure, since each of them ends by itself once it finds no supervisor.
    """
    try:
        # A job is submitted only once its invitation is there, so most runs need not ask Slurm.
        for invitation in sorted(folder.glob(f"{of}{_INVITATION}")):
            jobs = spare_jobs_from(folder, invitation.name.removesuffix(_INVITATION))
            _cancel([job for job in jobs if job["State"] == "PENDING" or not only_waiting])
            if not only_waiting:
                invitation.unlink(missing_ok=True)
    except (UserError, OSError) as error:
        log.warning(f"the run's spare jobs cannot be cancelled: {error}")


def _cancel(jobs: Sequence[JobRecord]) -> None:
    if jobs:
        call("scancel", *(job["JobID"] for job in jobs))


def _status(job: JobRecord, main_seconds_left: float) -> SpareJobStatus:
    if job["State"] == "PENDING":
        reason = job["Reason"]
        return SpareJobStatus(None, held_by=reason if keeps_spare_job_waiting(reason) else None)
    left = job.seconds("TimeLeft")
    return SpareJobStatus(
        node=next(iter(job.nodes), None),
        # A suspended job is of no more use than one that is preempted.
        is_ending=job["State"] == "SUSPENDED" or job.ending(restarts=0) is not None,
        seconds_left=left if left < main_seconds_left else math.inf,
        limit_seconds=job.seconds("TimeLimit"),
    )
