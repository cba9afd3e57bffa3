"""Where the supervisor reads the time, apart from the journal's stamps. Tests replace `time`."""

import time


def monotonic() -> float:
    """Gives the time for intervals and deadlines, which is also the event loop's."""
    return time.monotonic()


def unix_time() -> float:
    """Gives the time for the node history, which other jobs read on other hosts."""
    return time.time()
