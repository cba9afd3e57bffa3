"""The messages between the supervisor and its agents. `ToAgent` and `FromAgent` list them.

An agent sends `Join`, and is sent `Prepare`, `Configure` and `CheckHealth`. Each attempt is then
`WarmUp` (with `FetchSnapshots`, to resume from memory), `Launch` and `Halt`. `Shutdown` ends it.
"""

import msgspec

from ..run.link import messages as link
from ..run.stack_dump import StackGroup
from ..run.system.processes import ProcessId
from .channel import Address
from .health.findings import GpuSummary, HealthFinding

SECRET = "OUTLAST_SECRET"
"""The environment variable that gives an agent the run's secret, in hexadecimal."""
OWN_NAME = "-"
"""Given in place of a node's name, where one srun starts many agents. Each then asks Slurm."""
KILL_SECONDS = 60.0
"""How long an agent waits for what it has killed to go, and so how long a `Halt` may take."""

SnapshotSetId = tuple[int, int, int]
"""The step, attempt and number of ranks that all the snapshots of one set share."""


class SnapshotKey(msgspec.Struct, frozen=True, order=True, array_like=True):
    """Names one rank's snapshot. Those of different attempts are never mixed, even at one step."""

    step: int
    attempt: int
    ranks: int
    rank: int

    @property
    def set_id(self) -> SnapshotSetId:
        return self.step, self.attempt, self.ranks


class RankExit(msgspec.Struct):
    """How a rank failed by itself, before anyone ended it."""

    rank: int | None
    """None stands for the node's torchrun."""
    failed: link.Failed | None = None
    """The rank's own report, if it made one."""
    exit_code: int | None = None
    out_of_memory: bool = False
    """Whether it died of SIGKILL in an attempt in which the kernel's OOM killer acted."""
    log: str = ""
    """The end of its log, if it made no report. Only `Halted` fills this in."""


class SilentRank(msgspec.Struct):
    """What an agent can see from outside of a rank that did not answer a probe."""

    seconds: float
    """The time since its last heartbeat."""
    state: str
    """The state of its process, as psutil words it, or "gone"."""
    phase: link.Phase


class Program(msgspec.Struct, frozen=True):
    """What the ranks run. An agent replaces any standby that was started for something else."""

    folder: str
    """The folder of frozen code."""
    settings: str
    """As JSON. They decide the ranks' environment."""


class ControlMessage(msgspec.Struct, tag=True, kw_only=True):
    """The base of all these messages.

    A request that needs an answer has an `id`, which the answer repeats. Where a request names no
    other answer, it gets `Acknowledged`.
    """

    id: int = 0


class Acknowledged(ControlMessage):
    """An agent's answer that it has dealt with a request, when it has nothing more to say."""


# Joining and leaving.


class Join(ControlMessage):
    """An agent's first message. The supervisor sends `Prepare` once all nodes have joined."""

    node: str
    agent: ProcessId
    job: str | None = None
    """The Slurm job that it runs in, by which a spare job's agent is known."""


class Prepare(ControlMessage):
    """The supervisor's first message, which gives an agent the run. `Prepared` answers it."""

    settings: str
    """The run's settings, as JSON."""
    script: list[str]
    """The workload's command."""
    previous_agent: ProcessId | None = None
    """The node's last agent, which the new one kills if it is still there."""
    data_files: list[str] = []
    """The node must be able to open these."""
    program: Program | None = None
    """Unless set, the ranks run the agent's own code."""


class Prepared(ControlMessage):
    """An agent's answer to `Prepare`: what its node has, or the `error` that makes it unusable."""

    gpus: int = 0
    free_memory: int = 0
    peer_address: Address = ("", 0)
    """Where other agents send it snapshots, and fetch them."""
    topology_address: str | None = None
    error: str | None = None
    gpu_uuids: list[str] = []


class Configure(ControlMessage):
    """Tells an agent what the supervisor has chosen from all the nodes' `Prepared`."""

    device: link.Device
    standby: bool
    """Whether to keep the next attempt's workers warm."""


class SetSettings(ControlMessage):
    """Gives an agent the settings in force, as JSON, once they have changed. It needs no answer."""

    settings: str


class SigtermReceived(ControlMessage):
    """An agent says that it got SIGTERM. The supervisor echoes this, to show that it will save."""


class Shutdown(ControlMessage):
    """The supervisor's last message: the agent kills its ranks and exits, and saves nothing."""


# An attempt.


class WarmUp(ControlMessage):
    """Tells an active node to get workers ready for an attempt. `WarmedUp` answers it.

    If they fail first, the agent sends `RankFailed` and answers with `Acknowledged`.
    """

    attempt: int
    first_rank: int
    program: Program | None = None


class WarmedUp(ControlMessage):
    """An agent's answer to `WarmUp`, once its workers have done their imports."""

    pids: list[int]
    store: Address
    """A store that the attempt's ranks may meet at. The supervisor picks the first node's."""


class Launch(ControlMessage):
    """Begins an attempt. The supervisor sends it to every node, and wants no answer."""

    config: link.AttemptConfig | None
    """None for a node with no ranks in the attempt."""
    resumed: SnapshotSetId | None
    """The set of snapshots to keep. The agent drops all others."""
    buddy: Address | None
    excluded: bool
    """Whether the node is out of use, so that it need keep no standby."""
    program: Program | None = None
    """What a spare's standby should wait with."""


class Preload(ControlMessage):
    """Has the standby import new code while the old ranks train. `Preloaded` answers it."""

    program: Program


class Preloaded(ControlMessage):
    """An agent's answer to `Preload`."""

    error: str | None = None
    """Why the imports failed, if they did."""


class TellRanks(ControlMessage):
    """Has an agent pass the supervisor's message to all its ranks. It needs no answer."""

    message: link.SetIntervals | link.Stop | link.Requested | link.SetOperational | link.TraceStep


class Heartbeat(ControlMessage):
    """An agent sends this twice a second, to show that it lives and where its ranks are."""

    attempt: int
    """Zero while the node has no ranks."""
    beats: dict[int, link.Heartbeat]
    """The last heartbeat of each rank."""


class RankMessage(ControlMessage):
    """An agent passes on what a rank has said. Of `Staged`, it sends only its first rank's."""

    attempt: int
    rank: int
    message: (
        link.JournalEvent
        | link.StepParts
        | link.Paused
        | link.NotFinite
        | link.Rejected
        | link.Staged
        | link.Done
    )


class RankFailed(ControlMessage):
    """An agent sends this as soon as a rank raises or dies. The supervisor then sends `Halt`."""

    attempt: int
    rank_exit: RankExit


class AgentWarning(ControlMessage):
    """An agent reports trouble that does not stop it, for the supervisor to show and journal."""

    text: str


class InjectFault(ControlMessage):
    """Has an agent cause one of the settings' `faults` on its node. It needs no answer."""

    kind: str
    seconds: float


class Halt(ControlMessage):
    """Ends an attempt: the agent kills its ranks, and stops replicating. `Halted` answers it."""

    drop_unready: bool = False
    """Whether to kill workers that are still importing. Otherwise the next attempt gets them."""


class Halted(ControlMessage):
    """An agent's answer to `Halt`, from which the supervisor finds the cause and the next start."""

    rank_exits: list[RankExit]
    held: list[SnapshotKey]
    """The snapshots in the node's memory, those that it holds as a buddy included."""
    findings: list[HealthFinding]


# Snapshots.


class SetBuddy(ControlMessage):
    """The supervisor sends this when a node's buddy changes in mid-attempt. It needs no answer."""

    buddy: Address | None


class FetchSnapshots(ControlMessage):
    """Has an agent get a verified copy of each of its ranks' snapshots, before a `Launch`.

    It uses its own copy, or else asks the holders in order. `SnapshotsFetched` answers it.
    """

    holders: list[tuple[SnapshotKey, list[Address]]]


class SnapshotsFetched(ControlMessage):
    """An agent's answer to `FetchSnapshots`, which says whether it now has them all."""

    complete: bool


class FlushSnapshots(ControlMessage):
    """Has an agent write these snapshots to disk. It is acknowledged when no write is left."""

    keys: list[SnapshotKey]


class ShardWritten(ControlMessage):
    """An agent sends this after each write, whether a rank or `FlushSnapshots` asked for it.

    The supervisor commits the checkpoint once every rank's shard has been written.
    """

    key: SnapshotKey
    seconds: float
    error: str | None
    copy_is_lost: bool = False
    """The node's copy is damaged or gone, so storage is not at fault and no retry can help."""


# Hangs.


class ProbeRanks(ControlMessage):
    """The supervisor asks where an agent's ranks are when they stall. `ProbeResults` answers it."""


class ProbeResults(ControlMessage):
    """An agent's answer to `ProbeRanks`, by rank."""

    answers: dict[int, link.ProbeReply]
    silent: dict[int, SilentRank]
    storage_answers: bool
    """Whether the run's folder answered this node in time."""


class ReadStacks(ControlMessage):
    """Has an agent read its ranks' stacks, and leave them running. `StacksRead` answers it."""


class StacksRead(ControlMessage):
    """An agent's answer to `ReadStacks`."""

    groups: list[StackGroup]
    unanswered: dict[int, str]
    """The ranks that did not answer, each with the reason."""


class CollectEvidence(ControlMessage):
    """Has an agent save its hung ranks' stacks and flight recorders, before the `Halt`."""

    ask_nccl: bool
    """Whether to save NCCL's own report too, which covers all nodes."""


# Health.


class CheckHealth(ControlMessage):
    """Has an agent check its node, before a launch or in an outage. `HealthReport` answers it."""

    thorough: bool
    """Whether to run DCGM's diagnostics, which take minutes and need idle GPUs."""
    data_files: list[str] = []
    """The node must be able to open these."""


class HealthReport(ControlMessage):
    """An agent's answer to `CheckHealth`. It also sends one unasked when a poll gives anything."""

    findings: list[HealthFinding]
    reading: GpuSummary | None = None
    port_rates: list[float] | None = None
    """The rates of the active compute ports, in Gb/s."""


class ChoosePairTestAddress(ControlMessage):
    """Asks the first node of a pair test where it will listen. `PairTestAddress` answers it."""


class PairTestAddress(ControlMessage):
    """An agent's answer to `ChoosePairTestAddress`."""

    address: Address


class RunPairTest(ControlMessage):
    """Has each of two agents run its half of a test of the fabric. `PairTestResult` answers it."""

    address: Address
    """Where rank 0 of the test listens."""
    rank: int = 0


class PairTestResult(ControlMessage):
    """An agent's answer to `RunPairTest`."""

    passed: bool | None
    """None if the test could not be made."""
    detail: str
    rate: float = 0.0
    """The slowest device's bytes per second, if the test has passed."""


ToAgent = (
    Prepare
    | Configure
    | SetSettings
    | CheckHealth
    | WarmUp
    | Preload
    | FetchSnapshots
    | Launch
    | SetBuddy
    | TellRanks
    | ProbeRanks
    | ReadStacks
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
    | Preloaded
    | SnapshotsFetched
    | Heartbeat
    | RankMessage
    | RankFailed
    | ProbeResults
    | StacksRead
    | Halted
    | ShardWritten
    | PairTestAddress
    | PairTestResult
    | AgentWarning
    | SigtermReceived
    | Acknowledged
)
