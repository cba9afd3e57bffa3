"""What the supervisor and its agents tell each other. A reply repeats its request's `id`."""

import msgspec

from ..run.link import messages as link
from ..run.system.processes import ProcessId
from .channel import Address
from .health.findings import GpuSummary, HealthFinding

SECRET = "OUTLAST_SECRET"
# In place of a node's name, where one command starts the agents of many.
OWN_NAME = "-"
KILL_SECONDS = 60.0


class SnapshotKey(msgspec.Struct, frozen=True, order=True, array_like=True):
    """Names a snapshot. Those of different attempts are never mixed, even at one step."""

    step: int
    attempt: int
    ranks: int
    rank: int

    @property
    def set_id(self) -> tuple[int, int, int]:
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


class SilentRank(msgspec.Struct):
    seconds: float
    state: str
    """The process's, as the kernel has it."""
    phase: link.Phase


class ControlMessage(msgspec.Struct, tag=True, kw_only=True):
    id: int = 0


class Join(ControlMessage):
    node: str
    agent: ProcessId


class Prepare(ControlMessage):
    settings: str
    script: list[str]
    former: ProcessId | None = None
    """The node's last agent, which may still be there."""
    data_files: list[str] = []
    """The node must be able to open these."""


class Prepared(ControlMessage):
    gpus: int = 0
    free_memory: int = 0
    peer_address: Address = ("", 0)
    topology_address: str | None = None
    error: str | None = None
    gpu_uuids: list[str] = []


class Configure(ControlMessage):
    device: link.Device
    standby: bool


class CheckHealth(ControlMessage):
    thorough: bool
    data_files: list[str] = []
    """The node must be able to open these."""


class HealthReport(ControlMessage):
    """The answer to CheckHealth, and also sent unasked."""

    findings: list[HealthFinding]
    reading: GpuSummary | None = None
    port_rates: list[float] | None = None
    """Of the active compute ports, in Gb/s."""


class WarmUp(ControlMessage):
    attempt: int
    first_rank: int


class WarmedUp(ControlMessage):
    pids: list[int]
    store: Address


class FetchSnapshots(ControlMessage):
    """Get a verified copy of each snapshot: the node's own, or from one of these holders."""

    holders: list[tuple[SnapshotKey, list[Address]]]


class SnapshotsFetched(ControlMessage):
    complete: bool


class Launch(ControlMessage):
    """Goes to every node. Those with no ranks in the attempt get no orders."""

    config: link.AttemptConfig | None
    resumed: tuple[int, int, int] | None
    """The set of snapshots to keep. Others are dropped."""
    buddy: Address | None
    excluded: bool


class SetBuddy(ControlMessage):
    buddy: Address | None


class TellRanks(ControlMessage):
    message: link.SetIntervals | link.Stop | link.Requested


class Heartbeat(ControlMessage):
    attempt: int
    beats: dict[int, link.Heartbeat]


class RankMessage(ControlMessage):
    attempt: int
    rank: int
    message: (
        link.JournalEvent | link.Paused | link.NotFinite | link.Rejected | link.Staged | link.Done
    )


class RankFailed(ControlMessage):
    attempt: int
    rank_exit: RankExit


class ProbeRanks(ControlMessage):
    pass


class ProbeResults(ControlMessage):
    answers: dict[int, link.ProbeReply]
    silent: dict[int, SilentRank]
    storage_answers: bool


class CollectEvidence(ControlMessage):
    ask_nccl: bool


class Halt(ControlMessage):
    drop_unready: bool = False
    """Ranks that were never launched are kept for the next attempt, unless they are stuck."""


class Halted(ControlMessage):
    rank_exits: list[RankExit]
    held: list[SnapshotKey]
    findings: list[HealthFinding]


class FlushSnapshots(ControlMessage):
    """Write these snapshots to disk, and answer when no write is left."""

    keys: list[SnapshotKey]


class ShardWritten(ControlMessage):
    key: SnapshotKey
    seconds: float
    error: str | None
    copy_is_lost: bool = False
    """The node's copy is damaged or gone, so storage is not at fault and no retry can help."""


class ChoosePairTestAddress(ControlMessage):
    pass


class PairTestAddress(ControlMessage):
    address: Address


class RunPairTest(ControlMessage):
    """As a reply, where the first node will listen; as a request, one node's half."""

    address: Address
    rank: int = 0


class PairTestResult(ControlMessage):
    passed: bool | None
    detail: str


class InjectFault(ControlMessage):
    kind: str
    seconds: float


class AgentWarning(ControlMessage):
    text: str


class Acknowledged(ControlMessage):
    pass


class SigtermReceived(ControlMessage):
    """The agent got SIGTERM. The supervisor sends it back, to show that it is in charge."""


class Shutdown(ControlMessage):
    pass


ToAgent = (
    Prepare
    | Configure
    | CheckHealth
    | WarmUp
    | FetchSnapshots
    | Launch
    | SetBuddy
    | TellRanks
    | ProbeRanks
    | CollectEvidence
    | Halt
    | FlushSnapshots
    | ChoosePairTestAddress
    | RunPairTest
    | InjectFault
    | SigtermReceived
    | Shutdown
)
FromAgent = (
    Prepared
    | HealthReport
    | WarmedUp
    | SnapshotsFetched
    | Heartbeat
    | RankMessage
    | RankFailed
    | ProbeResults
    | Halted
    | ShardWritten
    | PairTestAddress
    | PairTestResult
    | AgentWarning
    | SigtermReceived
    | Acknowledged
)
