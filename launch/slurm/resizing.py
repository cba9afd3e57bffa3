"""Lowers the size of a job that waits for more nodes than it can have.

A range of nodes does that by itself only without block topology and quotas. With either, a job
asks for all its nodes, and a one-node job follows it after `slurm.full_size_seconds`. If the first
still waits, the second lowers its size, which keeps its id and its place in the queue. Nothing
else of the run is alive at that time to do it.

That job runs `python -m outlast.launch.slurm.resizing FOLDER JOB WAITS`.
"""

import contextlib
import os
import shlex
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from ...run.errors import UserError
from ...run.pretrained.copies import load_stored_settings
from ...run.settings import Settings
from ...run.settings.stored import SETTINGS
from ...run.system.logs import configure_logging, log
from ..topology.hostlist import expand
from .batch_script import log_pattern, sbatch_options
from .commands import SlurmRefused, call, call_once
from .node_range import NodeRange, is_quota
from .queue import JobRecord, excluded_from, find_job, node_lines
from .site import SiteConfig

SCRIPT = "resize.sbatch"

_LONGEST_PAUSE_SECONDS = 3600
_MINUTES = 10
_NOT_INHERITED = (
    *("--job-name", "--nodes", "--segment", "--switches", "--time", "--time-min", "--output"),
    *("--mail-user", "--mail-type", "--requeue", "--hold", "--begin", "--deadline", "--licenses"),
)
# Nodes that Slurm holds for a waiting job, or in a reservation, may well be this job's.
_IDLE = ("idle", "idle~", "planned", "reserved")


class Resizer:
    def __init__(self, settings: Settings, folder: Path, job: str, site: SiteConfig) -> None:
        """`folder` is the submission's."""
        self._settings, self._folder, self._job, self._site = settings, folder, job, site
        self._nodes, self._exact = NodeRange.of(settings), site.has_blocks

    def queue(self, *options: str, waits: int = 0) -> None:
        """Queues the next look at the job, which comes later each time that it was left to wait.

        If the site allows no such job, the waiting one gets a range, so that it can start at all.
        """
        patience = self._settings.slurm.full_size_seconds
        pause = min(patience * 2 ** min(waits, 16), max(patience, _LONGEST_PAUSE_SECONDS))
        inherited = sbatch_options(self._settings, self._folder.parent)
        command = shlex.join(["bash", str(self._folder / SCRIPT), self._job, str(waits)])
        arguments = [
            *(each for each in inherited if each.partition("=")[0] not in _NOT_INHERITED),
            *(f"--job-name={_name(self._job)}", f"--time={_MINUTES}", *options),
            f"--nodes={self._site.fewest_nodes}",
            f"--output={log_pattern(self._folder.parent, f'{self._job}-resize.log')}",
            # Wrapped, so that it does not count as a job of the run.
            *(f"--begin=now+{round(pause)}", f"--wrap=exec {command}"),
        ]
        try:
            excluded = excluded_from(self._job)
            call("sbatch", *arguments, *([f"--exclude={excluded}"] if excluded else []))
        except UserError as error:
            log.warning(f"no job can be queued to adjust the size of job {self._job}: {error}")
            self._settle()

    def look(self, waits: int) -> None:
        job = find_job(self._job)
        if job is None or job["State"] != "PENDING":
            return
        # Not before this job has left its node, and its share of the quota, to the waiting one.
        later = f"--dependency=afterany:{os.environ['SLURM_JOB_ID']}"
        if time.time() - job.time("EligibleTime") < self._settings.slurm.full_size_seconds / 2:
            self.queue(later, waits=0 if job["EligibleTime"] else waits + 1)  # it has hardly waited
            return
        asked, least, reason = int(job["MaxNodes"]), self._nodes.least, job["Reason"]
        count = self._nodes.fewer(asked, reason, _idle_nodes(job), self._exact)
        if count < asked:
            log.info(
                f"job {self._job} has waited for {asked} nodes ({reason}), and asks for {count}"
            )
            # Slurm may refuse a count that its blocks cannot hold.
            while not self._resize(count if self._exact else least, count) and count > least:
                count = self._nodes.step_below(count)
        if count > least:
            self.queue(later, waits=0 if count < asked else waits + 1)

    def _settle(self) -> None:
        with contextlib.suppress(UserError):
            if (job := find_job(self._job)) and job["State"] == "PENDING":
                least = self._nodes.least
                most = least if is_quota(job["Reason"]) else int(job["MaxNodes"])
                self._resize(least, most)

    def _resize(self, least: int, most: int) -> bool:
        try:
            # Slurm refuses ExcNodeList once the job runs, when NumNodes would take nodes from it.
            changes = f"ExcNodeList={excluded_from(self._job)}", f"NumNodes={least}-{most}"
            call("scontrol", "update", f"JobId={self._job}", *changes)
        except SlurmRefused as error:
            log.warning(f"job {self._job} keeps its size: {error}")
            return False
        return True


def cancel_resizers(jobs: Sequence[str]) -> None:
    """For jobs that wait no more. One that is missed starts, finds nothing to do, and ends."""
    for job in jobs:
        with contextlib.suppress(UserError):
            call_once("scancel", f"--user={os.getuid()}", f"--name={_name(job)}")


def _name(job: str) -> str:
    return f"outlast-resize-{job}"


def _idle_nodes(job: JobRecord) -> int | None:
    """With this job's own, which are about to be."""
    states = node_lines("T", partitions=job["Partition"])
    if states is None:
        return None
    idle = {node for node, state in states if state in _IDLE}
    idle.update(expand(os.environ["SLURM_JOB_NODELIST"]))
    return len(idle.difference(expand(excluded_from(job["JobID"]))))


def main(folder: str, job: str, waits: str) -> None:
    settings = load_stored_settings(Path(folder, SETTINGS))
    site = SiteConfig.ask(settings.slurm.chosen_partition)
    Resizer(settings, Path(folder), job, site).look(int(waits))


if __name__ == "__main__":
    configure_logging(times=True)
    main(*sys.argv[1:])
