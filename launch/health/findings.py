"""What a node says about its health. Both types go on the wire."""

from typing import Literal

import msgspec

from ...run.journal.causes import Cause

# warning: note it. swap: note it, and replace the node at a step boundary if a spare is free.
# exclude: the node is unfit now. cleared: the earlier finding on this topic no longer holds.
Severity = Literal["warning", "swap", "exclude", "cleared"]

# The agent's own findings: ranks that SIGKILL has not ended, and data that it cannot open.
UNKILLABLE, DATA = "unkillable", "data"
# The supervisor's own: less compute bandwidth than the other nodes have.
PEERS = "infiniband_peers"

_MAY_PASS = ("infiniband_down", "infiniband_count", PEERS, "nvlink_fabric", "script", DATA)
_MAY_BE_A_SETTING = ("gpu_count", "infiniband_count", "nvlink_fabric", "script", DATA)


class HealthFinding(msgspec.Struct, frozen=True):
    check: str
    severity: Severity
    cause: Cause
    gpu: int | None
    """NVML's index."""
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
    """A check that could not be made says nothing about the node."""
    return HealthFinding(check, "warning", "none", None, why)
