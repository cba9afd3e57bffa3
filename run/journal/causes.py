"""Why a run was interrupted. Users script against these names."""

from typing import Literal

Cause = Literal[
    "gpu_hardware",
    "interconnect",
    "node_lost",
    "hang",
    "straggler",
    "crash",
    "gpu_oom",
    "host_oom",
    "numerics",
    "storage",
    "preempted",
    "time_limit",
    "user_error",
    "none",
]
