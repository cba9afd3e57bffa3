"""The connections to the agents: requests, replies, and noticing that a node is lost."""

import asyncio
import itertools
import secrets
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import msgspec

from ...run.system.processes import ProcessId
from .. import protocol as wire
from ..channel import HANDSHAKE_SECONDS, Channel, allow_many_connections
from ..policy.blame import is_own_loss
from ..scheduler import Scheduler
from ..waiting import Condition, in_thread

TICK_SECONDS = 0.2
_OWN_STALL_SECONDS = 1.5
_EXIT_SECONDS = 70.0
_joins = msgspec.json.Decoder(wire.Join)
_messages: msgspec.json.Decoder[wire.FromAgent] = msgspec.json.Decoder(wire.FromAgent)


@dataclass
class Node:
    channel: Channel
    agent: ProcessId
    heard_at: float = field(default_factory=time.monotonic)
    calls: dict[int, asyncio.Future[wire.FromAgent | None]] = field(default_factory=dict)


class AgentConnections:
    def __init__(self, scheduler: Scheduler, node_seconds: float, changes: Condition) -> None:
        self.connected: dict[str, Node] = {}
        self.nodes: dict[str, Node] = {}
        """The connected ones, less those that were lost and have not been admitted again."""
        self.lost: dict[str, str] = {}
        """With the reason."""
        self.awaited = set(scheduler.nodes)
        """Their agents have been started, and have yet to join."""
        self.awake_since = time.monotonic()
        """The end of the supervisor's own last stall. Silence before it proves nothing."""
        self.on_message: Callable[[str, wire.FromAgent], None] = lambda node, message: None
        self.on_sigterm: Callable[[str], None] = lambda node: None
        self._scheduler, self._node_seconds, self._changes = scheduler, node_seconds, changes
        self._ticked_at = time.monotonic()
        self._lost_at: dict[str, float] = {}
        self._dismissed = False
        self._ids = itertools.count(1)

    async def start(self) -> None:
        allow_many_connections()
        secret = secrets.token_bytes(32)
        self._server, address = await Channel.listen(self._scheduler.host, secret, self._serve)
        self._scheduler.start(address, secret)

    def send(self, nodes: Iterable[str], message: wire.ControlMessage) -> None:
        for name in nodes:
            if node := self.connected.get(name):
                node.channel.send(message)

    async def ask[T: wire.ControlMessage](
        self,
        requests: Mapping[str, wire.ControlMessage],
        expected: type[T],
        seconds: float | None = None,
    ) -> dict[str, T]:
        """The replies of the nodes that gave one before they were lost or the time was up."""
        calls = {}
        for name, request in requests.items():
            if node := self.connected.get(name):
                number = next(self._ids)
                calls[name] = node.calls[number] = asyncio.get_running_loop().create_future()
                node.channel.send(msgspec.structs.replace(request, id=number))
        if calls:
            await asyncio.wait(calls.values(), timeout=seconds)
        replies = {name: call.result() for name, call in calls.items() if call.done()}
        return {name: reply for name, reply in replies.items() if isinstance(reply, expected)}

    def tick(self) -> None:
        now = time.monotonic()
        if now - self._ticked_at > _OWN_STALL_SECONDS:
            self.awake_since = now
        elif now - self._ticked_at < TICK_SECONDS / 2:
            return
        self._ticked_at = now
        heard_since = now - self._node_seconds
        if self.awake_since < heard_since:
            for name in [n for n, node in self.connected.items() if node.heard_at < heard_since]:
                silent = now - max(self.connected[name].heard_at, self.awake_since)
                self.lose(name, f"its agent has been silent for {silent:.1f} s")
        for name in [name for name in self.awaited if self._scheduler.has_exited(name)]:
            self.lose(name, "its agent exited before it joined")

    def lose(self, name: str, reason: str) -> None:
        if name not in self.connected and name not in self.awaited:
            return
        if name not in self.lost and not self._dismissed:
            self.lost[name], self._lost_at[name] = reason, time.monotonic()
        if not self._dismissed:
            self._scheduler.fence(name)
        self.awaited.discard(name)
        self.nodes.pop(name, None)
        if node := self.connected.pop(name, None):
            node.channel.close()
            for call in node.calls.values():
                call.set_result(None)
        self._changes.notify_all()

    def is_lost_alone(self, node: str) -> bool:
        """Whether its loss singles the node out, rather than a switch or the supervisor's link."""
        now, near = time.monotonic(), self._node_seconds / 2
        then = self._lost_at.get(node, now)  # it may be asked minutes later
        heard = [each for each in self.nodes.values() if now - each.heard_at <= near]
        gone = sum(abs(then - when) <= near for when in self._lost_at.values())
        # Simulated nodes all share this host, and have no link to lose.
        here = ProcessId.current().host if self._scheduler.real_nodes else None
        witnesses = sum(each.agent.host != here for each in heard)
        return is_own_loss(gone + len(self.nodes) - len(heard), witnesses)

    async def revive(self, name: str) -> None:
        """It counts as lost until it is admitted. Raises OSError if no agent could be started."""
        await in_thread(self._scheduler.revive, name)  # it opens a log on shared storage
        self.awaited.add(name)

    def admit(self, name: str) -> None:
        self.nodes[name] = self.connected[name]
        del self.lost[name], self._lost_at[name]

    async def dismiss(self) -> None:
        for name in self.awaited:
            self._scheduler.fence(name)
        self._dismissed = True
        self.awaited.clear()
        self.send(self.connected, wire.Shutdown())
        await self._changes.until(lambda: not self.connected, _EXIT_SECONDS)
        self._server.close()
        await self._scheduler.close()

    async def _serve(self, channel: Channel) -> None:
        join = await asyncio.wait_for(channel.receive(_joins), HANDSHAKE_SECONDS)
        if (name := join.node) not in self.awaited:
            return
        self.awaited.remove(name)
        node = self.connected[name] = Node(channel, join.agent)
        if name not in self.lost:
            self.nodes[name] = node
        self._changes.notify_all()
        try:
            while True:
                message = await channel.receive(_messages)
                if self.connected.get(name) is not node:
                    return
                node.heard_at = time.monotonic()
                if call := node.calls.pop(message.id, None):
                    call.set_result(message)
                elif isinstance(message, wire.SigtermReceived):
                    channel.send(message)
                    self.on_sigterm(name)
                elif name in self.nodes and not self._dismissed:
                    self.on_message(name, message)
        except OSError as error:
            if self.connected.get(name) is node:
                self.lose(name, f"its agent is gone ({error})")
