"""Samples a node's RDMA ports, picks those that carry training traffic, and judges them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ...run.text import duration, plural
from .findings import PEERS, HealthFinding, Severity, unchecked
from .trends import Series, growth

SYSFS = Path("/sys/class/infiniband")

FLAP_COUNTERS = ("link_downed", "link_error_recovery")
ERROR_COUNTERS = (
    "symbol_error",
    "port_rcv_errors",
    "local_link_integrity_errors",
    "excessive_buffer_overrun_errors",
)
# InfiniBand's port counters have 4, 8 or 16 bits, and stop at their largest value.
COUNTER_CEILINGS = {
    "link_downed": 255,
    "link_error_recovery": 255,
    "symbol_error": 65_535,
    "port_rcv_errors": 65_535,
    "local_link_integrity_errors": 15,
    "excessive_buffer_overrun_errors": 15,
}
FLAPS_PER_WINDOW = 2
PORT_ERRORS_PER_WINDOW = 100


@dataclass(frozen=True, slots=True)
class PortSample:
    """One port's state at one time. Its name is DEVICE:PORT."""

    name: str
    state: str
    """ACTIVE, INIT or DOWN, as sysfs words it, or "gone"."""
    gigabits: float | None = None
    counters: Mapping[str, int] = field(default_factory=dict)
    link_layer: str = ""


def sample_ports(root: Path, known: Iterable[str]) -> list[PortSample]:
    """Reads every port under `root`, and leaves out any whose state cannot be read.

    A `known` port whose adapter's folder has vanished is "gone", since the adapter has crashed.
    """
    ports = [
        PortSample(name, "gone") for name in known if not (root / name.rpartition(":")[0]).exists()
    ]
    for folder in sorted(root.glob("*/ports/*")):
        # The files read like "4: ACTIVE" and "400 Gb/sec (4X NDR)".
        state = _read(folder / "state").rpartition(" ")[2]
        if not state:
            continue
        rate = _read(folder / "rate").partition(" ")[0]
        gigabits = float(rate) if rate.replace(".", "", 1).isdecimal() else None
        counters = {
            counter: int(count)
            for counter in FLAP_COUNTERS + ERROR_COUNTERS
            if (count := _read(folder / "counters" / counter)).isdecimal()
        }
        name = f"{folder.parts[-3]}:{folder.name}"
        ports.append(PortSample(name, state, gigabits, counters, _read(folder / "link_layer")))
    return ports


def _read(path: Path) -> str:
    """Gives a sysfs file's text, or nothing: drivers leave out some files, and refuse others."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def compute_ports(best: Iterable[PortSample], nccl_ib_hca: str) -> list[str]:
    """Names the compute ports among those that have been active, each given at its fastest.

    NCCL_IB_HCA decides where it is set. Otherwise they are the ports of the link layer and rate
    with the most bandwidth in all, since RoCE's ports are Ethernet like a management port.
    """
    if nccl_ib_hca:
        return [port.name for port in best if _nccl_uses(port.name, nccl_ib_hca)]
    kinds = {port.name: (port.link_layer, port.gigabits or 0) for port in best}
    counts = Counter(kinds.values())
    chosen = max(counts, key=lambda kind: (counts[kind] * kind[1], kind), default=None)
    return [name for name, kind in kinds.items() if kind == chosen]


def _nccl_uses(name: str, nccl_ib_hca: str) -> bool:
    """Whether NCCL_IB_HCA selects this port.

    The variable lists `DEVICE[:PORT]` prefixes. `^` inverts it, and `=` asks for whole names.
    """
    device, _, number = name.rpartition(":")
    listed = nccl_ib_hca.removeprefix("^")
    exact = listed.startswith("=")

    def matches(entry: str) -> bool:
        wanted, _, rest = entry.partition(":")
        port = rest.partition(":")[0]
        named = device == wanted if exact else device.startswith(wanted)
        return bool(wanted) and named and port in ("", number)

    is_listed = any(map(matches, listed.removeprefix("=").split(",")))
    return not is_listed if nccl_ib_hca.startswith("^") else is_listed


def judge_port_count(active: int, expected: int, *, has_ports: bool) -> Iterator[HealthFinding]:
    """Judges how many ports are active.

    Uncabled ports are common, so one that was never up matters only if too few are.
    """
    if active < expected:
        message = f"{plural(active, 'compute port')} active, and {expected} expected"
        yield HealthFinding("infiniband_count", "exclude", "interconnect", None, message)
    elif has_ports and not active:
        message = "no compute port is active"
        yield HealthFinding("infiniband_count", "warning", "interconnect", None, message)


def judge_port(series: Series[PortSample], best: PortSample) -> Iterator[HealthFinding]:
    """Judges how a port has changed. `best` is the port as it was at its fastest."""
    for check, severity, message in _changes(series, best.gigabits or 0):
        message = f"port {best.name} {message}"
        yield HealthFinding(check, severity, "interconnect", None, message, best.name)


def _changes(series: Series[PortSample], fastest: float) -> Iterator[tuple[str, Severity, str]]:
    def risen(counters: Iterable[str]) -> dict[str, int]:
        counts = {name: _growth_of(name, series) for name in counters}
        return {name: count for name, count in counts.items() if count}

    def listed(counts: dict[str, int]) -> str:
        rises = ", ".join(f"{name} +{count:,}" for name, count in counts.items())
        return f"{rises} in {duration(series[-1][0] - series[0][0])}"

    port = series[-1][1]
    if port.state != "ACTIVE":
        yield "infiniband_down", "exclude", f"was active and is now {port.state}"
    elif port.gigabits and port.gigabits < fastest:
        yield "infiniband_rate", "swap", f"fell from {fastest:g} to {port.gigabits:g} Gb/s"
    if flaps := risen(FLAP_COUNTERS):
        # One flap may raise both counters.
        often = max(flaps.values()) >= FLAPS_PER_WINDOW
        yield "infiniband_flaps", "swap" if often else "warning", f"flapped: {listed(flaps)}"
    if errors := risen(ERROR_COUNTERS):
        many = max(errors.values()) >= PORT_ERRORS_PER_WINDOW
        yield "infiniband_errors", "swap" if many else "warning", f"had errors: {listed(errors)}"


def _growth_of(counter: str, series: Series[PortSample]) -> int:
    return growth(series, lambda port: port.counters.get(counter))


def judge_ceilings(ports: Iterable[PortSample]) -> Iterator[HealthFinding]:
    """Warns, in one finding, of all counters that are full and would otherwise look quiet."""
    full = [
        f"{name} of {port.name}"
        for port in ports
        for name, count in port.counters.items()
        if count == COUNTER_CEILINGS[name]
    ]
    if full:
        why = "these counters are full, and show no more errors until they are reset"
        yield unchecked("infiniband_counters", f"{why}: {', '.join(full)}")


def judge_against_peers(rates: Mapping[str, Sequence[float]]) -> dict[str, HealthFinding]:
    """Finds the nodes with less compute bandwidth than more than half of the nodes have.

    `rates` has each node's active compute ports, in Gb/s. This finds a port that was dead or slow
    before the job began, which no change on the node itself can show.
    """
    if not rates:
        return {}
    usual = sorted(rates.values(), key=sum)[(len(rates) - 1) // 2]
    return {
        node: HealthFinding(
            PEERS,
            "swap",
            "interconnect",
            None,
            f"it has {_describe(own)}, where most nodes have {_describe(usual)}",
        )
        for node, own in rates.items()
        if sum(own) < sum(usual)
    }


def _describe(rates: Sequence[float]) -> str:
    return f"{plural(len(rates), 'compute port')} active, with {sum(rates):g} Gb/s in all"
