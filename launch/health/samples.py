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
# InfiniBand's port counters have 4, 8 or 16 bits, and stop at their largest value.
COUNTER_CEILINGS = {
    "link_downed": 255,
    "link_error_recovery": 255,
    "symbol_error": 65_535,
    "port_rcv_errors": 65_535,
    "local_link_integrity_errors": 15,
    "excessive_buffer_overrun_errors": 15,
}


@dataclass(frozen=True, slots=True)
class FabricSample:
    """A GPU's registration with the NVLink fabric."""

    registered: bool
    status: int
    """NVML's error code for a registration that has failed, or 0."""
    clique: int
    """Only GPUs of one clique reach each other over NVLink."""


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
    fabric: FabricSample | None = None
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
    link_layer: str = ""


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
