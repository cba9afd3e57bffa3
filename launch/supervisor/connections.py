"""The connections to the agents: requests, replies, and noticing that a node is lost."""

import asyncio
import itertools
import math
import secrets
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NoReturn

import msgspec

from ...run.settings import Settings
from ...run.system.processes import ProcessId
from .. import protocol as wire
from ..channel import HANDSHAKE_SECONDS, Address, Channel, allow_many_connections
from ..policy.blame import is_own_loss
from ..scheduler import Scheduler
from ..waiting import Condition, in_thread
from . import clock

TICK_SECONDS = 0.2
_OWN_STALL_SECONDS = 1.5
_EXIT_SECONDS = 70.0
_joins = msgspec.json.Decoder(wire.Join)
_messages: msgspec.json.Decoder[wire.FromAgent] = msgspec.json.Decoder(wire.FromAgent)

type Listen = Callable[
    [str, bytes, Callable[[Channel], Awaitable[None]]], Awaitable[tuple[asyncio.Server, Address]]
]


@dataclass
class _Connection:
    channel: Channel
    process: ProcessId
    heard_at: float
    calls: dict[int, asyncio.Future[wire.FromAgent | None]] = field(default_factory=dict)


@dataclass(frozen=True)
class _Loss:
    reason: str
    at: float


@dataclass
class _Agent:
    """All that is known of how one node's agent can be reached."""

    is_awaited: bool = True
    """It has been started, and has yet to join."""
    connection: _Connection | None = None
    loss: _Loss | None = None
    """A node stays lost while its new agent is checked, until it is admitted again."""


class AgentConnections:
    """Starts an agent on each node, talks to them, and knows which of them are lost.

    A node is present while its agent is connected and it does not count as lost.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        node_seconds: float,
        changes: Condition,
        listen: Listen = Channel.listen,
    ) -> None:
        """A node is lost after `node_seconds` of silence. Only `listen` opens a socket."""
        self.changes = changes
        self.on_message: Callable[[str, wire.FromAgent], None] = lambda node, message: None
        """Is given each message from a present node that answers no request."""
        self.on_sigterm: Callable[[str], None] = lambda node: None
        self.on_stranger: Callable[[wire.Join], Awaitable[bool]] | None = None
        """Says whether to keep an agent that is not awaited. Its node is lost until `admit`."""
        self.awake_since = clock.monotonic()
        """The end of the supervisor's own last stall. Silence before it proves nothing."""
        self.node_seconds: Callable[[], float] = lambda: node_seconds
        """Gives that limit. Whoever knows the settings in force replaces it."""
        self._scheduler = scheduler
        self._listen = listen
        self._agents = {node: _Agent() for node in scheduler.nodes}
        self._ticked_at = clock.monotonic()
        self._dismissed = False
        self._ids = itertools.count(1)

    @property
    def present(self) -> list[str]:
        return [node for node, agent in self._agents.items() if agent.connection and not agent.loss]

    @property
    def awaited(self) -> list[str]:
        """The nodes whose agents have been started, and have yet to join."""
        return [node for node, agent in self._agents.items() if agent.is_awaited]

    @property
    def lost(self) -> dict[str, str]:
        """The nodes that count as lost, each with the reason."""
        return {node: agent.loss.reason for node, agent in self._agents.items() if agent.loss}

    def is_present(self, node: str) -> bool:
        return self.is_connected(node) and not self.is_lost(node)

    def is_connected(self, node: str) -> bool:
        return self._connection(node) is not None

    def is_lost(self, node: str) -> bool:
        return node in self._agents and self._agents[node].loss is not None

    def process_of(self, node: str) -> ProcessId:
        """Gives the agent's process, on a node that is connected."""
        connection = self._connection(node)
        assert connection
        return connection.process

    async def start(self) -> None:
        """Listens for the agents, and has the scheduler start them."""
        allow_many_connections()
        secret = secrets.token_bytes(32)
        self._server, address = await self._listen(self._scheduler.host, secret, self._serve)
        self._scheduler.start(address, secret)

    def send(self, nodes: Iterable[str], message: wire.ControlMessage) -> None:
        for node in nodes:
            if connection := self._connection(node):
                connection.channel.send(message)

    def announce_settings(self, settings: Settings) -> None:
        """Tells every connected agent the settings in force. Call it whenever they have changed."""
        self.send(self._agents, wire.SetSettings(settings.model_dump_json()))

    async def ask[T: wire.ControlMessage](
        self,
        requests: Mapping[str, wire.ControlMessage],
        expected: type[T],
        seconds: float | None = None,
    ) -> dict[str, T]:
        """Gives the replies of the nodes that answered before they were lost or the time was up."""
        calls = {}
        for node, request in requests.items():
            if connection := self._connection(node):
                number = next(self._ids)
                calls[node] = connection.calls[number] = asyncio.get_running_loop().create_future()
                connection.channel.send(msgspec.structs.replace(request, id=number))
        if calls:
            await asyncio.wait(calls.values(), timeout=seconds)
        replies = {node: call.result() for node, call in calls.items() if call.done()}
        return {node: reply for node, reply in replies.items() if isinstance(reply, expected)}

    async def watch(self) -> NoReturn:
        """Loses the nodes whose agents fall silent, or exit before they have joined."""
        while True:
            self._tick()
            await asyncio.sleep(TICK_SECONDS)

    def lose(self, node: str, reason: str) -> None:
        """Gives the node up, and ends whatever still runs on it. The first reason given stands."""
        agent = self._agents[node]
        if not agent.connection and not agent.is_awaited:
            return
        if not self._dismissed:
            agent.loss = agent.loss or _Loss(reason, clock.monotonic())
            self._scheduler.fence(node)
        agent.is_awaited = False
        if connection := agent.connection:
            agent.connection = None
            connection.channel.close()
            for call in connection.calls.values():
                call.set_result(None)
        self.changes.notify_all()

    def is_lost_alone(self, node: str) -> bool:
        """Whether its loss singles the node out, rather than a switch or the supervisor's link."""
        now, near = clock.monotonic(), self.node_seconds() / 2
        lost_at = {name: agent.loss.at for name, agent in self._agents.items() if agent.loss}
        then = lost_at.get(node, now)  # it may be asked minutes later
        gone = sum(abs(then - when) <= near for when in lost_at.values())
        present = [each for name, each in self._connections().items() if name not in lost_at]
        heard = [each for each in present if now - each.heard_at <= near]
        # Simulated nodes all share this host, and have no link to lose.
        here = ProcessId.current().host if self._scheduler.real_nodes else None
        witnesses = sum(each.process.host != here for each in heard)
        return is_own_loss(gone + len(present) - len(heard), witnesses)

    async def revive(self, node: str) -> None:
        """Starts a new agent on a lost node, or raises OSError. It stays lost until `admit`."""
        await in_thread(self._scheduler.revive, node)  # it opens a log on shared storage
        self._agents[node].is_awaited = True

    def admit(self, node: str) -> None:
        """Makes a lost node present again, once its new agent is connected."""
        self._agents[node].loss = None

    async def dismiss(self) -> None:
        """Tells the agents to exit, and returns once they have."""
        for node in self.awaited:
            self._scheduler.fence(node)
            self._agents[node].is_awaited = False
        self._dismissed = True
        self.send(self._agents, wire.Shutdown())
        await self.changes.until(lambda: not self._connections(), _EXIT_SECONDS)
        self._server.close()
        await self._scheduler.close()

    def _connection(self, node: str) -> _Connection | None:
        agent = self._agents.get(node)
        return agent.connection if agent else None

    def _connections(self) -> dict[str, _Connection]:
        return {node: agent.connection for node, agent in self._agents.items() if agent.connection}

    def _tick(self) -> None:
        now = clock.monotonic()
        if now - self._ticked_at > _OWN_STALL_SECONDS:
            self.awake_since = now
        elif now - self._ticked_at < TICK_SECONDS / 2:
            return
        self._ticked_at = now
        for node, connection in self._connections().items():
            silent = now - max(connection.heard_at, self.awake_since)
            if silent > self.node_seconds():
                self.lose(node, f"its agent has been silent for {silent:.1f} s")
        for node in self.awaited:
            if self._scheduler.has_exited(node):
                self.lose(node, "its agent exited before it joined")

    async def _serve(self, channel: Channel) -> None:
        """Reads one agent's messages for as long as its connection is the node's."""
        join = await asyncio.wait_for(channel.receive(_joins), HANDSHAKE_SECONDS)
        node, agent = join.node, self._agents.get(join.node)
        if agent is None or not agent.is_awaited:
            if not (self.on_stranger and await self.on_stranger(join)):
                return
            agent = self._agents[node] = _Agent(loss=_Loss("it has yet to be checked", -math.inf))
        agent.is_awaited = False
        agent.connection = connection = _Connection(channel, join.agent, clock.monotonic())
        self.changes.notify_all()
        try:
            while True:
                message = await channel.receive(_messages)
                if agent.connection is not connection:
                    return
                connection.heard_at = clock.monotonic()
                if call := connection.calls.pop(message.id, None):
                    call.set_result(message)
                elif isinstance(message, wire.SigtermReceived):
                    channel.send(message)
                    self.on_sigterm(node)
                elif not agent.loss and not self._dismissed:
                    self.on_message(node, message)
        except OSError as error:
            if agent.connection is connection:
                self.lose(node, f"its agent is gone ({error})")
