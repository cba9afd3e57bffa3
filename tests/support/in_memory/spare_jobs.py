"""The `SpareJobs` of launch/scheduler.py, in memory."""

import asyncio
import itertools
import math
from dataclasses import dataclass, field

from outlast.launch.scheduler import SpareJobStatus
from outlast.run.errors import UserError


@dataclass
class Site:
    """How a cluster treats spare jobs. A test may change it at any time."""

    free_nodes: list[str] = field(default_factory=lambda: [f"extra{n}" for n in range(20)])
    wait_seconds: float = 0.5
    limit_seconds: float = math.inf
    obstacle: str | None = None
    refusal: UserError | None = None
    """What each submission raises."""
    loses_answers: UserError | None = None
    """What each submission raises after it has queued its job."""
    held_by: str | None = None
    """The limit that it names for each job that waits."""
    small_nodes: set[str] = field(default_factory=set)
    """These have too little memory."""


@dataclass
class _Job:
    avoids: frozenset[str]
    node: str | None = None
    ends_at: float = math.inf
    is_ending: bool = False


class MemorySpareJobs:
    """Starts an agent on a free node for each job, which ends with that agent."""

    def __init__(self, world, scheduler, site):
        self.obstacle = site.obstacle
        self.most_nodes = len(scheduler.nodes)
        self.fixed_nodes = scheduler.nodes[:1]
        self.jobs = {}
        self.submitted_at = []
        self._world = world
        self._scheduler = scheduler
        self._site = site
        self._ids = map(str, itertools.count(100))

    def job_on(self, node):
        return next((name for name, job in self.jobs.items() if job.node == node), None)

    def submit(self, exclude):
        self.submitted_at.append(self._world.clock.now)
        if self._site.refusal:
            raise self._site.refusal
        name = next(self._ids)
        self.jobs[name] = _Job(exclude.nodes)
        self._scheduler.tasks.start(self._run(name, self.jobs[name]))
        if self._site.loses_answers:
            raise self._site.loses_answers
        return name

    def statuses(self):
        now, limit = self._world.clock.now, self._site.limit_seconds
        return {
            name: SpareJobStatus(
                job.node, job.is_ending, job.ends_at - now, limit, self._site.held_by
            )
            for name, job in self.jobs.items()
        }

    def exclude(self, jobs, exclude):
        for name in self.jobs.keys() & jobs:
            self.jobs[name].avoids = exclude.nodes

    def cancel(self, jobs):
        for name in sorted(self.jobs.keys() & jobs):
            if node := self.jobs.pop(name).node:
                self._free(node)

    def release(self, nodes):
        assert not set(nodes).intersection(self.fixed_nodes)
        for node in nodes:
            self._scheduler.job.nodes.remove(node)
            self._free(node)

    def preempt(self, node, grace_seconds):
        job = self.jobs[self.job_on(node)]
        job.is_ending, job.ends_at = True, self._world.clock.now + grace_seconds
        self._scheduler.signal_agents([node])

    def _free(self, node):
        self._scheduler.agents[node].die()
        self._site.free_nodes.insert(0, node)  # so that only an exclusion keeps the next job off it

    async def _run(self, name, job):
        site, clock = self._site, self._world.clock
        due_at = clock.now + self._world.delay(site.wait_seconds)
        while name in self.jobs:
            usable = [node for node in site.free_nodes if node not in job.avoids]
            if job.node is None and usable and clock.now >= due_at:
                job.node, job.ends_at = usable[0], clock.now + site.limit_seconds
                site.free_nodes.remove(job.node)
                self._scheduler.revive(job.node)
                if site.limit_seconds < math.inf:
                    self._world.life.evicted.add(job.node)
            if job.node and clock.now >= job.ends_at:
                self._world.life.faults.append(job.node)  # the run was too slow to leave it
                self.cancel([name])
            await asyncio.sleep(0.1)
