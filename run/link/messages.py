"""What a rank and its agent tell each other."""

import signal
from typing import Literal

import msgspec

from ..journal import events as ev
from ..journal.causes import Cause
from ..saving.intervals import Intervals

# What the agent puts in the environment of the torchrun that it starts.
AGENT_SOCKET = "OUTLAST_AGENT_SOCKET"
LISTEN_ADDRESS = "OUTLAST_LISTEN_ADDRESS"
DEVICE = "OUTLAST_DEVICE"
STANDBY = "OUTLAST_STANDBY"
FORK_RANKS = "OUTLAST_FORK_RANKS"
HEED_SIGTERM = "OUTLAST_HEED_SIGTERM"
# Asks for stacks. Slurm and users' scripts have their own uses for SIGUSR1 and SIGUSR2.
STACKS_SIGNAL = signal.SIGRTMIN + 7

Device = Literal["cpu", "cuda"]
Phase = Literal[
    "starting",
    "indexing",
    "restoring",
    "first_step",
    "data",
    "training",
    "saving",
    "evaluating",
    "script",
    "paused",
    "done",
]


class Message(msgspec.Struct, tag=True):
    pass


class Hello(Message):
    local_rank: int
    stacks_descriptor: int
    """The file that the rank's stacks go to, on STACKS_SIGNAL."""


class ForkServerReady(Message):
    """Instead of Hello, from a copy of a torchrun that sleeps until it is sent Wake."""

    warning: str | None


class Wake(Message):
    environment: dict[str, str]


class Warm(Message):
    """Imports are done. Local rank 0 has also opened a store that the attempt may use."""

    store_port: int | None


class Beat(Message, gc=False):
    step: int
    phase: Phase
    still_seconds: float
    """Since the rank last made progress."""
    busy_seconds: float = 0.0
    """A recent step's time, less its waits for other ranks."""


class Record(Message):
    """For the journal."""

    event: (
        ev.Starting
        | ev.Restored
        | ev.Step
        | ev.Suspended
        | ev.Evaluated
        | ev.Norms
        | ev.FaultFired
        | ev.Notice
    )
    seconds_ago: float = 0.0


class Paused(Message):
    """A script's rank has come to the end of a `Tracker.pause`."""

    total_seconds: float
    """Of all its pauses in this attempt."""


class NotFinite(Message):
    """A script's rank has a NaN or infinite loss, and waits to be ended."""

    step: int
    loss: str


class Rejected(Message):
    """A checkpoint failed verification, and the ranks went on to an older one."""

    step: int
    reason: str


class NeedSlots(Message):
    count: int
    bytes: int


class Staging(Message):
    """What this slot held is being overwritten."""

    slot: int


class Staged(Message):
    slot: int
    step: int
    to_buddy: bool
    to_disk: bool
    seconds: float
    """What it cost: the copy, and the time that training was blocked."""


class Failed(Message):
    text: str
    cause: Cause | None = None
    """Where the rank knows. Otherwise the text is diagnosed."""
    final: bool = False
    """Another attempt could not help."""
    collateral: bool = False


class Done(Message):
    step: int


class Traffic(msgspec.Struct, frozen=True, gc=False):
    """A rank's operations in one group, or in one direction with one peer.

    NCCL calls return once they are queued, so the GPU can be far behind the host.
    """

    channel: str
    """The same on every member."""
    enqueued: int
    started: int
    completed: int
    waiting: bool
    operation: str
    """The name of the oldest one that is not complete, or else of the last."""
    members: tuple[int, ...] = ()
    """Left out for large groups, whose members are then those that report it."""


class Probed(Message):
    beat: Beat
    traffic: list[Traffic]
    off_script: bool = False
    """Its calls in this step differ from those in the step before."""
    reaches_store: bool = True
    user_buffer_group: tuple[int, ...] = ()
    """The ranks that it also trades with through user buffers, which `traffic` does not show."""


class EvidenceKept(Message):
    pass


FromRank = (
    Hello
    | ForkServerReady
    | Warm
    | Beat
    | Record
    | Paused
    | NotFinite
    | Rejected
    | NeedSlots
    | Staging
    | Staged
    | Failed
    | Done
    | Probed
    | EvidenceKept
)


class AttemptConfig(msgspec.Struct):
    """What is the same for every rank of an attempt."""

    settings: str
    attempt: int
    ranks: int
    device: Device
    store: tuple[str, int]
    intervals: Intervals
    snapshots: bool
    memory_step: int | None
    """The step to resume from the agent's memory."""
    disk_steps: list[int]
    """Otherwise, checkpoints to try, newest first."""
    faults: list[int]
    """Indexes of the faults that have yet to happen."""
    edits: list[ev.Changed | ev.Skipped]
    evaluated_step: int
    known: ev.Restored | None
    """An earlier attempt's account of the device, so that its peak is measured only once."""
    measure_network: bool = False


class Assignment(Message):
    rank: int
    node: str
    config: AttemptConfig


class Slots(Message):
    paths: list[str]
    restored: int | None
    """The slot that holds `AttemptConfig.memory_step`."""
    writing: list[int]
    """Slots that an earlier attempt's save still reads."""


class Copied(Message):
    """The buddy holds the last snapshot."""


class Written(Message):
    """The write from this slot has ended, well or not."""

    slot: int


class SetIntervals(Message):
    intervals: Intervals


class Stop(Message):
    """Save at the next step boundary, and end there."""


class Wanted(Message):
    """A save, or the norms, of some step after this one."""

    what: Literal["save", "norms"]
    after: int


class Probe(Message):
    pass


class KeepEvidence(Message):
    pass


ToRank = Assignment | Slots | Copied | Written | SetIntervals | Stop | Wanted | Probe | KeepEvidence
