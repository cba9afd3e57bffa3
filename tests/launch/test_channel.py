import asyncio
import ctypes
import os
import socket
import struct

import msgspec
import pytest

from outlast.launch.channel import Channel, Closed
from outlast.run.link.framing import LENGTH

SECRET = b"secret"
NUMBER = msgspec.json.Decoder(int)


def heard_by_a_server(client):
    heard = []

    async def serve(channel):
        while True:
            heard.append(await channel.receive(NUMBER))
            channel.send(heard[-1])

    async def main():
        server, address = await Channel.listen("127.0.0.1", SECRET, serve)
        await client(address)
        server.close()

    asyncio.run(main())
    return heard


def test_a_connection_without_the_secret_is_dropped():
    async def client(address):
        with pytest.raises(OSError):
            await Channel.connect(address, b"a guess")
        reader, writer = await asyncio.open_connection(*address)
        writer.write(LENGTH.pack(1) + b"7" + bytes(59))
        assert len(await reader.read()) == 64  # a challenge, a proof, and the end
        writer.close()

    assert heard_by_a_server(client) == []


@pytest.mark.parametrize(
    "content", [LENGTH.pack(2**31), LENGTH.pack(3) + b"\xff{[", LENGTH.pack(3) + b'"a"']
)
def test_a_huge_or_malformed_message_ends_the_connection(content):
    async def client(address):
        channel = await Channel.connect(address, SECRET)
        channel.send(1)
        assert await channel.receive(NUMBER) == 1
        channel._writer.write(content)
        channel.send(2)
        with pytest.raises((Closed, ConnectionResetError)):
            await channel.receive(NUMBER)
        channel.close()

    assert heard_by_a_server(client) == [1]


def test_bulk_bytes_arrive_whole_between_messages():
    content, target = os.urandom(9_000_001), bytearray(9_000_001)

    async def serve(channel):
        await channel.receive_bulk(memoryview(target))
        channel.send(await channel.receive(NUMBER))

    async def main():
        server, address = await Channel.listen("127.0.0.1", SECRET, serve)
        channel = await Channel.connect(address, SECRET)
        await channel.send_bulk(memoryview(content))
        channel.send(5)
        assert await channel.receive(NUMBER) == 5
        channel.close()
        server.close()

    asyncio.run(main())
    assert target == content


@pytest.mark.slow
def test_a_reader_that_is_merely_stalled_is_no_silent_host():
    async def main():
        released = asyncio.Event()
        server, address = await Channel.listen("127.0.0.1", SECRET, lambda _: released.wait())
        channel = await Channel.connect(address, SECRET)
        for _ in range(40):  # far more than the windows hold
            channel.send("x" * 1_000_000)
        for _ in range(20):
            await asyncio.sleep(0.05)
            assert not channel.host_is_silent(0.5)

        # Now the other end hears nothing, as when its host is gone.
        released.set()
        channel.abort()
        server.close()
        server, address = await Channel.listen("127.0.0.1", SECRET, deafen)
        channel = await Channel.connect(address, SECRET)
        await channel.receive(NUMBER)
        channel.send(1)
        async with asyncio.timeout(60):
            while not channel.host_is_silent(0.5):  # noqa: ASYNC110
                await asyncio.sleep(0.05)
        channel.abort()
        server.close()

    async def deafen(channel):
        drop_all = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))
        attach_filter, program = 26, struct.pack("HP", 1, ctypes.addressof(drop_all))
        channel.socket.setsockopt(socket.SOL_SOCKET, attach_filter, program)
        channel.send(0)
        await asyncio.Event().wait()

    asyncio.run(main())
