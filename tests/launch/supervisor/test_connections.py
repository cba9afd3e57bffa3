"""What reaches the supervisor's port, and what it makes of it."""

import asyncio
import contextlib

import pytest

from outlast.launch import protocol as wire
from outlast.launch.channel import Channel
from outlast.launch.supervisor import clock
from outlast.launch.supervisor.connections import AgentConnections
from outlast.launch.waiting import Condition
from outlast.run.link.framing import LENGTH, frame
from outlast.run.system.processes import ProcessId

JOIN = frame(wire.Join("b", ProcessId.current()))


class Nodes:
    """A scheduler whose agents the test plays."""

    host, real_nodes = "127.0.0.1", False

    def __init__(self, names):
        self.nodes, self.changes, self.heard = list(names), Condition(), []
        self.connections = AgentConnections(self, 500, self.changes)
        self.connections.on_message = lambda node, message: self.hear(node, message.text)

    def hear(self, *what):
        self.heard.append(what)
        self.changes.notify_all()

    def start(self, supervisor, secret):
        self.address, self.secret = supervisor, secret

    def fence(self, node): ...

    def revive(self, node): ...

    async def join(self, name):
        channel = await Channel.connect(self.address, self.secret)
        channel.send(wire.Join(name, ProcessId.current()))
        await self.changes.until(lambda: self.connections.is_connected(name))
        return channel


@pytest.mark.parametrize(
    ("knows_secret", "content"),
    [
        (False, bytes(64) + JOIN),
        (True, LENGTH.pack(2**31) + JOIN),
        (True, LENGTH.pack(3) + b"{]}" + JOIN),
        (True, frame(wire.AgentWarning("not a Join")) + JOIN),
        (True, frame(wire.Join("stranger", ProcessId.current()))),
        (
            True,
            frame(wire.Join("a", ProcessId.current())) + frame(wire.AgentWarning("an impostor")),
        ),
    ],
    ids=["no secret", "huge", "malformed", "not a join", "unknown node", "node taken"],
)
def test_a_bad_connection_is_dropped_and_changes_nothing(knows_secret, content):
    async def scenario():
        await (nodes := Nodes("ab")).connections.start()
        honest = await nodes.join("a")
        reader, writer = await asyncio.open_connection(*nodes.address)
        if knows_secret:
            await Channel(reader, writer)._authenticate(nodes.secret, b"client", b"server")
        writer.write(content)
        with contextlib.suppress(ConnectionResetError):
            await reader.read()
        honest.send(wire.AgentWarning("still here"))
        await nodes.changes.until(lambda: nodes.heard)
        connections = nodes.connections
        assert (connections.present, connections.awaited, connections.lost) == (
            ["a"],
            ["b"],
            {},
        )
        assert nodes.heard == [("a", "still here")]

    asyncio.run(scenario())


def test_a_lost_node_has_no_part_in_the_run_until_it_is_admitted_again(monkeypatch):
    async def scenario():
        await (nodes := Nodes("abc")).connections.start()
        connections, channels = nodes.connections, [await nodes.join(name) for name in "abc"]
        channels[0].close()
        await nodes.changes.until(lambda: "a" in connections.lost)
        assert connections.is_lost_alone("a")

        await connections.revive("a")
        channels[0] = await nodes.join("a")
        assert (connections.present, list(connections.lost)) == (["b", "c"], ["a"])
        connections.admit("a")
        assert (connections.present, connections.lost) == (["a", "b", "c"], {})

        for name in "bc":
            connections.lose(name, "silent")
        assert not connections.is_lost_alone("b")
        tomorrow = clock.monotonic() + 86_400
        monkeypatch.setattr(clock, "monotonic", lambda: tomorrow)
        connections._connection("a").heard_at = tomorrow
        assert not connections.is_lost_alone("b"), "however much later it is asked"

    asyncio.run(scenario())
