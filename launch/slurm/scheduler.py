"""The `slurm` scheduler: an agent on each node of the allocation, and sentinels on a few."""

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
from ...run.settings import Settings
from ...run.system.logs import log
from ..channel import Address
from ..protocol import OWN_NAME, SECRET
from ..scheduler import StartReport
from ..waiting import in_thread
from .batch_script import SUBMISSION
from .commands import clean_environment
from .images import check_image, python_command
from .job import SlurmJob
from .posts import SentinelPool
from .queue import node_lines
from .site import SiteConfig
from .steps import NO_GPUS, NODE, JobStep, gpu_options, logged_by_node

_ROUND_SECONDS = 1.0


class SlurmScheduler:
    real_nodes = True
    gpus_per_node = None

    def __init__(self, settings: Settings, script: Sequence[str], job: SlurmJob) -> None:
        check_image(settings)
        self.job, self.nodes = job, job.record.nodes
        self.host, self._site = _own_address(self.nodes), SiteConfig.ask()
        self._settings, self._script, self._run = settings, script, RunDirectory.of(settings)
        self._agents: dict[str, JobStep] = {}
        self._agent_steps: list[JobStep] = []
        self._step_numbers = itertools.count()
        self._posts = SentinelPool(self.nodes, job.record["BatchHost"], self._start_sentinel)
        self._rounds: asyncio.Task[None] | None = None

    def start(self, supervisor: Address, secret: bytes) -> None:
        self.job.adopt(self._script)
        self._run.node_log("").parent.mkdir(exist_ok=True)
        self._supervisor = list(map(str, supervisor))
        submission = self.job.submission
        path = [str(submission.code), *filter(None, [os.environ.get("PYTHONPATH")])]
        self._environment = clean_environment() | {
            SECRET: secret.hex(),
            SUBMISSION: str(submission.folder),
            "SLURM_RESTART_COUNT": str(self.job.restarts),
            "PYTHONPATH": os.pathsep.join(dict.fromkeys(path)),
            # A torch.py or outlast/ in the working folder must not shadow the real ones.
            "PYTHONSAFEPATH": "1",
        }
        # One step for all: an srun for each node would swamp the controller.
        self._start_agents(self.nodes)
        if self.job.is_batch:
            self._rounds = asyncio.create_task(self._make_rounds())

    def has_exited(self, node: str) -> bool:
        return self._agents[node].has_exited(node)

    def agents_joined(self) -> None:
        # An interactive allocation outlasts the run, so it needs srun to end a stuck agent.
        if self.job.is_batch:
            self._agent_steps[0].detach()

    def start_report(self) -> StartReport:
        return self._agent_steps[0].report()

    def fence(self, node: str) -> None:
        """Slurm cannot end one task of a step. The agent's replacement does, or the job's end."""
        self._posts.give_up(node)

    def revive(self, node: str) -> None:
        if self._site.has_slingshot:
            raise OSError("on Slingshot, a new step cannot reach the others' network")
        self._start_agents([node])

    async def close(self) -> None:
        """The sentinels stay until the job ends, since the run has yet to be handed over."""
        if self._rounds:
            self._rounds.cancel()
        with contextlib.suppress(OSError):
            await in_thread(self.job.dismissal.touch)
        running = [step for step in self._agent_steps if step.running]
        await asyncio.gather(*(in_thread(step.end) for step in running))

    def _start_agents(self, nodes: Sequence[str]) -> None:
        options, python = python_command(self._settings, self._script, self.job.submission.code)
        options += ["--job-name=agent", *gpu_options(self._settings, self.job.record)]
        agent = [*python, "-m", "outlast.launch.agent", OWN_NAME, *self._supervisor]
        agent = [*logged_by_node(self._run.node_log(NODE)), *agent]
        self._agent_steps.append(step := self._step(nodes, *options, *agent))
        self._agents |= dict.fromkeys(nodes, step)

    def _start_sentinel(self, node: str) -> JobStep:
        log = self.job.submission.folder.parent / f"{self.job.id}-sentinel-{NODE}.log"
        sentinel = [sys.executable, "-m", "outlast.launch.slurm.sentinel", *self._supervisor]
        return self._step([node], "--job-name=sentinel", NO_GPUS, *logged_by_node(log), *sentinel)

    async def _make_rounds(self) -> None:
        while True:
            with contextlib.suppress(OSError):  # a full disk: the next round tries again
                await self._posts.fill()
            await asyncio.sleep(_ROUND_SECONDS)

    def _step(self, nodes: Sequence[str], *arguments: str) -> JobStep:
        name = f"{self.job.id}-srun-{next(self._step_numbers)}.log"
        log = self.job.submission.folder.parent / name
        return JobStep(self.job.id, nodes, arguments, self._environment, log)


def _own_address(nodes: Sequence[str]) -> str:
    """The one that leads to the nodes. A host's own name often gives a loopback address."""
    ends, here = [nodes[-1], nodes[0]], socket.gethostname()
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
    """This host's own address on the way to each of another's."""
    routes = []
    with contextlib.suppress(OSError):
        for family, kind, _, _, target in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)  # picks a route, and sends nothing
                routes.append(ip_address(probe.getsockname()[0]))
    return [own for own in routes if own.version == 4 or not own.is_link_local]
