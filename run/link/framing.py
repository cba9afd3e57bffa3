"""Every connection carries JSON messages, each after its length. Nothing is ever unpickled."""

import struct

import msgspec

LENGTH = struct.Struct("<I")
MAX_MESSAGE_BYTES = 8_000_000


def frame(message: object) -> bytes:
    """Encodes a message for the wire."""
    body = msgspec.json.encode(message)
    return LENGTH.pack(len(body)) + body


def body_length(prefix: bytes) -> int:
    """Gives the length that a prefix announces. Raises ValueError if that is over the limit."""
    length: int = LENGTH.unpack(prefix)[0]
    if length > MAX_MESSAGE_BYTES:
        raise ValueError(f"its {length:,} bytes are over the limit")
    return length
