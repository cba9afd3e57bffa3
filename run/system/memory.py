"""How much main memory this process may still take."""

import contextlib
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")


def free_memory() -> int:
    """Gives the least memory that the machine, or any cgroup above this process, has left."""
    free: list[int | None] = [psutil.virtual_memory().available]
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers in ("", "memory"):
            group = Path(path.lstrip("/"))
            for each in (group, *group.parents):
                free.append(_free_in_cgroup(_CGROUPS / controllers / each))
    return min(amount for amount in free if amount is not None)


def _free_in_cgroup(group: Path) -> int | None:
    """Reads a cgroup of version 2 or 1. Page cache counts as free, since the kernel gives it up."""
    for limit, used in (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")):
        with contextlib.suppress(OSError, ValueError, KeyError):
            usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            return int((group / limit).read_text()) - int(usage[used])
    return None
