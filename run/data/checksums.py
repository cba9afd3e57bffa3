"""Checksums that tell a copied or touched file from one whose contents have changed.

Data is too large to read at every start. So a file is read again only when its times have changed,
and a large one is known by evenly spaced windows of 64 KiB. They cover 1 GiB over all `.bin` files,
with at least 1 MiB of each, and 4 MiB of each `.idx`.
"""

import os
import weakref
from collections.abc import Sequence
from pathlib import Path

import msgspec
import xxhash

from ..errors import UserError

WINDOW_BYTES = 65_536
FEWEST_WINDOWS = 16
_CHUNK_BYTES = 4 * 2**20

Times = tuple[int, int]
"""The mtime, and the ctime, which no tool can set back."""


class DataChanged(UserError):
    """A file no longer holds what the run began with."""

    def __init__(self, path: Path | str, how: str = "has changed") -> None:
        super().__init__(
            f"{path} {how} since the run began with it. Put it back as it was, go on without "
            "its shard by `outlast change RUN --drop-shard`, or start a new run with another "
            "run.dir."
        )


class Checksum(msgspec.Struct, frozen=True):
    """A digest of evenly spaced windows of a file, with its size and times when it was taken."""

    size: int
    times: Times
    windows: int
    digest: str

    @property
    def is_whole(self) -> bool:
        """Whether the windows cover all of the file."""
        return self.size <= self.windows * WINDOW_BYTES


class CheckedFile:
    """An open file that gives only the contents that its checksum describes.

    One that is replaced meanwhile keeps those contents. One that is written to raises DataChanged.
    """

    def __init__(self, path: Path, checksum: Checksum) -> None:
        self.path = path
        self.checksum = checksum
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
        except FileNotFoundError:
            raise DataChanged(path, "has gone") from None
        weakref.finalize(self, os.close, self._descriptor)
        self.verify()

    def read(self, offset: int, size: int) -> bytes:
        """Reads bytes. Call `verify` before they are used, since a write may have come between."""
        return os.pread(self._descriptor, size, offset)

    def verify(self) -> None:
        """Raises DataChanged if the contents differ. It reads them only if the times do."""
        known, status = self.checksum, os.fstat(self._descriptor)
        if status.st_size != known.size:
            raise DataChanged(self.path)
        if _times(status) != known.times:
            self.checksum = _measure(self._descriptor, known.windows)
            if self.checksum.digest != known.digest:
                self.checksum = known
                raise DataChanged(self.path)


def take_checksum(path: Path, windows: int) -> Checksum:
    with path.open("rb") as file:
        return _measure(file.fileno(), windows)


def whole_digest(path: Path) -> str:
    return take_checksum(path, path.stat().st_size // WINDOW_BYTES + 1).digest


def windows_within(budget_bytes: int, sizes: Sequence[int]) -> int:
    """Gives the most windows that each file can have. Large files get what small ones leave."""
    for number, size in enumerate(sorted(sizes)):
        share = budget_bytes // (len(sizes) - number)
        if size > share:
            return max(share // WINDOW_BYTES, FEWEST_WINDOWS)
        budget_bytes -= size
    return max(sizes, default=0) // WINDOW_BYTES + 1


def _measure(descriptor: int, windows: int) -> Checksum:
    status, digest = os.fstat(descriptor), xxhash.xxh3_64()
    size = status.st_size
    if size <= windows * WINDOW_BYTES:
        pieces = [
            (start, min(_CHUNK_BYTES, size - start)) for start in range(0, size, _CHUNK_BYTES)
        ]
    else:
        last = size - WINDOW_BYTES
        pieces = [(last * number // (windows - 1), WINDOW_BYTES) for number in range(windows)]
    for start, length in pieces:
        digest.update(os.pread(descriptor, length, start))
    return Checksum(size, _times(status), windows, digest.hexdigest())


def _times(status: os.stat_result) -> Times:
    return status.st_mtime_ns, status.st_ctime_ns
