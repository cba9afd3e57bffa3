"""A file's content as blocks of whole UTF-8 lines, however it is compressed and encoded."""

import errno
from collections.abc import Iterator
from io import BufferedReader

from ...run.system.compression import decompressed
from ...run.system.encodings import as_utf8

# Larger blocks are no faster. Saved progress counts blocks, so its version must change with this.
CHUNK_BYTES = 1 << 17
MAX_LINE_BYTES = 128_000_000


def line_blocks(file: BufferedReader) -> Iterator[bytes]:
    """Gives the file's text in blocks that end at the end of a line."""
    pending: list[bytes] = []
    pending_bytes = 0
    for chunk in as_utf8(_evenly(decompressed(file)), "strict"):
        # A CR at the very end may be half of a CRLF.
        cut = chunk.rfind(b"\n") + 1 or chunk.rfind(b"\r", 0, -1) + 1
        if cut:
            yield b"".join([*pending, chunk[:cut]])
            pending, pending_bytes = [], 0
        pending.append(chunk[cut:])
        pending_bytes += len(chunk) - cut
        if pending_bytes > MAX_LINE_BYTES:
            why = f"a line has over {MAX_LINE_BYTES:,} bytes. Give each document a line of its own"
            raise OSError(errno.EFBIG, why)
    if rest := b"".join(pending):
        yield rest


def _evenly(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Cuts chunks to one size, so that blocks depend on the content and not on how it was read."""
    ready = bytearray()
    for chunk in chunks:
        ready += chunk
        while len(ready) >= CHUNK_BYTES:
            yield bytes(ready[:CHUNK_BYTES])
            del ready[:CHUNK_BYTES]
    yield bytes(ready)
