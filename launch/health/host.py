"""Checks the machine around the GPUs: its kernel log, its disks, and the site's own script."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

from ...run.journal.causes import Cause
from ...run.system.commands import run_command
from ...run.text import size
from ..xid import Xid, parse_xid
from .findings import HealthFinding, Severity, unchecked

LOW_BYTES = 1_000_000_000
FULL_SHARE = 0.01

_KERNEL_WARNINGS: list[tuple[str, Cause, re.Pattern[str]]] = [
    ("oom_killer", "host_oom", re.compile(r"[Oo]ut of memory: Kill.*")),
    ("machine_check", "crash", re.compile(r"(\[Hardware Error\]|EDAC MC\d+: \d+ UE).*")),
]
_PCI_ADDRESS = re.compile(r"([0-9a-f]+):([0-9a-f]+):([0-9a-f]+)")
_LOCAL_FILESYSTEMS = {"btrfs", "ext3", "ext4", "overlay", "tmpfs", "xfs", "zfs"}
_MOST_READS_PER_POLL = 2000
# From here up are a shell's "cannot execute" and "not found", and deaths by signal.
_FIRST_STATUS_WITHOUT_A_VERDICT = 126


class KernelLog:
    """Follows /dev/kmsg, or a syslog file across its rotations."""

    def __init__(self, path: Path, *, from_start: bool = False) -> None:
        self._path = path
        self._from_start = from_start
        self._descriptor: int | None = None
        self._unfinished = b""

    def new_lines(self) -> list[str]:
        """Gives the whole lines that have been added since the last call."""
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
        now = self._path.stat()
        position = os.lseek(descriptor, 0, os.SEEK_CUR)
        return now.st_ino != os.fstat(descriptor).st_ino or now.st_size < position


def _drain(descriptor: int) -> bytes:
    """Reads what is there without blocking. /dev/kmsg gives one record for each read."""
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


def judge_xid(xid: Xid, gpu: int | None) -> HealthFinding:
    """Turns an Xid into a finding. `gpu` is None if it is not known to be one GPU's."""
    meaning = xid.meaning
    severity: Severity = "exclude" if meaning.excludes else "warning"
    message = str(xid) if gpu is None else f"GPU {gpu} had {xid}"
    return HealthFinding(xid.name.lower().replace(" ", "_"), severity, meaning.cause, gpu, message)


def judge_kernel_lines(
    lines: Iterable[str], addresses: Mapping[int, str], *, whole_machine: bool
) -> Iterator[HealthFinding]:
    """Finds Xids, OOM kills and machine checks in lines of the kernel's log.

    The log is the whole machine's, which other jobs may share. So an Xid counts only at one of this
    job's GPUs' PCI `addresses`, and an NVSwitch error excludes only if the job has every GPU.
    """
    ours = {_pci_slot(address): index for index, address in addresses.items()}
    for line in lines:
        if xid := parse_xid(line):
            if not xid.switch and (gpu := ours.get(_pci_slot(xid.device))) is not None:
                yield judge_xid(xid, gpu)
            elif whole_machine and (xid.switch or not ours):
                yield judge_xid(xid, None)
            elif xid.switch:
                yield HealthFinding(
                    f"sxid_{xid.code}", "warning", xid.meaning.cause, None, str(xid)
                )
        for check, cause, pattern in _KERNEL_WARNINGS:
            if match := pattern.search(line):
                yield HealthFinding(
                    check, "warning", cause, None, f"the kernel says: {match[0][:300]}"
                )


def _pci_slot(address: str) -> tuple[int, ...]:
    """Gives a PCI address's domain, bus and device, however many digits each is written with."""
    match = _PCI_ADDRESS.match(address.lower())
    return tuple(int(part, 16) for part in match.groups()) if match else ()


@dataclass(frozen=True, slots=True)
class DiskSample:
    """The free and total bytes of the file system that holds a path."""

    path: str
    free: int
    total: int
    nodes_own: bool
    """Whether it is known to be this node's alone, so that another node would do better."""


def sample_disk(path: Path, *, may_be_nodes_own: bool) -> DiskSample:
    """Measures a disk. It is the node's own only if it may be, and its file system is local."""
    usage = shutil.disk_usage(path)
    nodes_own = may_be_nodes_own and _filesystem(path.resolve()) in _LOCAL_FILESYSTEMS
    return DiskSample(str(path), usage.free, usage.total, nodes_own)


def _filesystem(path: Path) -> str:
    """Gives the type of the file system that holds the path."""
    types = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    return next((types[folder] for folder in (path, *path.parents) if folder in types), "")


def judge_disk(check: str, disk: DiskSample) -> Iterator[HealthFinding]:
    """Warns of a disk with little space left.

    Only a full disk of the node's own is worth a swap, since one that is small is so everywhere.
    """
    if disk.total and disk.free < LOW_BYTES:
        full = disk.nodes_own and disk.free < FULL_SHARE * disk.total
        message = f"{disk.path} has {size(disk.free)} free of {size(disk.total)}"
        yield HealthFinding(
            check, "swap" if full else "warning", "storage", None, message, disk.path
        )


def run_site_check(script: str, seconds: float) -> list[HealthFinding]:
    """Runs `health.script`. A failing status excludes the node, unless the script could not run."""
    result = run_command([script], seconds)
    if result.status == 0:
        return []
    if result.status is None or not 0 < result.status < _FIRST_STATUS_WITHOUT_A_VERDICT:
        why = result.last_output or f"status {result.status}"
        return [unchecked("script", f"{script} gave no verdict: {why}")]
    message = f"{script} exited with {result.status}: {result.last_output or 'no output'}"
    return [HealthFinding("script", "exclude", "gpu_hardware", None, message)]
