"""The `Scheduler` and `Job` of launch/scheduler.py, in memory."""

import asyncio
import contextlib
import math
from types import SimpleNamespace

from outlast.launch import protocol as wire
from outlast.launch.policy.moving import QueueForecast
from outlast.launch.scheduler import JobStatus, StartReport
from outlast.launch.waiting import Tasks
from support.in_memory.agents import MemoryAgent, MemoryChannel, MemoryRanks
from support.in_memory.spare_jobs import MemorySpareJobs


class MemoryJob:
    """A batch job, which may have a time limit. It remembers whether another is to follow it."""

    is_batch = True
    eligible_at = None

    def __init__(self, clock, number, nodes, limit_seconds=math.inf):
        self.id = str(number)
        self.ending = None
        self.ends_at = clock.now + limit_seconds
        self.successor = None
        self.forecast = QueueForecast(can_start_beside=True)
        self.full_size = None
        """How the successor stands, if it is a full-size job."""
        self._clock = clock
        self.nodes = list(nodes)
        self._limit_seconds = limit_seconds

    def status(self):
        left = self.ends_at - self._clock.now
        return JobStatus(self.ending, left, self._limit_seconds, list(self.nodes), {})

    def outlives(self, job):
        return True

    def queue_successor(self, exclude):
        self.successor = str(int(self.id) + 1)
        return self.successor

    def hand_over(self, exclude, stalled_at):
        return self.queue_successor(exclude)

    def end_run_here(self):
        self.successor = None

    def forecast_full_size(self, held, exclude, within_quota):
        return self.forecast if within_quota else QueueForecast(False, self.forecast.wait)

    def queue_full_size(self, exclude, wait_limit):
        self.full_size = self.full_size or "waiting"
        return self.queue_successor(exclude)

    def full_size_state(self):
        return self.full_size

    def successor_has_started(self):
        return self.full_size == "started"

    def withdraw_full_size(self):
        self.full_size = self.successor = None


class MemoryScheduler:
    """Starts a `MemoryAgent` on each node, and stands in for the supervisor's listening socket."""

    host = "in memory"
    real_nodes = False
    gpus_per_node = 0

    def __init__(self, world, nodes, job):
        self.nodes = nodes
        self.job = job
        self.agents = {}
        self.tasks = Tasks(world.errors.append)
        """What runs outside the supervisor and belongs to no one agent."""
        self._world = world
        self._attempts = {}
        self.spare_jobs = job and world.site and MemorySpareJobs(world, self, world.site)

    async def listen(self, host, secret, serve):
        self._serve = serve
        return SimpleNamespace(close=lambda: None), (host, 0)

    def connect(self):
        """Gives an agent's end of a new connection to the supervisor."""

        async def accept():
            with contextlib.closing(supervisors), contextlib.suppress(OSError):
                await self._serve(supervisors)

        agents, supervisors = MemoryChannel.pair(self._world)
        self.tasks.start(accept())
        return agents

    def ranks_of(self, launch):
        """Gives the ranks of the attempt, which its agents share."""
        attempt = launch.config.attempt
        if attempt not in self._attempts:
            self._attempts[attempt] = MemoryRanks(self._world, self.tasks, launch)
        return self._attempts[attempt]

    def signal_agents(self, nodes):
        for node in nodes:
            self.agents[node].tell(wire.SigtermReceived())

    def start(self, supervisor, secret):
        for node in self.nodes:
            self.revive(node)

    def has_exited(self, node):
        return not self.agents[node].is_alive

    def agents_joined(self):
        pass

    def start_report(self):
        return StartReport()

    def fence(self, node):
        self.agents[node].die()

    def revive(self, node):
        self.agents[node] = MemoryAgent(self._world, self, node)

    async def close(self):
        for node in self.agents:
            self.fence(node)
        if self.spare_jobs:
            self.spare_jobs.cancel(list(self.spare_jobs.jobs))
        await asyncio.sleep(0)
