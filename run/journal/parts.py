"""The parts into which a step's time is divided. docs/metrics.md defines each, and scripts use
these names.
"""

from typing import Literal, get_args

Part = Literal[
    "data",
    "forward",
    "backward",
    "optimizer",
    "tensor_parallel",
    "context_parallel",
    "data_parallel",
    "pipeline_parallel",
    "bubble",
    "sync",
    "saving",
    "callbacks",
]

PARTS: tuple[Part, ...] = get_args(Part)

COMPUTE: tuple[Part, ...] = ("forward", "backward", "optimizer")
OWN_WORK: tuple[Part, ...] = ("data", *COMPUTE, "saving", "callbacks")
"""What a rank does by itself. The rank that has most of it makes the others wait."""
TRAFFIC: tuple[Part, ...] = (
    "tensor_parallel",
    "context_parallel",
    "data_parallel",
    "pipeline_parallel",
)
"""A rank's waits in each kind of group: for the transfer, and for the last member to arrive."""
