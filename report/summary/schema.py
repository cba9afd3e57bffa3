"""The JSON that `outlast report` and `outlast simulate` print. docs/metrics.md defines each key.

Scripts read it, so keys may be added but not renamed. Some groups of keys have a type of their
own, and `Report` inherits them.
"""

from typing import Any, Literal, TypedDict

from ...run.journal.causes import Cause
from ...run.journal.events import Action, Ending, SlowdownCause
from ...run.journal.parts import Part
from ..ledger.evaluations import Conditions, Curves
from ..ledger.starts import Phase
from ..ledger.time_account import Category

VERSION = 1


class MfuFields(TypedDict):
    """Model FLOPs utilisation, by each convention. All are None if the FLOPs are not known."""

    mfu: float | None
    mfu_end_to_end: float | None
    mfu_full_attention: float | None
    hfu: float | None
    mfu_convention: str | None


class Amounts(TypedDict):
    """GPU-hours or dollars."""

    paid: float
    productive: float
    lost: float


class CostFields(TypedDict):
    """What was paid for, and how much of it was used."""

    paid_share: float | None
    gpu_hours: Amounts
    price: float | None
    dollars: Amounts | None


class MttfFields(TypedDict):
    """A mean time to failure and its interval, in seconds. With no failure, only `low` is known."""

    estimate: float | None
    low: float
    high: float | None


class MeasuredMttf(MttfFields):
    """The run's own mean time to failure."""

    confidence: float


class ProjectedMttf(MttfFields):
    """What the mean time to failure would be on this many GPUs."""

    gpus: int


class FailureRate(TypedDict):
    """A count of failures, and its rate over the time that the nodes were active."""

    failures: int
    per_1000_node_days: float | None


class FailureRates(FailureRate):
    """The rate of all failures, and of each cause's and each node's."""

    node_days: float
    by_cause: dict[str, FailureRate]
    by_node: dict[str, FailureRate]


class ReliabilityFields(TypedDict):
    """How often the run failed."""

    mttf_seconds: MeasuredMttf
    failure_rates: FailureRates
    projected_mttf_seconds: list[ProjectedMttf]


class IncidentFields(TypedDict):
    """An `Incident` from the journal, and what it cost."""

    cause: Cause
    nodes: list[str]
    rank: int | None
    step: int | None
    action: Action
    evidence: list[str]
    suspect: str | None
    collateral: list[int]
    advice: str
    attempt: int
    planned: bool
    rehearsed: bool
    killed_saving: bool
    noticed_at: float
    steps_lost: int | None
    downtime_seconds: float
    undetected_seconds: float
    recomputed_seconds: float | None


class StartFields(TypedDict):
    """An `AttemptStart`."""

    attempt: int | None
    after: Cause | None
    source: str | None
    seconds: float
    phases: dict[Phase, float | None] | None
    stopped_in: Phase | None


class MismatchFields(TypedDict):
    """A `LossMismatch`."""

    step: int
    loss: float
    loss_again: float


class RecoveryFields(TypedDict):
    """A `RecoveryCheck`."""

    attempt: int
    step: int
    source: str
    steps_compared: int
    tolerance: float | None
    largest_difference: float | None
    mismatch: MismatchFields | None


class RecoveredLossFields(TypedDict):
    """Whether steps that were done again gave the same losses."""

    verdict: Literal["passed", "failed"] | None
    recoveries: list[RecoveryFields]


class ForkFields(TypedDict):
    """Where the run was forked from."""

    step: int
    made_at: float
    source: str
    turns: list[dict[str, Any]]
    """The changes and skips that it took over, as the journal has them."""


class RewindFields(TypedDict):
    """A rewind, and what it threw away."""

    step: int
    made_at: float
    skipped: list[int] | None
    steps_discarded: int
    discarded_seconds: float
    by: str


class ChangeFields(TypedDict):
    """A change of settings."""

    step: int
    made_at: float
    values: dict[str, Any]
    by: str


class ScheduleChangeFields(ChangeFields):
    """A change that holds from `step` on."""

    dropped: list[str]
    """The prefixes of the shards that it stops reading."""


class RestartFields(ChangeFields):
    """A restart with new code and settings, after `step`."""

    software: dict[str, str]


class SteeringFields(TypedDict):
    """What people did to the run."""

    forked_from: ForkFields | None
    rewinds: list[RewindFields]
    changes: list[ScheduleChangeFields]
    restarts: list[RestartFields]


class Advice(TypedDict):
    """The remedy for the run's largest loss of goodput."""

    loss: Category | Literal["shrinking"]
    share: float
    """That loss as a share of the wall time, which is the most that the remedy could gain."""
    text: str


class SlowRank(TypedDict):
    """The rank that takes longest over one part of its own work, and its stage's median."""

    part: Part
    rank: int
    node: str | None
    seconds: float
    usual_seconds: float


class SlowGroup(TypedDict):
    """A group whose members all wait for at least `seconds`, and its stage's median wait."""

    part: Part
    ranks: list[int]
    seconds: float
    usual_seconds: float
    rank: int | None
    """The only member whose other groups are slow too."""
    node: str | None


class SpeedAdvice(TypedDict):
    """The remedy for the part of a step that is furthest above the plan."""

    part: Part
    seconds: float
    share: float
    """Those seconds as a share of the step."""
    text: str


class BreakdownFields(TypedDict):
    """Where the time of the latest steps went. `parts` and `predicted` are the slowest stage's."""

    attempt: int
    step: int
    steps: int
    step_seconds: float
    slowest_stage: int
    parts: dict[Part, float]
    unaccounted_seconds: float
    predicted: dict[Part, float] | None
    has_user_buffers: bool
    stages: list[dict[Part, float]]
    slowest_ranks: list[SlowRank]
    slowest_groups: list[SlowGroup]
    advice: SpeedAdvice | None


class SlowdownFields(TypedDict):
    """What was found when steps stayed slower than the run's best, or ceased to."""

    step: int
    step_seconds: float
    best_step_seconds: float
    cause: SlowdownCause
    node: str | None
    evidence: list[str]


class Report(MfuFields, CostFields, ReliabilityFields, SteeringFields):
    """All the figures of one run."""

    version: int
    state: Ending | Literal["unfinished"]
    steps: int | None
    tokens: int | None
    loss: float | None
    grad_norm: float | None
    lr: float | None
    validation: Curves
    validation_conditions: Conditions
    scores: Curves
    wall_seconds: float
    seconds: dict[Category, float]
    stopped_seconds: float
    ettr: float | None
    ettr_without_queue: float | None
    ettr_with_discarded: float | None
    ettr_is_upper_bound: bool
    goodput: float | None
    goodput_is_estimated: bool
    shrinking_seconds: float
    step_seconds: float | None
    tokens_per_second: float | None
    flops_per_token: float | None
    peak_flops: float | None
    peak_source: str | None
    ranks: int
    device: str | None
    devices: list[str]
    kernels: str | None
    software: dict[str, str]
    incidents: list[IncidentFields]
    slowdowns: list[SlowdownFields]
    starts: list[StartFields]
    recovered_losses: RecoveredLossFields
    breakdown: BreakdownFields | None
    advice: Advice | None


class StepFields(TypedDict):
    """One line of `outlast report --steps`."""

    step: int
    loss: float | None
    grad_norm: float | None
    lr: float | None
    seconds: float
    ended_at: float
    attempt: int
    tokens_per_second: float | None
    mfu: float | None
    device: str | None
    metrics: dict[str, float | None]


class PolicyResult(TypedDict):
    """How a simulated run fared under one policy."""

    policy: str
    spares: int
    memory_every_steps: int
    disk_every_steps: int
    ettr: float
    paid_share: float
    goodput: float
    value: float
    """The tokens kept, over those that all the GPU-hours paid for would make with nothing lost."""
    jobs: int


class SimulationReport(Report):
    """The report of a run that was simulated as configured, and how other policies compare."""

    assumptions: dict[str, Any]
    policies: list[PolicyResult]
    recommendations: list[str]
