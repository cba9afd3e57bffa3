"""Connections between a run's processes. Over TCP, each end proves that it knows the secret."""

import asyncio
import hmac
import resource
import secrets
import socket
import struct
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from ..run.link.framing import LENGTH, body_length, frame
from ..run.system.small_files import MALFORMED

Address = tuple[str, int]

HANDSHAKE_SECONDS = 10.0
_NONCE_BYTES = 32
_BULK_CHUNK = 4 << 20
_GO = b"!"
# This picks tcpi_probes, tcpi_unacked and tcpi_last_ack_recv in Linux's struct tcp_info.
_TCP_INFO = struct.Struct("3xB20xI28xI")


def allow_many_connections() -> None:
    """Raises the limit on open files: 1,024 is too few for a supervisor, or the ranks' store."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


class Closed(ConnectionError):
    """The other end has gone, or broke the protocol."""


class Channel:
    """A connection that carries framed JSON messages, and bulk bytes between them.

    `connect` and `listen` authenticate the other end. The constructor wraps streams whose other end
    is vouched for in some other way. Every failure of the connection is an OSError.
    """

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self.socket = writer.get_extra_info("socket")

    @classmethod
    async def connect(cls, address: Address, secret: bytes) -> "Channel":
        """Connects to a listener, and raises OSError unless both ends know the secret."""
        async with asyncio.timeout(HANDSHAKE_SECONDS):
            channel = cls(*await asyncio.open_connection(*address))
        await channel._authenticate(secret, b"client", b"server")
        return channel

    @classmethod
    async def listen(
        cls, host: str, secret: bytes, serve: Callable[["Channel"], Awaitable[None]]
    ) -> tuple[asyncio.Server, Address]:
        """Listens on a free port, and calls `serve` for each connection that knows the secret.

        The connection is closed when `serve` returns, or raises OSError.
        """

        async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            channel = cls(reader, writer)
            try:
                await channel._authenticate(secret, b"server", b"client")
                await serve(channel)
            except (OSError, asyncio.CancelledError):
                pass
            finally:
                channel.close()

        server = await asyncio.start_server(accept, host, 0, backlog=socket.SOMAXCONN)
        return server, (host, server.sockets[0].getsockname()[1])

    async def _authenticate(self, secret: bytes, my_role: bytes, their_role: bytes) -> None:
        """Exchanges challenges and responses, so that the secret never crosses the network."""
        try:
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                mine = secrets.token_bytes(_NONCE_BYTES)
                self._writer.write(mine)
                theirs = await self._read(_NONCE_BYTES)
                self._writer.write(hmac.digest(secret, my_role + theirs + mine, "sha256"))
                expected = hmac.digest(secret, their_role + mine + theirs, "sha256")
                if not hmac.compare_digest(await self._read(len(expected)), expected):
                    raise Closed("the other end does not know the run's secret")
        except BaseException:
            self.close()
            raise

    def host_is_silent(self, seconds: float) -> bool:
        """Whether the other host has stopped acknowledging what is sent to it.

        TCP_USER_TIMEOUT would not do: it also ends a connection whose reader is merely stalled.
        """
        info = self.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        window_probes, unacknowledged, since_last_ack_ms = _TCP_INFO.unpack(info)
        return bool(unacknowledged or window_probes > 1) and since_last_ack_ms > seconds * 1000

    def abort(self) -> None:
        """Closes without waiting for what has yet to be sent."""
        self._writer.transport.abort()

    def send(self, message: object) -> None:
        """Queues a message without waiting. It is dropped if the connection is closing."""
        if not self._writer.is_closing():
            self._writer.write(frame(message))

    async def receive[T](self, decoder: "msgspec.json.Decoder[T]") -> T:
        """Waits for the next message. Raises `Closed` if none can come, or it is malformed."""
        try:
            return decoder.decode(await self._read(body_length(await self._read(LENGTH.size))))
        except MALFORMED as error:
            raise Closed(f"a malformed message: {str(error)[:200]}") from None

    async def send_bulk(self, content: memoryview) -> None:
        """Sends bytes straight from the caller's memory, once the other end is ready for them."""
        await self._read(len(_GO))
        with self.socket.dup() as raw:
            for start in range(0, len(content), _BULK_CHUNK):
                await asyncio.get_running_loop().sock_sendall(raw, content[start:][:_BULK_CHUNK])
                await asyncio.sleep(0)  # A fast link must not starve the heartbeats.

    async def receive_bulk(self, target: memoryview) -> None:
        """Fills `target` with what the other end passes to `send_bulk`, with no copy between."""
        transport: Any = self._writer.transport
        transport.pause_reading()
        self._writer.write(_GO)
        with self.socket.dup() as raw:
            while target:
                count = await asyncio.get_running_loop().sock_recv_into(raw, target[:_BULK_CHUNK])
                if not count:
                    raise Closed("the connection closed in mid-transfer")
                target = target[count:]
                await asyncio.sleep(0)
        transport.resume_reading()

    async def _read(self, count: int) -> bytes:
        try:
            return await self._reader.readexactly(count)
        except asyncio.IncompleteReadError:
            raise Closed("the connection closed") from None

    def close(self) -> None:
        self._writer.close()
