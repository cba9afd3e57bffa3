"""What makes the in-memory ranks' steps slow: links, devices, storage, or a larger batch."""

import asyncio
from collections import defaultdict

from outlast.launch import protocol as wire
from outlast.run.journal.parts import PARTS
from outlast.run.link import messages as link

RATE = 1e9
PAIR_TEST_SECONDS = 3.0
_TRAFFIC_SHARE = 0.2


class Speeds:
    """A step is computation and then one all-reduce, which the slowest link holds up."""

    def __init__(self, world):
        self.links = defaultdict(lambda: 1.0)
        """How many times longer each node's transfers take."""
        self.devices = defaultdict(lambda: 1.0)
        self.fabric = 1.0
        self.data_seconds = 0.0
        self.batch = 1
        self.measured_every = 1
        self.stalls = {}
        """The place of a node that computes ten times slower, by the step in which it does."""
        self.ever_slow = set()
        """The nodes that may be blamed."""
        self._world = world

    def slow_link(self, place, times):
        self.links[self._world.node(place)] = times
        self.ever_slow.add(self._world.node(place))

    def slow_device(self, place, times):
        self.devices[self._world.node(place)] = times
        self.ever_slow.add(self._world.node(place))

    def shape(self, step, agents):
        """Lengthens a healthy step, and gives each agent's messages about its parts."""
        work = step.seconds * self.batch * (1 - _TRAFFIC_SHARE)
        computing = {agent: work * self.devices[agent.node] for agent in agents}
        if step.step in self.stalls:
            stalled = self._world.node(self.stalls[step.step])
            computing |= {agent: 10 * work for agent in agents if agent.node == stalled}
        slowest_link = self.fabric * max(self.links[agent.node] for agent in agents)
        busy = max(computing.values()) + step.seconds * _TRAFFIC_SHARE * slowest_link
        step.seconds, step.data_seconds = busy + self.data_seconds, self.data_seconds
        step.tokens = self.batch * self._world.settings.tokens_per_step
        messages = []
        for agent, own in computing.items():
            seconds = {"data": self.data_seconds, "forward": own, "data_parallel": busy - own}
            parts = tuple(seconds.get(part, 0.0) for part in PARTS)
            told = link.StepParts(step.step, step.seconds, parts, step.tokens)
            messages += [(agent, wire.RankMessage(step.attempt, n, told)) for n in agent.own_ranks]
        return [] if step.step % self.measured_every else messages

    async def pair_test(self, node):
        await asyncio.sleep(PAIR_TEST_SECONDS)
        noise = self._world.random.uniform(0.9, 1.1)
        return wire.PairTestResult(True, "", noise * RATE / self.links[node] / self.fabric)
