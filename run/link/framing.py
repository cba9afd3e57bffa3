"""Every connection carries JSON messages, each after its length. Nothing is ever unpickled."""

import struct

import msgspec

LENGTH = struct.Struct("<I")
MAX_MESSAGE_BYTES = 8_000_000


def frame(message: object) -> bytes:
    body = msgspec.json.encode(message)
    return LENGTH.pack(len(body)) + body


def body_length(prefix: bytes) -> int:
    """Raises ValueError before any memory is set aside for a message that is too long."""
    length: int = LENGTH.unpack(prefix)[0]
    if length > MAX_MESSAGE_BYTES:
        raise ValueError(f"its {length:,} bytes are over the limit")
    return length
