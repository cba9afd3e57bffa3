"""Picks the RDMA ports that carry training traffic, and judges them. Pure."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ...run.text import duration, plural
from .findings import PEERS, HealthFinding, Severity, unchecked
from .samples import COUNTER_CEILINGS, ERROR_COUNTERS, FLAP_COUNTERS, PortSample, Series
from .trends import growth

FLAPS_PER_WINDOW = 2
PORT_ERRORS_PER_WINDOW = 100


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
    """The variable lists `DEVICE[:PORT]` prefixes. `^` inverts it, and `=` wants whole names."""
    device, _, number = name.rpartition(":")
    listed = nccl_ib_hca.removeprefix("^")
    exact = listed.startswith("=")

    def matches(entry: str) -> bool:
        wanted, port, *_ = *entry.split(":"), ""
        named = device == wanted if exact else device.startswith(wanted)
        return bool(wanted) and named and port in ("", number)

    return any(map(matches, listed.removeprefix("=").split(","))) != nccl_ib_hca.startswith("^")


def judge_port_count(active: int, expected: int, *, has_ports: bool) -> Iterator[HealthFinding]:
    """Uncabled ports are common, so one that was never up matters only if too few are."""
    if active < expected:
        message = f"{plural(active, 'compute port')} active, and {expected} expected"
        yield HealthFinding("infiniband_count", "exclude", "interconnect", None, message)
    elif has_ports and not active:
        message = "no compute port is active"
        yield HealthFinding("infiniband_count", "warning", "interconnect", None, message)


def judge_port(series: Series[PortSample], best: PortSample) -> Iterator[HealthFinding]:
    """`best` is the port as it was at its fastest."""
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
    """A counter stops at its largest value, and would then look quiet. One warning lists all."""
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
