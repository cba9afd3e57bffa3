"""What this process asks of the emulated GPU, for checks of launches, waits and communicators."""

import ctypes
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple


class Call(NamedTuple):
    kind: str
    """launch, event (a record), wait (the host's), communicator, collective, load or pin."""
    name: str
    size: int
    """A communicator's ranks, or the bytes of a collective or of pinned memory."""
    gil: bool
    """Whether the calling thread held the GIL."""


@contextmanager
def recording() -> Iterator[list[Call]]:
    """Gives a list that is filled, when the block ends, with the calls of all threads."""
    driver = ctypes.CDLL("libcuda.so.1")
    seen: list[Call] = []
    with tempfile.TemporaryFile("a+") as log:
        driver.emulated_gpu_log_to(log.fileno())
        try:
            yield seen
        finally:
            driver.emulated_gpu_log_to(-1)
            log.seek(0)
            for kind, name, size, gil in (line.split("\t") for line in log):
                seen.append(Call(kind, name, int(size), bool(int(gil))))
