"""Samples what Linux shows of the node: InfiniBand ports, disks and the kernel log."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

import psutil

from .samples import ERROR_COUNTERS, FLAP_COUNTERS, DiskSample, PortSample

INFINIBAND = Path("/sys/class/infiniband")

_LOCAL_FILESYSTEMS = {"btrfs", "ext3", "ext4", "overlay", "tmpfs", "xfs", "zfs"}
_MOST_READS_PER_POLL = 2000


def sample_ports(root: Path, known: Iterable[str]) -> list[PortSample]:
    """A crashed adapter takes its folder with it. A port that is merely unreadable is left out."""
    ports = [
        PortSample(name, "gone") for name in known if not (root / name.rpartition(":")[0]).exists()
    ]
    for folder in sorted(root.glob("*/ports/*")):
        # "4: ACTIVE" and "400 Gb/sec (4X NDR)"
        if state := _text(folder / "state").rpartition(" ")[2]:
            rate = _text(folder / "rate").partition(" ")[0]
            counters = {
                name: int(count)
                for name in FLAP_COUNTERS + ERROR_COUNTERS
                if (count := _text(folder / "counters" / name)).isdecimal()
            }
            gigabits = float(rate) if rate.replace(".", "", 1).isdecimal() else None
            name, layer = f"{folder.parts[-3]}:{folder.name}", _text(folder / "link_layer")
            ports.append(PortSample(name, state, gigabits, counters, layer))
    return ports


def _text(path: Path) -> str:
    """Drivers leave out some files, and refuse to read others."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def sample_disk(path: Path, *, may_be_nodes_own: bool) -> DiskSample:
    usage = shutil.disk_usage(path)
    nodes_own = may_be_nodes_own and _filesystem(path.resolve()) in _LOCAL_FILESYSTEMS
    return DiskSample(str(path), usage.free, usage.total, nodes_own)


def _filesystem(path: Path) -> str:
    types = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    return next((types[folder] for folder in (path, *path.parents) if folder in types), "")


class KernelLog:
    """Follows /dev/kmsg, or a syslog file across its rotations."""

    def __init__(self, path: Path, *, from_start: bool = False) -> None:
        self._path, self._from_start = path, from_start
        self._descriptor: int | None = None
        self._unfinished = b""

    def new_lines(self) -> list[str]:
        if self._descriptor is None:
            self._descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
            os.lseek(self._descriptor, 0, os.SEEK_SET if self._from_start else os.SEEK_END)
        *lines, self._unfinished = (self._unfinished + _drain(self._descriptor)).split(b"\n")
        if self._was_rotated(self._descriptor):
            self.close()
            self._from_start = True
        return [line.decode(errors="replace") for line in lines]

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _was_rotated(self, descriptor: int) -> bool:
        if not self._path.is_file():
            return False
        now, position = self._path.stat(), os.lseek(descriptor, 0, os.SEEK_CUR)
        return now.st_ino != os.fstat(descriptor).st_ino or now.st_size < position


def _drain(descriptor: int) -> bytes:
    """/dev/kmsg gives one record for each read."""
    chunks = []
    for _ in range(_MOST_READS_PER_POLL):
        try:
            chunks.append(os.read(descriptor, 8192))
        except BrokenPipeError:  # The ring overtook us; the next read is its oldest record.
            continue
        except BlockingIOError:
            break
        if not chunks[-1]:
            break
    return b"".join(chunks)
