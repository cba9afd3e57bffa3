"""The GPUs that a plan can be made for."""

from dataclasses import dataclass

from ..errors import UserError
from ..model.arithmetic import datasheet_peak
from ..settings import Settings


@dataclass(frozen=True)
class Card:
    """A GPU model, with the capacity and the link rates that a plan assumes for it."""

    name: str
    """As NVML reports it, which is how its peak FLOP/s are found."""
    memory_bytes: int
    memory_rate: float
    """Bytes per second between the GPU and its own memory."""
    node_rate: float
    """Bytes per second in one direction to the node's other GPUs: NVLink, or else PCIe."""
    network_rate: float
    """The same to other nodes, with one network card per GPU, as in a DGX."""


_GB, _GIB = 10**9, 2**30

# Memory is a little under what the driver reports, which is not quite what the name says.
CARDS = {
    "h100": Card("NVIDIA H100 80GB HBM3", 79 * _GIB, 3350 * _GB, 450 * _GB, 50 * _GB),
    "h100-pcie": Card("NVIDIA H100 PCIe", 79 * _GIB, 2000 * _GB, 64 * _GB, 50 * _GB),
    "h200": Card("NVIDIA H200", 139 * _GIB, 4800 * _GB, 450 * _GB, 50 * _GB),
    "b200": Card("NVIDIA B200", 178 * _GIB, 8000 * _GB, 900 * _GB, 50 * _GB),
    "a100": Card("NVIDIA A100-SXM4-80GB", 79 * _GIB, 2039 * _GB, 300 * _GB, 25 * _GB),
    "a100-40gb": Card("NVIDIA A100-SXM4-40GB", 39 * _GIB, 1555 * _GB, 300 * _GB, 25 * _GB),
    "l40s": Card("NVIDIA L40S", 44 * _GIB, 864 * _GB, 32 * _GB, 25 * _GB),
}


def find_card(name: str) -> Card:
    """Gives the card with this short name or NVML name, or raises UserError."""
    for short, card in CARDS.items():
        if name.lower() in (short, card.name.lower()):
            return card
    raise UserError(
        f"--gpu {name}: the known cards are {', '.join(CARDS)}. "
        "For another, give its memory with --gpu-memory."
    )


def check_card(settings: Settings, card: Card) -> None:
    """Raises UserError if the card lacks what the settings ask for."""
    if settings.train.precision == "fp8" and not datasheet_peak(card.name, "fp8"):
        raise UserError(
            f"train.precision=fp8: the {card.name} has no fp8 matmuls. Try train.precision=bf16."
        )
