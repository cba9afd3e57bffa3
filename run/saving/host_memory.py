"""What fast recovery costs in a node's main memory, and what to go without where that is short."""

import errno
import os
from dataclasses import dataclass

from ..errors import UserError
from ..model.arithmetic import parameters
from ..settings import Settings
from ..system.memory import free_memory
from ..text import size

OWN_SLOTS = 3
"""A rank's own: for the step that is safe, the next one, and the one on its way to disk."""
BUDDY_SLOTS = 2
"""At its buddy: for the step that is safe, and the one that is arriving."""
BYTES_PER_PARAMETER = 12
"""The master weight and Adam's two moments, in fp32."""

# Resident sizes measured on a CPU with torch 2.14, rounded up.
RANK_BYTES = 800_000_000
TORCHRUN_BYTES = 550_000_000


@dataclass(frozen=True)
class HostMemory:
    """The estimated bytes that each node needs, by what they are for."""

    base: int
    """The ranks' processes, and one slot each for saving to disk."""
    snapshots: int
    standby: int


@dataclass(frozen=True)
class Allowance:
    """Whether a run keeps memory snapshots and a warm standby, and why it goes without one."""

    snapshots: bool
    standby: bool
    notices: tuple[str, ...]


def room_for(needed: int) -> int:
    """Gives the bytes to allot to a snapshot that has grown, so that its next growth is free."""
    return needed + min(needed // 8, 64 * 2**20)


def allot(descriptor: int, length: int) -> None:
    """Lengthens a file of shared memory, or raises OSError if the node has too little left.

    The pages are taken now, since a shortage found on first touch would be a SIGBUS.
    """
    more, free = length - os.fstat(descriptor).st_size, free_memory()
    if more > free:
        text = f"a snapshot needs {size(more)} more of main memory, and {size(free)} is left"
        raise OSError(errno.ENOMEM, text)
    os.posix_fallocate(descriptor, 0, length)


def snapshot_bytes(settings: Settings, ranks: int) -> int:
    """Gives the average size of one rank's snapshot."""
    return BYTES_PER_PARAMETER * parameters(settings.model) // ranks


def host_memory(settings: Settings) -> HostMemory:
    """Estimates a node's needs at the smallest size that the run may shrink to."""
    cluster = settings.cluster
    # Snapshots are largest once the run has shrunk as far as it may.
    ranks = cluster.fewest_nodes * cluster.ranks_per_node
    slot = snapshot_bytes(settings, ranks) * cluster.ranks_per_node
    processes = RANK_BYTES * cluster.ranks_per_node + TORCHRUN_BYTES
    buddy_slots = BUDDY_SLOTS if cluster.nodes + cluster.spares > 1 else 0
    return HostMemory(processes + slot, (OWN_SLOTS - 1 + buddy_slots) * slot, processes)


def allow(settings: Settings, available: int, knows_size: bool = True) -> Allowance:
    """Settles each `auto` for nodes with `available` bytes free.

    Raises UserError if what the settings explicitly ask for does not fit. The size of a script's
    state is not known yet, so that is checked only when its slots are allotted.
    """
    need = host_memory(settings)
    every, standby = settings.checkpoint.memory_every_steps, settings.recovery.standby
    if not knows_size:
        need = HostMemory(base=need.standby, snapshots=0, standby=need.standby)
    required = need.base
    if every not in (0, "auto"):
        required += need.snapshots
    if standby is True:
        required += need.standby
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
