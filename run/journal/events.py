"""The events that a journal can hold. They are stored: see docs/formats.md before changing one.

Some events decide how others are read:

- An `adjusted` event sets operational settings, until a `started` event has another value than its
  `instead_of`.
- A step's settings and samples follow from the first settings and the `changed`, `rewound`,
  `forked` and batch-skipping `incident` events.
- After a `checked` event whose outcome is `failed`, no state may be used that is newer than its
  nodes' last passed check. The `rewound` event that follows has that step as `spoiled_after`.
- `launched` names the folder of `jobs/` that the ranks run. With `on_trial`, what the attempt saves
  is void unless `restarted` follows, whose `values` then replace those of `started`. `staged` names
  the next job's folder.
- A command that steers a stopped run writes its own segment, with `trains: false`. A job that
  cannot start writes only `started` and `ended`.
- Journals of earlier releases have no `starting`, `suspended`, `checked` or `leaving` events.
"""

from typing import Annotated, Any, Literal

import msgspec

from ..settings.commands import without_arguments, without_commands
from ..system.processes import ProcessId
from .causes import Cause
from .parts import COMPUTE, Part

VERSION = 1

# Whatever reports multiply is bounded, so a damaged line is skipped and overflows nothing.
LARGEST = 10**18
Whole = Annotated[int, msgspec.Meta(ge=-LARGEST, le=LARGEST)]
Real = Annotated[float, msgspec.Meta(ge=-LARGEST, le=LARGEST)]

# A queued run has given up its nodes, and waits for a job that will carry it on.
Ending = Literal["finished", "stopped", "failed", "queued"]
Action = Literal["restart", "swap", "shrink", "grow", "replay", "skip_batch", "requeue", "stop"]
# What has made steps slower than the run's best. Once they no longer are, it is `over`.
SlowdownCause = Literal["rank", "compute", "link", "storage", "callbacks", "unknown", "over"]
# What the ranks do before their first step, in order.
StartPhase = Literal["data", "context", "communicators", "building", "compiling", "restoring"]


class Event(msgspec.Struct, tag_field="event", kw_only=True):
    """One line of the journal. Its tag is stored in the field `event`."""

    t: Real = 0.0
    """Unix time by the supervisor's clock, which is steady within a segment."""


class Started(Event, tag="started"):
    """A supervisor or a command has taken charge of the run. It is each segment's first line."""

    version: int
    cuts: dict[int, int]
    """Bytes that count in each earlier segment. Whatever follows them is void."""
    supervisor: ProcessId
    settings: dict[str, Any]
    """The run's settings, without those that hold commands."""
    data: str
    """The data's fingerprint."""
    script: list[str]
    """The user's own script, if that is what runs, less its arguments."""
    job: str | None = None
    """The scheduler's id for the allocation."""
    queued_since: float | None = None
    """When that job became eligible to run, in Unix time."""
    trains: bool = True
    """False for the short segment of a command that rewinds, changes or forks a stopped run."""
    copied: bool = False
    """Whether the earlier segments were written in another folder, which still has its own."""
    software: dict[str, str] = {}
    """Versions, and hashes of the code, as the supervisor has them."""

    def __post_init__(self) -> None:
        """Drops what may hold a secret. It also runs on lines that are read, which may be old."""
        self.settings = without_commands(self.settings)
        self.script = without_arguments(self.script)


class NodeJoined(Event, tag="node_joined"):
    """A node's agent has connected to the supervisor."""

    node: str
    agent: ProcessId
    address: tuple[str, int] | None = None
    """Where the agent listens for its buddies."""


class NodeExcluded(Event, tag="node_excluded"):
    """A node has been taken out of use."""

    node: str
    reason: str


class NodeReadmitted(Event, tag="node_readmitted"):
    """A node that was excluded may be used again."""

    node: str
    reason: str


class NodeReleased(Event, tag="node_released"):
    """A node is no longer the run's, nor paid for. It may join again, in a spare job."""

    node: str
    reason: str


class SpareJobSubmitted(Event, tag="spare_job_submitted"):
    """A job has been queued for one more node."""

    job: str


class SpareJobStarted(Event, tag="spare_job_started"):
    """A spare job has its node, which is paid for from now. It joins once it passes its checks."""

    job: str
    node: str


class SpareJobEnded(Event, tag="spare_job_ended"):
    """A spare job has left the queue, or was cancelled. All of them end with their supervisor."""

    job: str
    reason: str


class SpareJobsRefused(Event, tag="spare_jobs_refused"):
    """No spare job can be had, unless a later one is submitted after all."""

    reason: str


class MoveQueued(Event, tag="move_queued"):
    """A full-size job has been queued, to take over a run that is short of nodes."""

    job: str
    wait_limit: float | None = None
    """Set if the run gives up its nodes first: the seconds until it settles for a smaller job."""


class MoveWithdrawn(Event, tag="move_withdrawn"):
    """The run stays in its job, and the full-size one is gone."""

    job: str
    reason: str


class NodeHealth(Event, tag="node_health"):
    """The GPUs' readings were sampled, by node. It is written seldom, since it is large."""

    readings: dict[str, dict[str, float | None]]


class Launched(Event, tag="launched"):
    """An attempt's ranks have been started."""

    attempt: int
    ranks: Whole
    pids: dict[str, list[int]]
    """The ranks of each active node, in rank order."""
    layout: str
    last_step: int | None = None
    """Where the run ends, with the changes so far. A script's is not known."""
    submission: int | None = None
    """The folder in `jobs/` that has the ranks' code. Earlier releases did not say."""
    on_trial: bool = False
    """That code has yet to make a step. The attempt is void unless `Restarted` follows."""
    step_tokens: list[tuple[Whole, Whole]] = []
    """The tokens per step, each after the step from which it holds."""


class Starting(Event, tag="starting"):
    """The ranks have begun to set up, or have ended a phase of it. The last one counts."""

    attempt: int
    seconds: dict[StartPhase, Real]
    """What each phase so far has taken, until the slowest rank had ended it."""


class Restored(Event, tag="restored"):
    """The ranks hold the state after `step`. Steps beyond it are undone."""

    attempt: int
    step: Whole
    source: Literal["start", "memory", "disk", "script"]
    device: str
    kernels: str
    peak_flops: float
    """The peak FLOP/s of one rank."""
    peak_source: str
    flops_per_token: Real
    tokens_per_step: Whole
    software: dict[str, str] = {}
    """Versions, and the hash of Outlast's code, as rank 0 has them."""
    reports_suspensions: bool = False
    """False in earlier releases, whose steps' timings include any suspension."""


class Step(Event, tag="step"):
    """An optimizer step is complete. After a restart, the same step may be written again."""

    attempt: int
    step: Whole
    loss: float | None
    seconds: float
    """Since the step before, by a rank's clock, less saves, evaluation and suspension."""
    grad_norm: float | None = None
    lr: float | None = None
    data_seconds: float = 0.0
    """The longest that any rank waited for data, which is part of `seconds`."""
    save_seconds: float = 0.0
    """The longest that any rank was blocked on saves and snapshots since the step before."""
    memory_bytes: int = 0
    """The most device memory that any rank has used, or 0 if that is not known."""
    snapshot: bool = False
    """Whether a memory snapshot of this step was begun."""
    tokens: Whole | None = None
    """Set where a change of batch has made it differ from `Restored.tokens_per_step`."""
    metrics: dict[str, float | None] = {}
    """What callbacks or a script recorded, by name. None stands for NaN or infinity."""


class Slowest(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The rank that stands out in one part of a step."""

    rank: Whole
    seconds: Real
    usual: Real
    """The median of the ranks in its pipeline stage."""


class Breakdown(Event, tag="breakdown"):
    """Where the time went in the steps that were measured since the last such event, as means."""

    attempt: int
    step: Whole
    """The last of them."""
    steps: Annotated[int, msgspec.Meta(ge=1, le=LARGEST)]
    seconds: Annotated[float, msgspec.Meta(ge=1e-9, le=LARGEST)]
    """A step's length, saves included. It comes from the hosts' clocks, not from the parts."""
    stages: dict[Part, list[Real]]
    """Each part's seconds in each pipeline stage. A part that took no time is left out."""
    slowest: dict[Part, Slowest] = {}
    """For a rank's own work, the rank furthest above its stage's median. For traffic, the rank
    that waited longest in the group that `transfer` is of."""
    transfer: dict[Part, Real] = {}
    """The shortest wait of any member, in the group where that is longest. A late member does
    not lengthen it, and a slow link does."""
    tokens: Whole = 0
    """The tokens in each of the steps."""
    slow_links: dict[Part, Whole] = {}
    """The one member of `transfer`'s group whose groups of other kinds are slow too, if any."""

    def __post_init__(self) -> None:
        if len({len(each) for each in self.stages.values()}) > 1 or not all(self.stages.values()):
            raise ValueError("every part needs a time for each stage")

    @property
    def by_stage(self) -> list[dict[Part, float]]:
        rows = zip(*self.stages.values(), strict=True)
        return [dict(zip(self.stages, row, strict=True)) for row in rows]

    @property
    def slowest_stage(self) -> int:
        """The stage that computes longest, and so sets the pipeline's pace."""
        work = [sum(stage.get(part, 0.0) for part in COMPUTE) for stage in self.by_stage]
        return work.index(max(work)) if work else 0

    @property
    def parts(self) -> dict[Part, float]:
        """The slowest stage's seconds, which are what `outlast plan` predicts."""
        stage = self.slowest_stage
        return {part: seconds[stage] for part, seconds in self.stages.items()}


class StepTimes(msgspec.Struct, frozen=True):
    """A typical step's seconds, and the longest that any rank spends on each kind of work."""

    seconds: Real
    storage: Real
    """Waits for data and saves."""
    compute: Real = 0.0
    callbacks: Real = 0.0
    transfer: dict[Part, Real] = {}
    """As in `Breakdown`."""
    stage_compute: list[Real] = []
    """The median of `compute` among each pipeline stage's ranks."""


class BestSteps(Event, tag="best_steps"):
    """Steps have been faster than any before that did the same work."""

    work: str
    """A digest of the settings, the code, the batch and the number of ranks."""
    times: StepTimes


class Slowdown(Event, tag="slowdown"):
    """Steps have stayed slower than the run's best, or more has been learned of why."""

    step: Whole
    seconds: Real
    best_seconds: Real
    cause: SlowdownCause
    node: str | None = None
    """The node that is singled out."""
    evidence: list[str] = []


class Suspended(Event, tag="suspended"):
    """A rank, or the whole job, has just resumed after not running for this long."""

    seconds: Real


class Evaluated(Event, tag="evaluated"):
    """The validation loss of each source was measured after `step`."""

    step: Whole
    losses: dict[str, float]
    seconds: float
    conditions: dict[str, str] = {}
    """Which text each loss was measured on, and how. Two losses compare only if these are equal."""


class Scored(Event, tag="scored"):
    """Someone has scored the checkpoint of `step`, as a milestone's job does."""

    step: Whole
    scores: dict[str, Real]
    by: str = ""


class Norms(Event, tag="norms"):
    """Each weight's and gradient's Euclidean norm was measured. Gradients are before clipping."""

    step: Whole
    weights: dict[str, float]
    gradients: dict[str, float]


class Traced(Event, tag="traced"):
    """A rank has traced a step with torch's profiler, and written the trace unless `error`."""

    step: Whole
    rank: int
    error: str = ""


class Answer(msgspec.Struct, frozen=True, array_like=True):
    """What one device made of one piece of work, in a check for silent corruption."""

    question: str
    """A hash of all that decides the result: the work, the software and the kind of device."""
    fingerprint: int
    node: str
    local_rank: int


class Checked(Event, tag="checked"):
    """The devices have been checked for silent corruption, with the state after `step`."""

    attempt: int
    step: Whole
    trigger: Literal["start", "interval", "spike", "end", "known_answer"]
    """A `spike` is in the step after `step`, which has not been applied yet."""
    outcome: Literal["passed", "doubtful", "failed", "undecided"]
    """Only `passed` vouches for the active nodes. After `doubtful` too, training goes on."""
    seconds: Real
    nodes: list[str] = []
    """The culprits if it `failed`, which need not be active, and otherwise the suspects."""
    rank: int | None = None
    """The first rank that runs on a device of theirs that erred."""
    evidence: list[str] = []
    by_peers: bool = True
    """False if some device could be compared only with its own answers."""
    answers: list[Answer] | None = None
    """The answers that vote in later attempts, if they have changed."""


class Saved(Event, tag="saved"):
    """A checkpoint has been committed to disk."""

    step: Whole
    bytes: int
    seconds: float
    """The longest write, and the commit. Training went on meanwhile."""


class Incident(Event, tag="incident"):
    """An attempt was interrupted. It says why, who was blamed, and what was done about it."""

    attempt: int
    step: Whole | None
    """The step that was under way. None for a script that has reported no step."""
    noticed: float
    """When the supervisor first saw it, by the same clock as `t`."""
    cause: Cause
    rank: int | None
    suspect: str | None
    """The node that it points to, excluded or not."""
    nodes: list[str]
    """The nodes that were excluded for it."""
    action: Action
    evidence: list[str]
    advice: str
    collateral: list[int] = []
    """Ranks that failed or waited only because of the culprit."""
    planned: bool = False
    """A swap, growth or change of job at a step boundary, which is no failure."""
    rehearsed: bool = False
    """The `faults` setting injected it."""
    killed_saving: bool = False
    """A script that was asked to save and stop ran out of time, and was killed."""
    testing_seconds: Real = 0.0
    """The time before `t` that went to testing nodes and links, or waiting for them to recover."""


class Leaving(Event, tag="leaving"):
    """The job is about to end. If no `Ended` follows, it was killed before the run had saved."""

    cause: Cause


class FaultFired(Event, tag="fault_fired"):
    """A fault from the `faults` setting was injected. It will not be injected again."""

    index: int
    """Its position in the `faults` setting."""
    fault: dict[str, Any]
    device: tuple[str, int] | None = None
    """The node and the local rank that a `corrupt` fault stays with."""


class Notice(Event, tag="notice"):
    """Something happened that people should know of. Its text is not meant for code."""

    level: Literal["info", "warning"]
    text: str
    node: str | None = None


class Changed(Event, tag="changed"):
    """From `step` on, these dotted settings have these values."""

    step: Whole
    values: dict[str, Any]
    data: str = ""
    """The fingerprint of the new blend, if there is one."""
    by: str = ""
    request: str = ""
    dropped: dict[str, str] = {}
    """The shards that are no longer read from `step` on: the prefix of each, by its identity."""
    last_step: Whole | None = None
    """Where the run now ends, if its length is in tokens."""


class Adjusted(Event, tag="adjusted"):
    """From now on, these operational settings have these values. They do not alter training."""

    step: Whole
    """The last step that had been made. A rewind beyond it leaves the values in force."""
    values: dict[str, Any]
    instead_of: dict[str, Any]
    """What the run's own settings have for each key. A start that has another value overrides."""
    by: str = ""
    request: str = ""


class Restarted(Event, tag="restarted"):
    """New code and settings have made their first step, and are the run's from now on."""

    submission: int
    """Their folder in `jobs/`."""
    step: Whole
    """The last step that the old ones made."""
    values: dict[str, Any]
    """The dotted settings that differ."""
    software: dict[str, str]
    """The hashes of the new code."""
    by: str = ""
    request: str = ""


class Staged(Event, tag="staged"):
    """The run's next job is to run this folder in `jobs/`."""

    submission: int
    by: str = ""


class Skipped(Event, tag="skipped"):
    """The samples that these steps would have had until now are never trained on."""

    first_step: int
    last_step: int


class Rewound(Event, tag="rewound"):
    """Steps beyond `step` are discarded, and so is all that attempts up to this one hold."""

    step: Whole
    attempt: int
    skip: Skipped | None = None
    by: str = ""
    request: str = ""
    spoiled_after: Whole | None = None
    """Set if nobody asked for it: a device may have spoiled the steps after this one."""


class Forked(Event, tag="forked"):
    """The run begins after `step` of another, whose changes and skips it takes over."""

    source: str
    step: Whole
    edits: list[Changed | Skipped] = msgspec.field(name="turns")
    unchecked: dict[str, tuple[Whole, Whole]] = {}
    """By node, the first and the last of the source's steps that no check of that node covered."""
    unchecked_by_peers: dict[str, tuple[Whole, Whole]] = {}
    """The same, counting only the checks that were `by_peers`."""


class Answered(Event, tag="answered"):
    """A request was granted or refused."""

    request: str
    by: str
    granted: bool
    text: str


class Ended(Event, tag="ended"):
    """The run has finished, stopped, failed or been queued. A writer that dies leaves none."""

    state: Ending
    reason: str
    """For people to read. Code asks the other fields."""
    bad_input: bool = False
    """It failed on its settings or data."""
    outages: list[str] = []
    """The health checks that an outage was failing, which the next job may meet on one node."""
    asked: bool | None = None
    """A person asked for this stop. Make such an event with `as_asked`. It never stays None."""

    def __post_init__(self) -> None:
        if self.asked is None:  # journals without the field said so in the reason's first words
            self.asked = self.state == "stopped" and self.reason.startswith("as asked")

    @classmethod
    def as_asked(cls, detail: str = "") -> "Ended":
        """Gives the end of a run that a person stopped. `detail` continues the reason."""
        return cls("stopped", f"as asked{detail}", asked=True)


AnyEvent = (
    Started
    | NodeJoined
    | NodeExcluded
    | NodeReadmitted
    | NodeReleased
    | SpareJobSubmitted
    | SpareJobStarted
    | SpareJobEnded
    | SpareJobsRefused
    | MoveQueued
    | MoveWithdrawn
    | NodeHealth
    | Launched
    | Starting
    | Restored
    | Step
    | Breakdown
    | BestSteps
    | Slowdown
    | Suspended
    | Evaluated
    | Scored
    | Norms
    | Traced
    | Checked
    | Saved
    | Incident
    | Leaving
    | FaultFired
    | Notice
    | Changed
    | Adjusted
    | Restarted
    | Staged
    | Rewound
    | Forked
    | Answered
    | Ended
)
