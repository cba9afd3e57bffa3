"""What a node says about its health. Both types go on the wire."""

from typing import Literal

import msgspec

from ...run.causes import Cause

# warning: note it. swap: note it, and replace the node at a step boundary if a spare is free.
# exclude: the node is unfit now.
Severity = Literal["warning", "swap", "exclude"]

# The agent's own finding: ranks that SIGKILL has not ended.
UNKILLABLE = "unkillable"


class Finding(msgspec.Struct, frozen=True):
    check: str
    severity: Severity
    cause: Cause
    gpu: int | None
    """NVML's index."""
    message: str
    subject: str = ""
    """Tells apart one check's findings that are not about a GPU: the port, or the folder."""


class Reading(msgspec.Struct, frozen=True):
    """A node's GPUs in a few numbers, for dashboards. None where no GPU reports that one."""

    gpus: int
    hottest_celsius: int | None
    power_watts: float | None
    most_memory_bytes: int | None
    ecc_corrected: int | None
    ecc_uncorrected: int | None
    throttled_gpus: int


def unchecked(check: str, why: str) -> Finding:
    """A check that could not be made says nothing about the node."""
    return Finding(check, "warning", "none", None, why)
