"""Every setting, with its type, default and meaning. Rules between settings are in rules.py."""

from typing import Any, Literal, Self

from pydantic import Field, field_serializer, model_validator

from ..families import BUILT_IN, ModelSpec
from .callbacks import CallbackEntry
from .data import Data
from .family import Family
from .fields import (
    AbsolutePath,
    Amount,
    Auto,
    Count,
    Fraction,
    Positive,
    PositiveAmount,
    Ratio,
    Section,
)
from .health import Health
from .length import BatchRamp, BatchSize, TokenCount, batch_sizes
from .publishing import Prometheus, Wandb
from .slurm import Slurm


class Run(Section):
    """Where a run lives, and its seed."""

    dir: AbsolutePath = Field("runs/run", validate_default=True)
    """The run's folder. Unless set, `runs/` and the name of the recipe or file."""
    seed: Count = Field(1, lt=2**31)
    """Decides the initial weights and the sample order, whatever the layout."""


class RopeScaling(Section):
    """Llama 3.1's scaling of RoPE's frequencies, for long contexts."""

    factor: PositiveAmount = 8.0
    """How far Llama 3.1's scaling stretches the low frequencies."""
    low_freq_factor: PositiveAmount = 1.0
    """Wavelengths above `original_seq_len` over this are stretched in full."""
    high_freq_factor: PositiveAmount = 4.0
    """Wavelengths below `original_seq_len` over this are left alone."""
    original_seq_len: Positive = 8192
    """The sequence length that the model was first trained at."""


class Model(Section):
    """The model's family and shape, and where its initial weights come from."""

    family: Family = "llama"
    """`llama`, `qwen3`, or your own spec as `path/file.py:Class` or `package.module:Class`."""
    layers: Positive = 4
    """Transformer layers."""
    hidden: Positive = 64
    """Width of the residual stream."""
    ffn: Positive = 192
    """Width of each of SwiGLU's two projections."""
    heads: Positive = 4
    """Query heads."""
    kv_heads: Positive = 2
    """Key and value heads."""
    head_dim: Positive | None = None
    """Width of each head. Unless set, `hidden` over `heads`."""
    qk_norm: bool | None = None
    """Normalises each head's query and key, as Qwen3 does. Unless set, the family decides."""
    vocab: Positive = 264
    """Rows of the embedding: at least the tokenizer's vocabulary."""
    tied_embeddings: bool = False
    """Whether the output layer shares the embedding's weights."""
    rope_theta: PositiveAmount = 500_000.0
    """RoPE's base."""
    rope_scaling: RopeScaling | None = None
    """Llama 3.1's RoPE scaling."""
    norm_eps: PositiveAmount = 1e-5
    """RMSNorm's epsilon."""
    init_std: PositiveAmount = 0.02
    """Standard deviation of initial weights; divided by √(2 · layers) for residual outputs."""
    init_from: str | None = None
    """Weights to start from: a checkpoint, a Hugging Face folder or name, or torch_dist."""

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden // self.heads

    @property
    def spec(self) -> ModelSpec:
        """The family's spec. The built-in ones differ only by QK-norm, so `qk_norm` picks one."""
        if not isinstance(self.family, str):
            return self.family
        if self.qk_norm is None:
            return BUILT_IN[self.family]
        return BUILT_IN["qwen3" if self.qk_norm else "llama"]


class Train(Section):
    """The length of the run, its batches, and how each step is computed."""

    steps: Positive = 100
    """The step at which the run is finished."""
    tokens: TokenCount | None = None
    """The run's length in tokens, such as `15e12` or `15T`, in place of `train.steps`."""
    seq_len: Positive = 64
    """Tokens per sequence."""
    global_batch: Positive = 8
    """Sequences per step, over all ranks."""
    batch_ramp: BatchRamp = ()
    """Smaller batches that come before `train.global_batch`, in order."""
    micro_batch: Positive = 1
    """Sequences per forward pass. Accumulation makes up the rest."""
    precision: Literal["fp32", "bf16", "fp8"] = "bf16"
    """Precision of weights and activations. Master weights and Adam's moments stay in fp32."""
    gradient_precision: Literal["fp32", "bf16"] = "fp32"
    """Precision of the gradients' sums. `bf16` halves their memory and traffic."""
    device: Literal["auto", "cuda", "cpu"] = "auto"
    """`auto` uses GPUs when there is one for every rank, and otherwise the CPU."""
    kernels: Literal["auto", "transformer_engine", "torch"] = "auto"
    """`auto` uses Transformer Engine on GPUs where it is installed, except in fp32."""
    norm_kernels: Literal["transformer_engine", "cudnn"] = "transformer_engine"
    """Whose RMSNorm Transformer Engine runs. Under fp8, the forward pass always has cuDNN's."""
    deterministic: bool = False
    """Makes GPU runs repeat bit for bit, more slowly. CPU runs always do."""
    recompute: Literal["none", "selective", "full"] = "none"
    """What the backward pass recomputes: `selective` (attention and the MLP) or `full` layers."""
    mask_documents: bool = False
    """Keeps attention inside each document, as Llama 3 does."""
    z_loss: Amount = 0.0
    """Weight of the squared log-partition penalty. The reported loss leaves it out."""
    gc_every_steps: Positive = 100
    """Python's garbage collector runs only this often, on all ranks at once."""
    callbacks: tuple[CallbackEntry, ...] = ()
    """Your own classes, which record metrics, add to the loss and keep state."""

    @model_validator(mode="before")
    @classmethod
    def _one_length(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if given.get("steps") is not None and given.get("tokens") is not None:
            raise ValueError("should have steps or tokens, not both")
        return {key: value for key, value in given.items() if (key, value) != ("steps", None)}

    @model_validator(mode="after")
    def _count_steps(self) -> Self:
        if self.tokens is None:
            return self
        return self.model_copy(update={"steps": self.batch_sizes()[-1].last_step})

    @field_serializer("steps")
    def _steps_if_given(self, steps: int) -> int | None:
        """Leaves out steps that follow from `tokens`, so that an edit cannot make them stale."""
        return None if self.tokens else steps

    def batch_sizes(self, first_step: int = 1, tokens_before: int = 0) -> list[BatchSize]:
        """Gives each batch size from a step to the run's end, were nothing to be changed."""
        return batch_sizes(
            self.batch_ramp,
            self.global_batch,
            self.seq_len,
            steps=self.steps,
            tokens=self.tokens,
            first_step=first_step,
            tokens_before=tokens_before,
        )


class Optimizer(Section):
    """AdamW, and its learning rate's schedule."""

    lr: PositiveAmount = 3e-4
    """Peak learning rate."""
    final_lr_fraction: Amount = Field(0.1, le=1)
    """The learning rate at the schedule's end, as a share of the peak."""
    schedule: Literal["cosine", "wsd"] = "cosine"
    """The rate after the warm-up: `cosine`, or `wsd` (constant, and then a linear decay)."""
    schedule_steps: Positive | None = None
    """Length of the schedule, after which the rate is constant. Unless set, the run's length."""
    warmup_steps: Count = 10
    """Steps of linear warm-up."""
    decay_fraction: PositiveAmount = Field(0.1, le=1)
    """For `wsd`: the share of the schedule that decays."""
    weight_decay: Amount = 0.1
    """AdamW's decay. Norms are not decayed."""
    beta1: Fraction = 0.9
    """AdamW's first-moment decay."""
    beta2: Fraction = 0.95
    """AdamW's second-moment decay."""
    eps: PositiveAmount = 1e-8
    """AdamW's epsilon."""
    clip: Amount = 1.0
    """Largest gradient norm; 0 turns clipping off."""


class Parallel(Section):
    """How ranks share the model. Data parallelism takes the ranks that are left."""

    tensor: Positive = 1
    """Ranks that share each layer's matrices."""
    pipeline: Positive = 1
    """Pipeline stages. They need not divide the layers: some then hold one layer fewer."""
    context: Positive = 1
    """Ranks that share each sequence."""
    virtual_stages: Positive = 1
    """Model chunks per pipeline stage; above 1, the schedule is interleaved."""
    sequence: bool = True
    """With tensor parallelism, also splits norms and residuals along the sequence."""
    overlap_data: bool = True
    """Overlaps gradient reduction and parameter gathering with computation."""
    overlap_tensor: bool = True
    """Overlaps tensor-parallel traffic with matmuls. Transformer Engine only."""
    gather_fp8: bool = False
    """Under fp8, keeps and gathers the layers' matrices in fp8, with no bf16 copy."""
    bucket_size: Positive = 128_000_000
    """Parameters per gradient bucket."""

    @property
    def replica_ranks(self) -> int:
        """Ranks that hold one copy of the model between them."""
        return self.tensor * self.pipeline * self.context


class Cluster(Section):
    """The nodes that a run trains on, and its spares."""

    nodes: Positive = 1
    """Nodes that train."""
    spares: Count = 0
    """Further nodes that wait to replace one."""
    min_nodes: Positive | None = None
    """With no spare left, the run shrinks down to this many nodes. Unless set, it does not."""
    ranks_per_node: Positive = 1
    """Ranks on each node: one per GPU."""
    history: AbsolutePath | None = None
    """The folder where node history outlives runs. Simulated nodes have none unless it is set."""
    allow_sockets: bool = False
    """Lets GPUs train over TCP sockets although their nodes have RDMA adapters."""

    @property
    def fewest_nodes(self) -> int:
        return self.min_nodes or self.nodes


class Checkpoint(Section):
    """How often state is saved to memory and to disk, and which checkpoints are kept."""

    every_steps: Positive | Auto = "auto"
    """Steps between checkpoints on disk."""
    keep: Positive = 3
    """How many of the newest checkpoints are kept."""
    keep_every_steps: Count = 0
    """Multiples of this step are milestones: always saved, never removed. 0 for none."""
    keep_steps: tuple[Positive, ...] = ()
    """Further milestones."""
    milestone_every_steps: Count = 0
    """Further milestones, which are kept only until their job has ended. 0 for none."""
    milestone_command: tuple[str, ...] = ()
    """A command for each milestone. It is given the run's folder, the step and the checkpoint."""
    memory_every_steps: Count | Auto = "auto"
    """Steps between snapshots in memory; 0 turns them off."""
    interface: str | None = None
    """The network interface that carries snapshots to buddies. Unless set, the control one."""

    def is_milestone(self, step: int) -> bool:
        """Whether this step is always saved."""
        every = self.milestone_every_steps
        return self.is_kept(step) or (every > 0 and step % every == 0)

    def has_job(self, step: int) -> bool:
        """Whether `milestone_command` is run on this step's checkpoint."""
        return bool(self.milestone_command) and self.is_milestone(step)

    def is_kept(self, step: int) -> bool:
        """Whether this step's checkpoint is never removed."""
        every = self.keep_every_steps
        return step in self.keep_steps or (every > 0 and step % every == 0)


class Watchdog(Section):
    """When a silence counts as a hang or a lost node, and a slow rank as a straggler."""

    hang_seconds: PositiveAmount | Auto = "auto"
    """How long a step may make no progress. `auto` learns it from the run's step times."""
    startup_seconds: PositiveAmount = 1200.0
    """How long imports, set-up, restoring, the first step or an evaluation may take."""
    node_seconds: PositiveAmount = Field(30.0, ge=1)
    """How long a node may be silent before it counts as lost."""
    storage_seconds: PositiveAmount = 3600.0
    """How long the run waits for storage that is stalled or full."""
    straggler_ratio: Ratio = 1.25
    """A rank is slow when its own work takes this many times that of its stage's other ranks."""
    straggler_seconds: PositiveAmount = 120.0
    """How long a rank, or the whole step, must stay slow before anything is done about it."""
    slowdown_ratio: Ratio = 1.1
    """The run has slowed when its steps take this many times as long as at their best."""


class Numerics(Section):
    """What is done about NaNs, loss spikes and silent corruption."""

    on_nan: Literal["stop", "skip"] = "stop"
    """Whether to `stop`, or `skip` the batch, if a NaN recurs when its step is replayed."""
    spike_ratio: Ratio = 1.25
    """A loss this many times the recent median, and far outside its noise, is a spike."""
    divergence_steps: Count = 500
    """The run stops when a spike lasts this many steps; 0 for never."""
    replay_every_steps: Count | Auto = "auto"
    """Steps between checks for silent corruption; 0 for never. `auto` costs under 0.5%."""
    matmul_every_steps: Count = 100
    """Steps between known-answer matmuls, which look for silent corruption; 0 for never."""
    norms_every_steps: Count = 0
    """Steps between records of each weight's norm and its gradient's; 0 for only on request."""


class Recovery(Section):
    """How a run restarts after a failure, when it gives up, and whom it tells."""

    standby: bool | Auto = "auto"
    """Keeps the next attempt's ranks waiting, imports done. `auto`: where memory allows."""
    fork_ranks: bool = True
    """Forks the ranks from a process that has imported torch. A user's script is never forked."""
    max_restarts: Count = 5
    """Restarts in a row that may reach no new step before the run gives up."""
    mttf_hours: PositiveAmount | None = None
    """Expected time between failures, for `auto` intervals. Unless set, 154 days per node."""
    max_exclusions: Count | None = None
    """The most live nodes that a run may exclude. Unless set, all that it can spare."""
    outage_seconds: PositiveAmount = 240.0
    """How long a port, a mount or the site's check may fail before its node is given up."""
    revive_seconds: PositiveAmount | None = None
    """When a lost node is first tried again. Unless set, 60 under Slurm and otherwise never."""
    drain_command: tuple[str, ...] = ()
    """A command for when a real node is blamed. It is given the node's name and the reason."""
    notify_command: tuple[str, ...] = ()
    """A command for each incident, slowdown, and end of a job or the run. It gets one line."""


class Profile(Section):
    """Which steps and ranks torch's profiler traces."""

    steps: tuple[Positive, ...] = ()
    """Steps to trace with torch's profiler."""
    ranks: tuple[Count, ...] = (0,)
    """Ranks that trace them."""


RankFault = Literal[
    "kill",
    "error",
    "nan",
    "hang",
    "freeze",
    "spin",
    "wrong_collective",
    "cut_off",
    "stuck_stream",
    "slow",
    "slow_data",
    "slow_link",
    "slow_copy",
    "corrupt",
]
NodeFault = Literal["kill_node", "freeze_node", "slow_buddy", "slow_disk"]


class Fault(Section):
    """A fault to inject, for testing recovery."""

    kind: Literal[RankFault, NodeFault]
    """What goes wrong."""
    step: Positive
    """The step in which it goes wrong."""
    rank: Count | None = None
    """The rank that it happens to."""
    node: str | None = None
    """The node that it happens to."""
    during: Literal["step", "snapshot", "restore", "check"] = "step"
    """When a rank's fault comes: as the step starts, or in the next snapshot, restore or check."""
    error: Literal["bit", "small", "large"] = "bit"
    """For `corrupt`: whether some values have their lowest bit flipped, or are 1% or far off."""
    chance: PositiveAmount = Field(1.0, le=1)
    """For `corrupt`: the share of micro-batches that go wrong."""
    seconds: PositiveAmount = 1.0
    """For the slow kinds: the delay of each step, batch, copy, transfer or write from then on."""


class Settings(Section):
    """All the settings of a run."""

    version: Literal[1] = 1
    """The version of the settings format."""
    run: Run = Field(default_factory=Run)
    model: Model = Model()
    data: Data = Data()
    train: Train = Train()
    optimizer: Optimizer = Optimizer()
    parallel: Parallel = Parallel()
    cluster: Cluster = Cluster()
    slurm: Slurm = Slurm()
    checkpoint: Checkpoint = Checkpoint()
    watchdog: Watchdog = Watchdog()
    recovery: Recovery = Recovery()
    numerics: Numerics = Numerics()
    health: Health = Health()
    profile: Profile = Profile()
    wandb: Wandb = Wandb()
    prometheus: Prometheus = Prometheus()
    faults: tuple[Fault, ...] = ()
    """Faults to rehearse. Each happens once in a run."""

    @property
    def ranks(self) -> int:
        return self.cluster.nodes * self.cluster.ranks_per_node

    @property
    def sequence_parallel(self) -> bool:
        return self.parallel.sequence and self.parallel.tensor > 1

    @property
    def user_buffers(self) -> bool:
        """Whether Transformer Engine, where it is used, overlaps tensor-parallel traffic."""
        train = self.train
        possible = self.sequence_parallel and train.precision != "fp32" and not train.deterministic
        return possible and self.parallel.overlap_tensor

    @property
    def fp8_weights(self) -> bool:
        return self.train.precision == "fp8" and self.parallel.gather_fp8

    @property
    def tokens_per_step(self) -> int:
        return self.train.global_batch * self.train.seq_len

    @property
    def schedule_steps(self) -> int:
        return self.optimizer.schedule_steps or self.train.steps
