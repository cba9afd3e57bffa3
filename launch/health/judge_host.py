"""From Xids, kernel lines, InfiniBand ports and disks to findings. Pure."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ...run.causes import Cause
from ...run.units import duration, plural, size
from ..xid import Xid, parse_xid
from .findings import Finding, Severity
from .samples import ERROR_COUNTERS, FLAP_COUNTERS, DiskSample, PortSample, Series
from .trends import growth

FLAPS_PER_WINDOW = 2
PORT_ERRORS_PER_WINDOW = 100
LOW_BYTES = 1_000_000_000
FULL_SHARE = 0.01

_KERNEL_WARNINGS: list[tuple[str, Cause, re.Pattern[str]]] = [
    ("oom_killer", "host_oom", re.compile(r"[Oo]ut of memory: Kill.*")),
    ("machine_check", "crash", re.compile(r"(\[Hardware Error\]|EDAC MC\d+: \d+ UE).*")),
]
_PCI_ADDRESS = re.compile(r"([0-9a-f]+):([0-9a-f]+):([0-9a-f]+)")


def judge_xid(xid: Xid, gpu: int | None) -> Finding:
    verdict = xid.verdict
    severity: Severity = "exclude" if verdict.excludes else "warning"
    message = str(xid) if gpu is None else f"GPU {gpu} had {xid}"
    return Finding(xid.name.lower().replace(" ", "_"), severity, verdict.cause, gpu, message)


def judge_kernel_lines(
    lines: Iterable[str], addresses: Mapping[int, str], *, whole_machine: bool
) -> Iterator[Finding]:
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
                yield Finding(f"sxid_{xid.code}", "warning", verdict.cause, None, str(xid))
        for check, cause, pattern in _KERNEL_WARNINGS:
            if match := pattern.search(line):
                yield Finding(check, "warning", cause, None, f"the kernel says: {match[0][:300]}")


def _slot(address: str) -> tuple[int, ...]:
    """Domain, bus and device. The domain has four digits or eight, and a function may follow."""
    match = _PCI_ADDRESS.match(address.lower())
    return tuple(int(part, 16) for part in match.groups()) if match else ()


def judge_ports(node: Sequence[Series[PortSample]], expected: int) -> Iterator[Finding]:
    """Uncabled ports are common, so one that was never up matters only if too few are."""
    active = sum(series[-1][1].state == "ACTIVE" for series in node)
    if active < expected:
        message = f"{plural(active, 'InfiniBand port')} active, and {expected} expected"
        yield Finding("infiniband_count", "exclude", "interconnect", None, message)
    elif node and not active:
        message = "no InfiniBand port is active"
        yield Finding("infiniband_count", "warning", "interconnect", None, message)
    for series in node:
        name = series[-1][1].name
        for check, severity, message in _port(series):
            yield Finding(check, severity, "interconnect", None, f"port {name} {message}", name)


def _port(series: Series[PortSample]) -> Iterator[tuple[str, Severity, str]]:
    def risen(counters: Iterable[str]) -> dict[str, int]:
        counts = {name: _growth_of(name, series) for name in counters}
        return {name: count for name, count in counts.items() if count}

    def listed(counts: dict[str, int]) -> str:
        rises = ", ".join(f"{name} +{count:,}" for name, count in counts.items())
        return f"{rises} in {duration(series[-1][0] - series[0][0])}"

    port = series[-1][1]
    rates = [then.gigabits or 0 for _, then in series if then.state == "ACTIVE"]
    if rates and port.state != "ACTIVE":
        yield "infiniband_down", "exclude", f"was active and is now {port.state}"
    elif rates and port.gigabits and port.gigabits < max(rates):
        yield "infiniband_rate", "swap", f"fell from {max(rates):g} to {port.gigabits:g} Gb/s"
    if flaps := risen(FLAP_COUNTERS):
        # One flap may raise both counters.
        often = max(flaps.values()) >= FLAPS_PER_WINDOW
        yield "infiniband_flaps", "swap" if often else "warning", f"flapped: {listed(flaps)}"
    if errors := risen(ERROR_COUNTERS):
        many = max(errors.values()) >= PORT_ERRORS_PER_WINDOW
        yield "infiniband_errors", "swap" if many else "warning", f"had errors: {listed(errors)}"


def _growth_of(counter: str, series: Series[PortSample]) -> int:
    return growth(series, lambda port: port.counters.get(counter))


def judge_disk(check: str, disk: DiskSample) -> Iterator[Finding]:
    """Only a full disk of the node's own is worth a swap: one that is small is so everywhere."""
    if disk.total and disk.free < LOW_BYTES:
        full = disk.nodes_own and disk.free < FULL_SHARE * disk.total
        message = f"{disk.path} has {size(disk.free)} free of {size(disk.total)}"
        yield Finding(check, "swap" if full else "warning", "storage", None, message, disk.path)
