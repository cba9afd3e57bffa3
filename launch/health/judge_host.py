"""From Xids, kernel lines and disks to findings. Pure."""

import re
from collections.abc import Iterable, Iterator, Mapping

from ...run.journal.causes import Cause
from ...run.text import size
from ..xid import Xid, parse_xid
from .findings import HealthFinding, Severity
from .samples import DiskSample

LOW_BYTES = 1_000_000_000
FULL_SHARE = 0.01

_KERNEL_WARNINGS: list[tuple[str, Cause, re.Pattern[str]]] = [
    ("oom_killer", "host_oom", re.compile(r"[Oo]ut of memory: Kill.*")),
    ("machine_check", "crash", re.compile(r"(\[Hardware Error\]|EDAC MC\d+: \d+ UE).*")),
]
_PCI_ADDRESS = re.compile(r"([0-9a-f]+):([0-9a-f]+):([0-9a-f]+)")


def judge_xid(xid: Xid, gpu: int | None) -> HealthFinding:
    verdict = xid.verdict
    severity: Severity = "exclude" if verdict.excludes else "warning"
    message = str(xid) if gpu is None else f"GPU {gpu} had {xid}"
    return HealthFinding(xid.name.lower().replace(" ", "_"), severity, verdict.cause, gpu, message)


def judge_kernel_lines(
    lines: Iterable[str], addresses: Mapping[int, str], *, whole_machine: bool
) -> Iterator[HealthFinding]:
    """The log is the machine's, so an Xid counts only at one of our GPUs' PCI addresses."""
    ours = {_slot(address): index for index, address in addresses.items()}
    for line in lines:
        if xid := parse_xid(line):
            if not xid.switch and (gpu := ours.get(_slot(xid.device))) is not None:
                yield judge_xid(xid, gpu)
            elif whole_machine and (xid.switch or not ours):
                yield judge_xid(xid, None)
            elif xid.switch:
                verdict = xid.verdict
                yield HealthFinding(f"sxid_{xid.code}", "warning", verdict.cause, None, str(xid))
        for check, cause, pattern in _KERNEL_WARNINGS:
            if match := pattern.search(line):
                yield HealthFinding(
                    check, "warning", cause, None, f"the kernel says: {match[0][:300]}"
                )


def _slot(address: str) -> tuple[int, ...]:
    """Domain, bus and device. The domain has four digits or eight, and a function may follow."""
    match = _PCI_ADDRESS.match(address.lower())
    return tuple(int(part, 16) for part in match.groups()) if match else ()


def judge_disk(check: str, disk: DiskSample) -> Iterator[HealthFinding]:
    """Only a full disk of the node's own is worth a swap: one that is small is so everywhere."""
    if disk.total and disk.free < LOW_BYTES:
        full = disk.nodes_own and disk.free < FULL_SHARE * disk.total
        message = f"{disk.path} has {size(disk.free)} free of {size(disk.total)}"
        yield HealthFinding(
            check, "swap" if full else "warning", "storage", None, message, disk.path
        )
