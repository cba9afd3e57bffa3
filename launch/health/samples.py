"""What sampling hands to judging. None means that the hardware or the driver does not say."""

from collections.abc import Mapping
from dataclasses import dataclass, field

FLAP_COUNTERS = ("link_downed", "link_error_recovery")
ERROR_COUNTERS = (
    "symbol_error",
    "port_rcv_errors",
    "local_link_integrity_errors",
    "excessive_buffer_overrun_errors",
)


@dataclass(frozen=True, slots=True)
class GpuSample:
    index: int
    lost: bool = False
    needs_reset: bool = False
    celsius: int | None = None
    watts: float | None = None
    busy_percent: int | None = None
    memory_used: int | None = None
    ecc_corrected: int | None = None
    ecc_uncorrected: int | None = None
    remap_pending: bool = False
    remap_failed: bool = False
    sram_worn_out: bool = False
    recovery_action: int | None = None
    throttle_reasons: int | None = None
    nvlinks_up: frozenset[int] = frozenset()
    nvlinks_down: frozenset[int] = frozenset()
    nvlink_errors: int | None = None
    pcie_width: int | None = None
    pcie_max_width: int | None = None
    pcie_replays: int | None = None


@dataclass(frozen=True, slots=True)
class PortSample:
    name: str
    state: str
    """As sysfs words it: ACTIVE, INIT or DOWN."""
    gigabits: float | None = None
    counters: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class GpuProcess:
    gpu: int
    pid: int
    memory_share: float


@dataclass(frozen=True, slots=True)
class DiskSample:
    path: str
    free: int
    total: int
    nodes_own: bool
    """Known to be this node's alone, so that another node would do better."""


# One device's samples with their times in seconds, oldest first.
type Series[T] = list[tuple[float, T]]
