"""What the supervisor and its agents tell each other. A reply repeats its request's `id`."""

import msgspec

from ..run.link import messages as link
from ..run.system.processes import ProcessId
from .channel import Address
from .health.findings import Finding, Reading

SECRET = "OUTLAST_SECRET"
# In place of a node's name, where one command starts the agents of many.
OWN_NAME = "-"


class Key(msgspec.Struct, frozen=True, order=True, array_like=True):
    """Names a snapshot. Those of different attempts are never mixed, even at one step."""

    step: int
    attempt: int
    ranks: int
    rank: int

    @property
    def set(self) -> tuple[int, int, int]:
        return self.step, self.attempt, self.ranks


class RankExit(msgspec.Struct):
    """How a rank failed by itself, before anyone ended it."""

    rank: int | None
    """None for the node's torchrun."""
    failed: link.Failed | None = None
    exit_code: int | None = None
    out_of_memory: bool = False
    log: str = ""
    """The end of its log, if it died without a word."""


class Silence(msgspec.Struct):
    seconds: float
    state: str
    """The process's, as the kernel has it."""
    phase: link.Phase


class Message(msgspec.Struct, tag=True, kw_only=True):
    id: int = 0


class Join(Message):
    node: str
    agent: ProcessId


class Prepare(Message):
    settings: str
    script: list[str]
    former: ProcessId | None = None
    """The node's last agent, which may still be there."""
    data_files: list[str] = []
    """The node must be able to open these."""


class Prepared(Message):
    gpus: int = 0
    free_memory: int = 0
    peer_address: Address = ("", 0)
    topology_address: str | None = None
    error: str | None = None
    gpu_uuids: list[str] = []


class Configure(Message):
    device: link.Device
    standby: bool


class Check(Message):
    thorough: bool
    data_files: list[str] = []
    """The node must be able to open these."""


class Findings(Message):
    """The answer to Check, and also sent unasked."""

    findings: list[Finding]
    reading: Reading | None = None
    port_rates: list[float] | None = None
    """Of the active compute ports, in Gb/s."""


class WarmUp(Message):
    attempt: int
    first_rank: int


class Warmed(Message):
    pids: list[int]
    store: Address


class Fetch(Message):
    """Get a verified copy of each snapshot: the node's own, or from one of these holders."""

    holders: list[tuple[Key, list[Address]]]


class Fetched(Message):
    complete: bool


class Launch(Message):
    """Goes to every node. Those with no ranks in the attempt get no orders."""

    config: link.AttemptConfig | None
    resumed: tuple[int, int, int] | None
    """The set of snapshots to keep. Others are dropped."""
    buddy: Address | None
    excluded: bool


class Pair(Message):
    buddy: Address | None


class TellRanks(Message):
    message: link.SetIntervals | link.Stop | link.Requested


class Heartbeat(Message):
    attempt: int
    beats: dict[int, link.Heartbeat]


class RankSaid(Message):
    attempt: int
    rank: int
    message: (
        link.JournalEvent | link.Paused | link.NotFinite | link.Rejected | link.Staged | link.Done
    )


class RankFailed(Message):
    attempt: int
    rank_exit: RankExit


class Probe(Message):
    pass


class Probes(Message):
    answers: dict[int, link.ProbeReply]
    silent: dict[int, Silence]
    storage_answers: bool


class KeepEvidence(Message):
    ask_nccl: bool


class Halt(Message):
    drop_unready: bool = False
    """Ranks that were never launched are kept for the next attempt, unless they are stuck."""


class Halted(Message):
    rank_exits: list[RankExit]
    held: list[Key]
    findings: list[Finding]


class Flush(Message):
    """Write these snapshots to disk, and answer when no write is left."""

    keys: list[Key]


class ShardWritten(Message):
    key: Key
    seconds: float
    error: str | None
    copy_is_lost: bool = False
    """The node's copy is damaged or gone, so storage is not at fault and no retry can help."""


class OfferPairTest(Message):
    pass


class PairTest(Message):
    """As a reply, where the first node will listen; as a request, one node's half."""

    address: Address
    rank: int = 0


class PairTested(Message):
    passed: bool | None
    detail: str


class Rehearse(Message):
    kind: str
    seconds: float


class Warn(Message):
    text: str


class Acknowledged(Message):
    pass


class Terminated(Message):
    """The agent got SIGTERM. The supervisor sends it back, to show that it is in charge."""


class Dismiss(Message):
    pass


ToAgent = (
    Prepare
    | Configure
    | Check
    | WarmUp
    | Fetch
    | Launch
    | Pair
    | TellRanks
    | Probe
    | KeepEvidence
    | Halt
    | Flush
    | OfferPairTest
    | PairTest
    | Rehearse
    | Terminated
    | Dismiss
)
FromAgent = (
    Prepared
    | Findings
    | Warmed
    | Fetched
    | Heartbeat
    | RankSaid
    | RankFailed
    | Probes
    | Halted
    | ShardWritten
    | PairTest
    | PairTested
    | Warn
    | Terminated
    | Acknowledged
)
