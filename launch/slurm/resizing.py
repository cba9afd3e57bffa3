"""Decides how many nodes a job asks for, and lowers that while it waits for more than it can have.

A job asks for a range, or a cluster with no node to spare would never run it. Slurm picks well from
a range only without block topology and quotas. With either, a job asks for all its nodes, and a
one-node job, its resizer, follows it after `slurm.full_size_seconds`. If the first still waits, the
resizer lowers its size, which keeps its id and its place in the queue. Nothing else of the run is
alive at that time to do it.

A job that a shrunken run moves to asks for the full size only. Where the run has given up its nodes
for it, a resizer widens it to the range once it has waited too long.

The resizer runs `python -m outlast.launch.slurm.resizing FOLDER JOB WAITS`.
"""

import contextlib
import math
import os
import re
import shlex
import sys
import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...run.errors import UserError
from ...run.pretrained.copies import load_stored_settings
from ...run.settings import Settings
from ...run.settings.stored import SETTINGS
from ...run.system.backoff import Backoff
from ...run.system.logs import configure_logging, log
from ..topology.hostlist import expand
from .batch_script import log_pattern, sbatch_options
from .commands import SlurmRefused, call, call_once
from .queue import JobRecord, excluded_from, find_job, is_quota
from .site import SiteConfig, node_lines

RESIZE_SCRIPT = "resize.sbatch"

# With one of these, the user has decided the size.
_SIZE_OPTIONS = ("--nodes", "--nodelist", "--ntasks", "--gpus")
# Reasons for waiting that a smaller job would share.
_NOT_ITS_SIZE = re.compile(r"Held|Dependency|BeginTime|Partition(Down|Inactive)|Reserv")
_STEPS_TO_THE_LEAST = 3
# In place of WAITS, for the resizer that widens a full-size job.
_WIDEN = "widen"
_LONGEST_PAUSE_SECONDS = 3600
_RESIZER_MINUTES = 10
# The options of the run's job that do not apply to its resizer.
_NOT_INHERITED = (
    *("--job-name", "--nodes", "--segment", "--switches", "--time", "--time-min", "--output"),
    *("--mail-user", "--mail-type", "--requeue", "--hold", "--begin", "--deadline", "--licenses"),
)
# Nodes that Slurm holds for a waiting job, or in a reservation, may well be this job's.
_IDLE = ("idle", "idle~", "planned", "reserved")


@dataclass(frozen=True)
class NodeRange:
    """The sizes of job in which a run can train: from its fewest nodes to all, with spares."""

    least: int
    most: int
    segment: int = 1
    """Slurm refuses a count that sbatch's --segment does not divide."""
    full: int = 0
    """The nodes that train, without the spares. A quota is likeliest to be just that."""

    @classmethod
    def of(cls, settings: Settings) -> "NodeRange":
        cluster = settings.cluster
        most = cluster.nodes + cluster.spares
        # A job that lacks the spare for an injected loss of a node would only queue again.
        lost = {each.node for each in settings.faults if each.kind in ("kill_node", "freeze_node")}
        least = min(cluster.fewest_nodes + len(lost), most)
        given = settings.slurm.option("--segment") or ""
        segment = max(int(given), 1) if given.isdecimal() else 1
        least = math.ceil(least / segment) * segment
        return cls(least, max(most - most % segment, least), segment, cluster.nodes)

    def __str__(self) -> str:
        return str(self.most) if self.least == self.most else f"{self.least}-{self.most}"

    def rounded_up(self, count: int) -> int:
        """Gives the least count that Slurm takes, of at least so many nodes."""
        return math.ceil(count / self.segment) * self.segment

    def largest(self, fits: Callable[[int], bool]) -> int:
        """Gives the largest count that fits, or the least if none does."""
        if fits(self.most):
            return self.most
        counts = range(self.most - self.segment, self.least, -self.segment)
        index = bisect_left(counts, True, key=fits)
        return counts[index] if index < len(counts) else self.least

    def fewer(self, asked: int, reason: str, idle: int | None, exact: bool) -> int:
        """Gives the count to ask for next, when a job has waited for `asked` with this Reason.

        `idle` counts the nodes that it could have now, and is None where the site hides them.
        `exact` says that it asks for one count. Otherwise Slurm itself takes as many as are idle.
        """
        if not is_quota(reason):
            # The backfill scheduler clears a quota's Reason now and then, so none may mean one.
            if (reason and not exact) or _NOT_ITS_SIZE.search(reason):
                return asked
            if idle is not None and idle < asked:  # with too few, even the least would wait
                return idle - idle % self.segment if idle >= self.least else asked
        return self.step_below(asked)  # Slurm does not say how many would do

    def step_below(self, count: int) -> int:
        """Gives the next count to try, so that a few such steps reach the least."""
        fewer = count - math.ceil((self.most - self.least) / _STEPS_TO_THE_LEAST)
        if count > self.full:
            fewer = max(fewer, self.full)
        return max(fewer - fewer % self.segment, self.least)


def is_adjustable(settings: Settings) -> bool:
    """Whether the run can train at several sizes, and its user has not chosen one."""
    nodes = NodeRange.of(settings)
    return nodes.least < nodes.most and not any(map(settings.slurm.option, _SIZE_OPTIONS))


class Resizer:
    """Queues the resizer of one waiting job, and does that resizer's work."""

    def __init__(self, settings: Settings, folder: Path, job: str, site: SiteConfig) -> None:
        """`folder` is the submission's, and `job` is the one that waits."""
        self._settings = settings
        self._folder = folder
        self._job = job
        self._site = site
        self._nodes = NodeRange.of(settings)
        self._exact = site.has_blocks

    def queue(self, *options: str, waits: int = 0) -> None:
        """Queues a resizer. `waits` counts those in a row that changed nothing, and delays it.

        If the site allows no such job, the waiting one gets a range, so that it can start at all.
        """
        first = self._settings.slurm.full_size_seconds
        pause = Backoff(first, max(first, _LONGEST_PAUSE_SECONDS)).pause(waits)
        self._submit(pause, str(waits), *options)

    def queue_widening(self, seconds: float, *options: str) -> None:
        """Queues a resizer that calls `widen` after so long."""
        self._submit(seconds, _WIDEN, *options)

    def widen(self, *options: str) -> bool:
        """Lets a full-size job settle for the usual sizes. Gives False if Slurm refuses that."""
        job = find_job(self._job)
        if job is None or job["State"] != "PENDING":
            return True
        if not (self._exact or self._resize(self._nodes.least, int(job["MaxNodes"]))):
            return False
        if self._exact or self._site.has_quotas:
            self.queue(*options)
        return True

    def _submit(self, pause: float, task: str, *options: str) -> None:
        inherited = sbatch_options(self._settings, self._folder.parent, str(self._nodes))
        command = shlex.join(["bash", str(self._folder / RESIZE_SCRIPT), self._job, task])
        arguments = [
            *(each for each in inherited if each.partition("=")[0] not in _NOT_INHERITED),
            *(f"--job-name={_resizer_name(self._job)}", f"--time={_RESIZER_MINUTES}", *options),
            f"--nodes={self._site.fewest_nodes}",
            f"--output={log_pattern(self._folder.parent, f'{self._job}-resize.log')}",
            # Wrapped, so that it does not count as a job of the run.
            *(f"--begin=now+{round(pause)}", f"--wrap=exec {command}"),
        ]
        try:
            if excluded := excluded_from(self._job):
                arguments.append(f"--exclude={excluded}")
            call("sbatch", *arguments)
        except UserError as error:
            log.warning(f"no job can be queued to adjust the size of job {self._job}: {error}")
            self._fall_back_to_range()

    def adjust(self, waits: int) -> None:
        """Lowers the waiting job's size if that may start it, and queues the next resizer."""
        job = find_job(self._job)
        if job is None or job["State"] != "PENDING":
            return
        # Not before this job has left its node, and its share of the quota, to the waiting one.
        later = f"--dependency=afterany:{os.environ['SLURM_JOB_ID']}"
        if time.time() - job.time("EligibleTime") < self._settings.slurm.full_size_seconds / 2:
            self.queue(later, waits=0 if job["EligibleTime"] else waits + 1)  # it has hardly waited
            return
        asked = int(job["MaxNodes"])
        least = self._nodes.least
        reason = job["Reason"]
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

    def _fall_back_to_range(self) -> None:
        with contextlib.suppress(UserError):
            if (job := find_job(self._job)) and job["State"] == "PENDING":
                least = self._nodes.least
                most = least if is_quota(job["Reason"]) else int(job["MaxNodes"])
                self._resize(least, most)

    def _resize(self, least: int, most: int) -> bool:
        """Gives whether Slurm took the new size."""
        try:
            # Slurm refuses ExcNodeList once the job runs, when NumNodes would take nodes from it.
            changes = f"ExcNodeList={excluded_from(self._job)}", f"NumNodes={least}-{most}"
            call("scontrol", "update", f"JobId={self._job}", *changes)
        except SlurmRefused as error:
            log.warning(f"cannot change the size of job {self._job}: {error}")
            return False
        return True


def cancel_resizers(jobs: Sequence[str]) -> None:
    """Cancels the resizers of jobs that wait no more. One that is missed ends by itself."""
    for job in jobs:
        with contextlib.suppress(UserError):
            call_once("scancel", f"--user={os.getuid()}", f"--name={_resizer_name(job)}")


def _resizer_name(job: str) -> str:
    return f"outlast-resize-{job}"


def _idle_nodes(job: JobRecord) -> int | None:
    """Counts the nodes that the job could have, with the resizer's own. None if they are hidden."""
    states = node_lines("T", partitions=job["Partition"])
    if states is None:
        return None
    idle = {node for node, state in states if state in _IDLE}
    idle.update(expand(os.environ["SLURM_JOB_NODELIST"]))
    return len(idle.difference(expand(excluded_from(job["JobID"]))))


def main(folder: str, job: str, waits: str) -> None:
    """Runs as the resizer of `job`."""
    settings = load_stored_settings(Path(folder, SETTINGS))
    site = SiteConfig.ask(settings.slurm.chosen_partition)
    resizer = Resizer(settings, Path(folder), job, site)
    if waits != _WIDEN:
        resizer.adjust(int(waits))
    elif not resizer.widen(f"--dependency=afterany:{os.environ['SLURM_JOB_ID']}"):
        resizer.queue_widening(settings.slurm.full_size_seconds)


if __name__ == "__main__":
    configure_logging(times=True)
    main(*sys.argv[1:])
