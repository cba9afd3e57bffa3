"""The messages that a rank and its agent exchange. `FromRank` and `ToRank` list them.

A snapshot takes four: the rank sends `Staging` and `Staged` around its copy into a slot, and the
agent answers with `Copied` once the buddy holds it, and with `Written` once the disk does.
"""

import signal
from typing import Any, Literal

import msgspec

from ..journal import events as ev
from ..journal.causes import Cause
from ..saving.intervals import Intervals
from .stacks import ThreadStack

# What the agent puts in the environment of the torchrun that it starts.
AGENT_SOCKET = "OUTLAST_AGENT_SOCKET"
LISTEN_ADDRESS = "OUTLAST_LISTEN_ADDRESS"
DEVICE = "OUTLAST_DEVICE"
STANDBY = "OUTLAST_STANDBY"
FORK_RANKS = "OUTLAST_FORK_RANKS"
HEED_SIGTERM = "OUTLAST_HEED_SIGTERM"
SCRIPT_TEXT = "OUTLAST_SCRIPT_TEXT"
# Makes a rank write its stacks. Slurm and users' scripts have their own uses for SIGUSR1
# and SIGUSR2.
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
    "profiling",
    "evaluating",
    "checking",
    "script",
    "paused",
    "done",
]
"""What a rank is doing. The watchdog chooses its time limit by it."""


class Message(msgspec.Struct, tag=True):
    """The base of all messages. Each is sent with the name of its class."""


class Hello(Message):
    """A rank's first message, which tells the agent whose connection this is."""

    local_rank: int
    stacks_descriptor: int
    """The file that the rank's stacks go to, on STACKS_SIGNAL."""


class ForkServerReady(Message):
    """A fork server's first message, in place of `Hello`. It then sleeps until it gets `Wake`."""

    warning: str | None


class Wake(Message):
    """Tells a fork server to become the node's next torchrun, with these further variables."""

    environment: dict[str, str]


class ImportsDone(Message):
    """The rank has done its imports, and waits for its `Assignment`."""

    store_port: int | None
    """The port of a store that the attempt may use. Only local rank 0 opens one."""


class Heartbeat(Message, gc=False):
    """Says where a rank is. A thread sends it, so it goes on while the main thread is stuck."""

    step: int
    phase: Phase
    still_seconds: float
    """The time since the rank last made progress."""
    busy_seconds: float = 0.0
    """A recent step's time, less its waits for other ranks."""


class JournalEvent(Message):
    """Carries an event to the supervisor, which writes it to the journal."""

    event: (
        ev.Starting
        | ev.Restored
        | ev.Step
        | ev.Suspended
        | ev.Evaluated
        | ev.Norms
        | ev.Traced
        | ev.Checked
        | ev.FaultFired
        | ev.Notice
    )
    seconds_ago: float = 0.0


class StepParts(Message, gc=False):
    """Where this rank's time went in a step. All ranks measure the same steps."""

    step: int
    seconds: float
    """The step's length by the host's clock, saves included."""
    parts: tuple[float, ...]
    """The seconds of each of run/journal/parts.py's `PARTS`, by the device's clock."""
    tokens: int = 0


class Paused(Message):
    """A script's rank has come to the end of a `Tracker.pause`."""

    total_seconds: float
    """The length of all its pauses in this attempt."""


class NotFinite(Message):
    """A script's rank has a NaN or infinite loss, or NaN in its weights, and waits to be ended."""

    step: int
    loss: str


class Rejected(Message):
    """A checkpoint failed verification, and the ranks went on to an older one."""

    step: int
    reason: str


class NeedSlots(Message):
    """Asks the agent for shared memory in which to stage snapshots. It answers with `Slots`."""

    count: int
    bytes: int


class Staging(Message):
    """The rank is about to overwrite this slot, so the snapshot in it is no longer valid."""

    slot: int


class Staged(Message):
    """The slot holds a whole snapshot, which the agent is to send to the buddy, disk or both."""

    slot: int
    step: int
    to_buddy: bool
    to_disk: bool
    seconds: float
    """What it cost: the copy, and the time that training was blocked."""
    bytes: int
    """Its length. If that is more than the slot had, the rank has enlarged the slot's file."""


class Failed(Message):
    """The rank has raised an exception, and waits to be ended."""

    text: str
    cause: Cause | None = None
    """The cause, if the rank knows it. Otherwise the supervisor diagnoses the text."""
    final: bool = False
    """Whether another attempt would fail in the same way."""
    collateral: bool = False
    """Whether the rank only suffers from a fault that began in another."""


class Done(Message):
    """The rank has finished, or has stopped as asked, after this step."""

    step: int
    stopped: bool = False
    """A script says so if it was stopped, since only it knows its last step."""
    skips_last_save: bool = False
    """Whether a script has changed its weights since this step, which has no snapshot."""


class CollectiveCounts(msgspec.Struct, frozen=True, gc=False):
    """A rank's operations in one group, or in one direction with one peer.

    NCCL calls return once they are queued, so the GPU can be far behind the host.
    """

    channel: str
    """The name of the group or direction, which is the same on every member."""
    enqueued: int
    started: int
    completed: int
    waiting: bool
    operation: str
    """The name of the oldest one that is not complete, or else of the last."""
    members: tuple[int, ...] = ()
    """Left out for large groups, whose members are then those that report it."""


class ProbeReply(Message):
    """A rank's answer to `Probe`, from which the watchdog works out who waits for whom."""

    beat: Heartbeat
    traffic: list[CollectiveCounts]
    sequence_mismatch: bool = False
    """Whether its collectives in this step differ from those in the step before."""
    reaches_store: bool = True
    user_buffer_group: tuple[int, ...] = ()
    """The ranks that it reaches through user buffers, whose transfers `traffic` does not show."""


class EvidenceKept(Message):
    """The rank has written its flight recorder's dump, as `KeepEvidence` asked."""


class Stacks(Message):
    """A rank's answer to `SendStacks`."""

    threads: list[ThreadStack]


FromRank = (
    Hello
    | ForkServerReady
    | ImportsDone
    | Heartbeat
    | JournalEvent
    | StepParts
    | Paused
    | NotFinite
    | Rejected
    | NeedSlots
    | Staging
    | Staged
    | Failed
    | Done
    | ProbeReply
    | EvidenceKept
    | Stacks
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
    """The checkpoints to try, newest first, if there is no `memory_step`."""
    faults: list[int]
    """Indexes of the faults that have yet to happen."""
    edits: list[ev.Changed | ev.Skipped]
    evaluated_step: int
    known: ev.Restored | None
    """An earlier attempt's account of the device, so that its peak is measured only once."""
    measure_network: bool = False
    operational: dict[str, Any] = {}
    """Under plain torchrun, where ranks load their own settings: as in `SetOperational`."""
    answers: list[ev.Answer] = []
    """What devices have answered in earlier checks for silent corruption."""
    corrupt_devices: list[tuple[int, str, int]] = []
    """The index, the node and the local rank of each `corrupt` fault that has happened."""

    @classmethod
    def without_saves(cls, ranks: int, device: Device) -> "AttemptConfig":
        """Gives a first attempt that restores and saves nothing, for ranks that are only tried."""
        return cls(
            settings="",
            attempt=1,
            ranks=ranks,
            device=device,
            store=("", 0),
            intervals=Intervals(memory=0, disk=0),
            snapshots=False,
            memory_step=None,
            disk_steps=[],
            faults=[],
            edits=[],
            evaluated_step=0,
            known=None,
        )


class Assignment(Message):
    """Gives a waiting process its rank in an attempt."""

    rank: int
    node: str
    config: AttemptConfig


class Slots(Message):
    """The agent's answer to `NeedSlots`: one file of shared memory for each slot."""

    paths: list[str]
    restored: int | None
    """The slot that holds `AttemptConfig.memory_step`."""
    writing: list[int]
    """Slots that an earlier attempt's save still reads."""
    problem: str | None = None
    """Why there are no slots."""


class Copied(Message):
    """The buddy holds the last snapshot."""


class Written(Message):
    """The write from this slot has ended, well or not."""

    slot: int


class SetIntervals(Message):
    """Changes how many steps pass between snapshots, and between checkpoints."""

    intervals: Intervals


class SetOperational(Message):
    """Gives the ranks the operational settings that now hold, by dotted key."""

    values: dict[str, Any]


class TraceStep(Message):
    """Asks these ranks to trace the next step that they begin."""

    ranks: list[int]


class SendStacks(Message):
    """Asks a rank for its `Stacks`. It goes on as before."""


class Stop(Message):
    """Asks the ranks to save at the next step boundary, and to end there."""

    by_signal: bool = False
    """The agent also sends SIGTERM, since a script that has given no state heeds nothing else."""


class Requested(Message):
    """Asks the ranks to save, or to measure the norms of, some step later than `after`."""

    what: Literal["save", "norms"]
    after: int


class Probe(Message):
    """Asks a rank that may be hung for a `ProbeReply`."""


class KeepEvidence(Message):
    """Asks a rank to write its flight recorder's dump before it is ended."""


ToRank = (
    Assignment
    | Slots
    | Copied
    | Written
    | SetIntervals
    | Stop
    | Requested
    | Probe
    | KeepEvidence
    | SetOperational
    | TraceStep
    | SendStacks
)
