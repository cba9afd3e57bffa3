"""What fast recovery costs in a node's main memory, and what to go without where that is short."""

from dataclasses import dataclass

from ..errors import UserError
from ..model.arithmetic import parameters
from ..settings import Settings
from ..text import size

# A rank's own slots: the step that is safe, the next one, and the one on its way to disk.
OWN_SLOTS = 3
BUDDY_SLOTS = 2
BYTES_PER_PARAMETER = 12

# Resident sizes measured on a CPU with torch 2.14, rounded up.
RANK_BYTES = 800_000_000
TORCHRUN_BYTES = 550_000_000


@dataclass(frozen=True)
class HostMemory:
    """Estimated bytes per node."""

    base: int
    """The ranks' processes, and one slot each for saving to disk."""
    snapshots: int
    standby: int


@dataclass(frozen=True)
class Allowance:
    snapshots: bool
    standby: bool
    notices: tuple[str, ...]


def snapshot_bytes(settings: Settings, ranks: int) -> int:
    """One rank's snapshot, on average."""
    return BYTES_PER_PARAMETER * parameters(settings.model) // ranks


def host_memory(settings: Settings) -> HostMemory:
    cluster = settings.cluster
    # Snapshots are largest once the run has shrunk as far as it may.
    ranks = cluster.fewest_nodes * cluster.ranks_per_node
    slot = snapshot_bytes(settings, ranks) * cluster.ranks_per_node
    processes = RANK_BYTES * cluster.ranks_per_node + TORCHRUN_BYTES
    buddy_slots = BUDDY_SLOTS if cluster.nodes + cluster.spares > 1 else 0
    return HostMemory(processes + slot, (OWN_SLOTS - 1 + buddy_slots) * slot, processes)


def allow(settings: Settings, available: int, own_model: bool = True) -> Allowance:
    """Settles each `auto` for nodes with this much free memory. Explicit settings must fit."""
    need = host_memory(settings)
    every, standby = settings.checkpoint.memory_every_steps, settings.recovery.standby
    if not own_model:  # a user's script keeps its own state
        need, every = HostMemory(need.standby, 0, need.standby), 0
    required = (
        need.base + need.snapshots * (every not in (0, "auto")) + need.standby * (standby is True)
    )
    if required > available:
        way_out = (
            "Try checkpoint.memory_every_steps=0 and recovery.standby=false."
            if required > need.base
            else "Use fewer ranks per node, or more nodes."
        )
        raise UserError(
            f"each node needs about {size(required)} of memory and has {size(available)}. {way_out}"
        )
    left, notices = available - required, []

    def afford(what: str, cost: int) -> bool:
        nonlocal left
        if cost > left:
            notices.append(f"{what} off: {size(cost)} per node is needed, and {size(left)} is left")
            return False
        left -= cost
        return True

    # The standby comes first: it saves more time per byte.
    with_standby = afford("the warm standby is", need.standby) if standby == "auto" else standby
    with_snapshots = (
        afford("memory snapshots are", need.snapshots) if every == "auto" else every > 0
    )
    return Allowance(with_snapshots, with_standby, tuple(notices))
