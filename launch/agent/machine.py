"""Facts about the machine that an agent runs on."""

import contextlib
import os
import socket
from collections.abc import Sequence
from pathlib import Path

import psutil

from ...run.errors import UserError
from ...run.system import linux

_CGROUPS = Path("/sys/fs/cgroup")


def free_memory() -> int:
    """The least that the machine, or any cgroup above this process, has left."""
    free: list[int | None] = [psutil.virtual_memory().available]
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers in ("", "memory"):
            group = Path(path.lstrip("/"))
            free += [_left(_CGROUPS / controllers / each) for each in (group, *group.parents)]
    return min(amount for amount in free if amount is not None)


def _left(group: Path) -> int | None:
    """Page cache is left out of what is used, since the kernel gives it up."""
    for limit, used in (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")):
        with contextlib.suppress(OSError, ValueError, KeyError):
            usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            return int((group / limit).read_text()) - int(usage[used])
    return None


def out_of_memory_kills() -> int:
    counters = dict(line.split() for line in Path("/proc/vmstat").read_text().splitlines())
    return int(counters.get("oom_kill", 0))


def topology_address() -> str | None:
    """Slurm gives each task its path from the top switch down to the node."""
    return os.environ.get("SLURM_TOPOLOGY_ADDR")


def is_in_a_job() -> bool:
    """There SIGTERM is a warning, which reaches every process and leaves time to save."""
    return "SLURM_JOB_ID" in os.environ


def address_of(interface: str) -> str:
    """Its IPv4 address if it has one. An IPv6 address with a % is good only on its own link."""
    usable = {
        name: address.address
        for family in (socket.AF_INET6, socket.AF_INET)
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if address.family == family and "%" not in address.address
    }
    if interface not in usable:
        raise UserError(
            f"checkpoint.interface={interface}: no such interface with an IP address. "
            f"Try one of {', '.join(usable)}."
        )
    return usable[interface]


def require_pidfds() -> None:
    try:
        os.close(linux.pidfd_open(os.getpid()))
    except OSError as error:
        raise UserError(f"pidfd_open: {error.strerror}. It needs Linux 5.3 or later.") from None


def require_readable(files: Sequence[str]) -> None:
    """Other errors may be the storage's own, and say nothing about this node."""
    for file in files:
        try:
            Path(file).open("rb").close()
        except (FileNotFoundError, PermissionError) as error:
            raise UserError(f"it cannot open {file}: {error.strerror}. Is it mounted?") from None
        except OSError:
            pass
