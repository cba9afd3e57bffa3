"""What a node says about its health. An agent sends both of these types to the supervisor."""

from typing import Literal

import msgspec

from ...run.journal.causes import Cause

# warning: note it. swap: note it, and replace the node at a step boundary if a spare is free.
# exclude: the node is unfit now. cleared: the earlier finding on this topic no longer holds.
Severity = Literal["warning", "swap", "exclude", "cleared"]

UNKILLABLE = "unkillable"
"""The agent's check that SIGKILL has ended its ranks."""
DATA = "data"
"""The agent's check that it can open the data."""
PEERS = "infiniband_peers"
"""The supervisor's check that a node has as much compute bandwidth as the others."""

PORT_CHECKS = frozenset({"infiniband_down", "infiniband_count", PEERS})
"""The ways in which a dead port shows, by whether the agent has ever seen it active."""

_MAY_PASS = (*PORT_CHECKS, "nvlink_fabric", "script", DATA)
_MAY_BE_A_SETTING = ("gpu_count", "infiniband_count", "nvlink_fabric", "script", DATA)


class HealthFinding(msgspec.Struct, frozen=True):
    """Something that one check has found on a node, and what should be done about it."""

    check: str
    severity: Severity
    cause: Cause
    gpu: int | None
    """NVML's index of the GPU that it is about, if it is about one."""
    message: str
    subject: str = ""
    """Tells apart one check's findings that are not about a GPU: the port, or the folder."""

    @property
    def topic(self) -> tuple[str, int | None, str]:
        """What it is about, which stays the same while its message and severity change."""
        return self.check, self.gpu, self.subject

    @property
    def may_pass(self) -> bool:
        """Whether it depends on something outside the node, such as a switch, that may recover."""
        return self.check in _MAY_PASS

    @property
    def may_be_a_setting(self) -> bool:
        """Whether a wrong setting would give it on sound nodes too."""
        return self.check in _MAY_BE_A_SETTING


class GpuSummary(msgspec.Struct, frozen=True):
    """A node's GPUs in a few numbers, for dashboards. None where no GPU reports that one."""

    gpus: int
    hottest_celsius: int | None
    power_watts: float | None
    most_memory_bytes: int | None
    ecc_corrected: int | None
    ecc_uncorrected: int | None
    throttled_gpus: int


def unchecked(check: str, why: str) -> HealthFinding:
    """Gives the warning that a check could not be made, which says nothing against the node."""
    return HealthFinding(check, "warning", "none", None, why)
