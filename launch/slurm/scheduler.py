"""Chooses where `outlast run` trains, and in an allocation starts its agents and sentinels."""

import asyncio
import contextlib
import itertools
import os
import socket
import sys
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address

from ...run.directory import RunDirectory
from ...run.errors import UserError
from ...run.journal.events import Ended
from ...run.journal.reading import read_state
from ...run.settings import Settings
from ...run.system.logs import log
from ...run.text import plural
from ..channel import Address
from ..local import LocalScheduler
from ..scheduler import Scheduler, StartReport
from ..waiting import in_thread
from .agent_step import agent_arguments, step_environment
from .batch_script import SUBMISSION, run_setup
from .commands import retry_forever
from .ending import EndingJob, end_chain
from .images import check_image
from .job import SlurmJob, become_newest_submission, with_job_options
from .preflight import check_job
from .resizing import cancel_resizers
from .sentinel import SentinelPool
from .site import SiteConfig, excluded_by_history, node_lines
from .spare_jobs import SlurmSpareJobs, cancel_spare_jobs
from .steps import NO_GPUS, NODE, JobStep, logged_by_node
from .submitting import submit_first_job

# train.sbatch sets this, so that its one-node job submits one of the right size.
_MAY_RESIZE = "OUTLAST_MAY_RESIZE"
_REFILL_SECONDS = 1.0


def choose_scheduler(settings: Settings, script: Sequence[str]) -> Scheduler | None:
    """Gives Slurm's scheduler in an allocation, and otherwise the local one.

    Gives None if this job has nothing to do: it was cancelled, or has queued a larger one instead.
    """
    if "SLURM_JOB_ID" not in os.environ or not settings.slurm.enabled:
        return LocalScheduler(settings)
    if SUBMISSION not in os.environ:
        run_setup(settings.slurm.setup)
    return retry_forever(lambda: _choose_in_job(settings, script))


def _choose_in_job(settings: Settings, script: Sequence[str]) -> Scheduler | None:
    job = SlurmJob(settings)
    cluster = settings.cluster
    if job.was_submitted:
        cancel_resizers([job.id])
    job.await_turn()
    if job.is_unwanted():
        log.info(
            f"job {job.id} has nothing to do: the run was stopped or cancelled before it began"
        )
        if read_state(RunDirectory.of(settings).journal).state == "queued":
            ended = Ended.as_asked(f": the job before job {job.id} was cancelled")
            end_chain(settings, EndingJob.current(supervisor_is_gone=False), ended)
        return None
    become_newest_submission(settings)
    count = len(job.record.nodes)
    least = cluster.fewest_nodes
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
    resized = with_job_options(settings, job.record)
    check_job(resized, script).raise_problems()
    successor = submit_first_job(resized, script, excluded_by_history(settings))
    log.info(f"{shortage}: it goes on in job {successor}")
    return None


class SlurmScheduler:
    """Implements `Scheduler` with srun: an agent on every node, and a sentinel on a few."""

    real_nodes = True
    gpus_per_node = None

    def __init__(self, settings: Settings, script: Sequence[str], job: SlurmJob) -> None:
        check_image(settings)
        self.job = job
        self.nodes = job.record.nodes
        self.host = _own_address(self.nodes)
        self._site = SiteConfig.ask(job.record["Partition"])
        self.spare_jobs = None
        if settings.slurm.replenish:
            self.spare_jobs = SlurmSpareJobs(settings, job.submission, job.record, self._site)
        job.spare_jobs = self.spare_jobs
        self._settings = settings
        self._script = script
        self._run = RunDirectory.of(settings)
        self._agents: dict[str, JobStep] = {}
        self._agent_steps: list[JobStep] = []
        self._step_numbers = itertools.count()
        self._sentinels = SentinelPool(self.nodes, job.record["BatchHost"], self._start_sentinel)
        self._refilling: asyncio.Task[None] | None = None

    def start(self, supervisor: Address, secret: bytes) -> None:
        self.job.prepare(self._script)
        self._run.node_log("").parent.mkdir(exist_ok=True)
        self._supervisor = supervisor
        self._environment = step_environment(self.job.submission, secret)
        self._environment["SLURM_RESTART_COUNT"] = str(self.job.restarts)
        cancel_spare_jobs(self._run.jobs)  # an earlier supervisor's
        if self.spare_jobs:
            self.spare_jobs.open(supervisor, secret, self._script)
        # One step for all: an srun for each node would swamp the controller.
        self._start_agents(self.nodes)
        if self.job.is_batch:
            self._refilling = asyncio.create_task(self._refill_sentinels())

    def has_exited(self, node: str) -> bool:
        return self._agents[node].has_exited(node)

    def agents_joined(self) -> None:
        # An interactive allocation outlasts the run, so it needs srun to end a stuck agent.
        if self.job.is_batch:
            self._agent_steps[0].detach()

    def start_report(self) -> StartReport:
        return self._agent_steps[0].report()

    def fence(self, node: str) -> None:
        """Only gives up the node's sentinel, since Slurm cannot end one task of a step.

        What still runs there is ended by the agent's replacement, or by the job's end.
        """
        self._sentinels.give_up(node)

    def revive(self, node: str) -> None:
        if self._site.has_slingshot:
            raise OSError("on Slingshot, a new step cannot reach the others' network")
        self._start_agents([node])

    async def close(self) -> None:
        """Ends the agents and spare jobs. The sentinels stay until the run is handed over."""
        if self._refilling:
            self._refilling.cancel()
        with contextlib.suppress(OSError):
            await in_thread(self.job.agents_done.touch)
        if self.spare_jobs:
            await in_thread(self.spare_jobs.close)
        running = [step for step in self._agent_steps if step.running]
        await asyncio.gather(*(in_thread(step.end) for step in running))

    def _start_agents(self, nodes: Sequence[str]) -> None:
        options, agent = agent_arguments(
            self._settings, self._script, self.job.submission, self.job.record, self._supervisor
        )
        step = self._step(nodes, *options, *agent)
        self._agent_steps.append(step)
        self._agents |= dict.fromkeys(nodes, step)

    def _start_sentinel(self, node: str) -> JobStep:
        path = self.job.submission.folder.parent / f"{self.job.id}-sentinel-{NODE}.log"
        address = map(str, self._supervisor)
        sentinel = [sys.executable, "-m", "outlast.launch.slurm.sentinel", *address]
        return self._step([node], "--job-name=sentinel", NO_GPUS, *logged_by_node(path), *sentinel)

    async def _refill_sentinels(self) -> None:
        while True:
            with contextlib.suppress(OSError):  # a full disk: the next pass tries again
                await self._sentinels.fill()
            await asyncio.sleep(_REFILL_SECONDS)

    def _step(self, nodes: Sequence[str], *arguments: str) -> JobStep:
        name = f"{self.job.id}-srun-{next(self._step_numbers)}.log"
        srun_log = self.job.submission.folder.parent / name
        return JobStep(self.job.id, nodes, arguments, self._environment, srun_log)


def _own_address(nodes: Sequence[str]) -> str:
    """Gives this host's address on the way to the nodes. Its own name often gives a loopback."""
    ends = [nodes[-1], nodes[0]]
    here = socket.gethostname()
    listed = node_lines("o", f"--nodes={','.join(ends)}")
    if listed is None:
        log.warning("the site hides its nodes from sinfo, so the run cannot see one being drained")
    names = dict(listed).values() if listed else ends
    routes = [own for name in names for own in _routes_to(name)]
    if all(own.is_loopback for own in routes):
        routes += _routes_to(here)
    if not routes:
        raise UserError(f"neither {nodes[0]} nor this host, {here}, has an address here")
    # IPv4 where there is a choice, as Slurm and NCCL have it by default.
    return min(routes, key=lambda own: (own.is_loopback, own.version)).compressed


def _routes_to(host: str) -> list[IPv4Address | IPv6Address]:
    """Gives this host's own address on the way to each of another host's addresses."""
    routes = []
    with contextlib.suppress(OSError):
        for family, kind, _, _, target in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)  # picks a route, and sends nothing
                routes.append(ip_address(probe.getsockname()[0]))
    return [own for own in routes if own.version == 4 or not own.is_link_local]
