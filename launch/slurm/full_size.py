"""What Slurm says of a full-size job, to which a shrunken run might move.

If the full-size job needs the present job's own nodes, the run asks `sbatch --test-only` when the
missing nodes will be free. It gives up its nodes only if it would gain even after twice that wait
plus `slurm.full_size_seconds`, and if waiting spare jobs would not bring the nodes as soon. After
that time the new job takes the usual range of sizes, so other users may have taken some of the
nodes. After each move that fails, the run waits four times as long before it tries another.
"""

import re
import time
from collections.abc import Collection, Sequence

from ..policy.moving import QueueForecast
from ..scheduler import Exclusions
from ..topology.hostlist import compress, expand
from .commands import SlurmRefused
from .queue import JobRecord, is_quota
from .resizing import NodeRange, is_adjustable
from .site import SiteConfig
from .submission import Submission, is_too_few

_JOB_LIMIT = re.compile(r"(Assoc|QOS)?(Grp|Max)Jobs")
# Reasons for which a job of one node waits, and a large job that follows this one would not.
_ONLY_FOR_SPARE_JOBS = re.compile(
    rf"{_JOB_LIMIT.pattern}|QOSMin|Partition(Node|Time)Limit|BadConstraints"
)


def forecast_full_size(
    submission: Submission, held: Collection[str], exclude: Exclusions, within_quota: bool
) -> QueueForecast:
    """Asks whether a full-size job could start beside the `held` nodes, or else how soon.

    Slurm's estimate for a job that needs those nodes is only the end of the job that has them. So
    the wait is taken from its estimate for the nodes that are missing.
    """
    settings = submission.read_settings()
    if not is_adjustable(settings):  # its user has chosen the size
        return QueueForecast(can_start_beside=False)
    sizes = NodeRange.of(settings)
    others = compress(sorted({*held, *expand(submission.exclusion(exclude))}))
    if within_quota:
        try:
            submission.estimate_start(others, f"--nodes={sizes.rounded_up(sizes.full)}")
        except SlurmRefused as error:
            if not is_too_few(str(error)):
                raise
        else:
            return QueueForecast(can_start_beside=True)
    smallest = SiteConfig.ask(settings.slurm.chosen_partition).fewest_nodes
    missing = sizes.rounded_up(max(sizes.full - len(held), smallest))
    try:
        start = submission.estimate_start(others, f"--nodes={missing}")
    except SlurmRefused:  # the cluster does not have them
        start = None
    return QueueForecast(False, None if start is None else max(start - time.time(), 0.0))


def waits_for_our_share(reason: str) -> bool:
    """Whether this Reason names a limit on nodes or jobs, which the running job counts towards."""
    return (is_quota(reason) and "PerJob" not in reason) or bool(_JOB_LIMIT.match(reason))


def keeps_spare_job_waiting(reason: str) -> bool:
    """Whether this Reason is a rule of the site's, so that no free node would start the job."""
    return is_quota(reason) or bool(_ONLY_FOR_SPARE_JOBS.match(reason))


def may_gain_by_leaving(main: JobRecord, spare_jobs: Sequence[JobRecord], full: int) -> bool:
    """Whether giving up its nodes could bring the run its `full` size sooner than spare jobs do.

    Those that wait for free nodes get them as soon, and risk nothing. And a quota that has no room
    for one more node has room for no more than the run pays for now.
    """
    paid = sum(len(job.nodes) for job in (main, *spare_jobs) if not job.is_pending)
    return all(
        paid >= full if is_quota(job["Reason"]) else keeps_spare_job_waiting(job["Reason"])
        for job in spare_jobs
        if job.is_pending
    )
