"""A file's content as a stream, whether it is plain, gzip, bzip2, xz or zstd."""

import bz2
import errno
import gzip
import lzma
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from io import BufferedIOBase, BufferedReader

import zstandard

# Text shrinks 3 to 20 times. A small file may do better, and is harmless.
MAX_EXPANSION = 1000
ANY_EXPANSION_BYTES = 16_000_000

UNREADABLE = (OSError, EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError)
"""All that a damaged, truncated or unreadable file raises."""

_CHUNK_BYTES = 1 << 17
_OPENERS: dict[tuple[bytes, ...], Callable[[BufferedReader], BufferedIOBase]] = {
    (b"\x1f\x8b",): gzip.open,
    tuple(b"BZh%d1AY" % level for level in range(1, 10)): bz2.open,
    (b"\xfd7zXZ\0",): lzma.open,
}
# The second starts what pzstd writes.
_ZSTD = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")
# All that a piece holds comes out at once, and that can be 32,768 times as much.
_ZSTD_PIECE_BYTES = 1024


def decompressed(file: BufferedReader) -> Iterator[bytes]:
    """Gives the content in chunks of any size. Those before any damage come before the error."""
    total = 0
    for chunk in filter(None, _chunks(file)):
        total += len(chunk)
        if total > ANY_EXPANSION_BYTES and file.seekable() and total > MAX_EXPANSION * file.tell():
            why = f"it expands over {MAX_EXPANSION:,} times. If that is right, unpack it first"
            raise OSError(errno.EFBIG, why)
        yield chunk


def _chunks(file: BufferedReader) -> Iterator[bytes]:
    start = file.peek(8)
    if start.startswith(_ZSTD):
        return _unzstd(file)
    opened = (opener(file) for magic, opener in _OPENERS.items() if start.startswith(magic))
    # read1, because read loses what it had gathered when a file turns out to be cut short.
    return iter(partial(next(opened, file).read1, _CHUNK_BYTES), b"")


def _unzstd(file: BufferedReader) -> Iterator[bytes]:
    """Decompresses frame by frame. zstandard's stream reader takes a truncated file for whole."""
    decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)
    frame = decompressor.decompressobj()
    while data := (frame.unused_data if frame.eof else b"") or file.read(_ZSTD_PIECE_BYTES):
        if frame.eof:
            frame = decompressor.decompressobj()
        yield frame.decompress(data)
    if not frame.eof:
        raise EOFError("the compressed data ends too early")
