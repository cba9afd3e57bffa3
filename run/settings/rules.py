"""Checks settings against their ceilings and against each other.

Each complaint gives the key, the rule that it breaks and a value that works.
"""

from collections.abc import Callable, Iterator
from typing import get_args

from .schema import NodeFault, Settings

# These are far above any real run's values. Past them, arithmetic overflows or planning never ends.
# Every other number is limited by its type, in fields.py.
CEILINGS = {
    "model.layers": 1024,
    "model.hidden": 1_000_000,
    "model.ffn": 10_000_000,
    "model.heads": 4096,
    "model.head_dim": 65_536,
    "model.vocab": 10_000_000,
    "train.steps": 1_000_000_000,
    "train.seq_len": 100_000_000,
    "train.global_batch": 1_000_000,
    "cluster.nodes": 50_000,
    "cluster.spares": 4096,
    "cluster.ranks_per_node": 128,
}
# poll(2) takes its timeout as 32 bits of milliseconds, which is 24 days.
MAX_SECONDS = 1_000_000


def exceeded_ceilings(settings: Settings) -> list[str]:
    """Gives a complaint for each number that is above its ceiling."""
    problems = []
    for key, value in _numbers(settings):
        ceiling = MAX_SECONDS if key.endswith("_seconds") else CEILINGS.get(key)
        if ceiling is not None and value > ceiling:
            problems.append(f"{key}={value}: should be at most {ceiling:,}.")
    train, most = settings.train, CEILINGS["train.steps"]
    if train.tokens and train.steps > most:
        problems.append(f"train.tokens={train.tokens}: should take at most {most:,} steps.")
    return problems


def _numbers(settings: Settings) -> Iterator[tuple[str, float]]:
    for name, section in settings.model_dump().items():
        for key, value in section.items() if isinstance(section, dict) else ():
            if isinstance(value, int | float):
                yield f"{name}.{key}", value


def broken_rules(settings: Settings) -> list[str]:
    """Gives the complaints of the first group of rules that the settings break."""
    # Later groups divide by what earlier ones have checked.
    for group in (_shape, _layout, _batch, _kernels, _faults):
        if problems := list(group(settings)):
            return problems
    return []


def require(key: str, value: int, works: Callable[[int], bool], rule: str) -> Iterator[str]:
    """Gives the complaint, with the nearest value that works, if this one does not."""
    if works(value):
        return
    nearby = (value + sign * distance for distance in range(1, 200_000) for sign in (1, -1))
    nearest = next((other for other in nearby if other >= 1 and works(other)), 1)
    yield f"{key}={value}: {rule}. Try {key}={nearest}."


def sequence_pieces(settings: Settings) -> int:
    """Gives the number of pieces that context and sequence parallelism cut a sequence into."""
    parallel = settings.parallel
    pieces = 2 * parallel.context if parallel.context > 1 else 1
    return pieces * (parallel.tensor if parallel.sequence else 1)


def _shape(settings: Settings) -> Iterator[str]:
    model = settings.model
    if model.qk_norm not in (None, model.spec.qk_norm):
        yield "model.qk_norm: the spec in model.family decides that. Leave model.qk_norm out."
    if model.head_dim:
        yield from require(
            "model.head_dim", model.head_dim, lambda size: size % 2 == 0, "must be even, for RoPE"
        )
    else:
        yield from require(
            "model.hidden",
            model.hidden,
            lambda hidden: hidden % (2 * model.heads) == 0,
            f"must be a multiple of twice model.heads ({model.heads}), as RoPE needs even heads",
        )
    if model.head_dim and model.spec.model_type == "llama":
        yield from require(
            "model.hidden",
            model.hidden,
            lambda hidden: hidden % model.heads == 0,
            f"must be a multiple of model.heads ({model.heads}), or transformers refuses a Llama",
        )
    yield from require(
        "model.kv_heads",
        model.kv_heads,
        lambda kv_heads: model.heads % kv_heads == 0,
        f"must divide model.heads ({model.heads})",
    )


def _layout(settings: Settings) -> Iterator[str]:
    model, parallel, cluster = settings.model, settings.parallel, settings.cluster
    yield from require(
        "parallel.tensor",
        parallel.tensor,
        lambda tensor: model.kv_heads % tensor == model.ffn % tensor == model.vocab % tensor == 0,
        f"must divide model.kv_heads ({model.kv_heads}), model.ffn ({model.ffn}) "
        f"and model.vocab ({model.vocab})",
    )
    yield from require(
        "parallel.pipeline",
        parallel.pipeline,
        lambda pipeline: pipeline <= model.layers,
        f"cannot exceed model.layers ({model.layers})",
    )
    if per_stage := model.layers // parallel.pipeline:
        yield from require(
            "parallel.virtual_stages",
            parallel.virtual_stages,
            lambda chunks: chunks == 1 or (parallel.pipeline > 1 and chunks <= per_stage),
            f"needs parallel.pipeline above 1, and cannot exceed a stage's layers ({per_stage})",
        )
    replica = parallel.replica_ranks
    yield from require(
        "cluster.ranks_per_node",
        cluster.ranks_per_node,
        lambda per_node: cluster.nodes * per_node % replica == 0,
        f"times cluster.nodes ({cluster.nodes}), must be a multiple of parallel.tensor times "
        f"parallel.pipeline times parallel.context ({replica})",
    )
    yield from require(
        "cluster.min_nodes",
        cluster.fewest_nodes,
        lambda least: least <= cluster.nodes,
        f"cannot exceed cluster.nodes ({cluster.nodes})",
    )


def _batch(settings: Settings) -> Iterator[str]:
    train, parallel = settings.train, settings.parallel
    replicas = settings.ranks // parallel.replica_ranks
    at_once = replicas * train.micro_batch
    least = parallel.pipeline if parallel.virtual_stages > 1 else 1
    interleaving = f", and interleaving needs {least} micro-batches each" if least > 1 else ""
    batches = {"train.global_batch": train.global_batch} | {
        f"train.batch_ramp[{index}].global_batch": stage.global_batch
        for index, stage in enumerate(train.batch_ramp)
    }
    # Fewer nodes need no rule: a shrunken run has more micro-batches, and pads the last.
    for key, size in batches.items():
        if size > train.global_batch:
            yield (
                f"{key}={size}: cannot exceed train.global_batch ({train.global_batch}), which is "
                f"the batch after the ramp. Try train.global_batch={size}."
            )
            continue
        yield from require(
            key,
            size,
            lambda batch: batch % at_once == 0 and batch >= least * at_once,
            f"must be a multiple of train.micro_batch ({train.micro_batch}) times the "
            f"data-parallel replicas ({replicas}){interleaving}",
        )
    pieces = sequence_pieces(settings)
    yield from require(
        "train.seq_len",
        train.seq_len,
        lambda length: length % pieces == 0,
        f"must be a multiple of {pieces}, to be split for context and sequence parallelism",
    )


def _kernels(settings: Settings) -> Iterator[str]:
    train = settings.train
    if train.precision == "fp8" and (train.kernels == "torch" or train.device == "cpu"):
        yield "train.precision=fp8: needs Transformer Engine and a GPU. Try train.precision=bf16."
    if train.kernels == "transformer_engine" and train.device == "cpu":
        yield "train.kernels=transformer_engine: needs a GPU. Try train.kernels=torch."
    if train.precision == "fp32" and train.gradient_precision == "bf16":
        yield (
            "train.gradient_precision=bf16: the gradients of fp32 weights are fp32. "
            "Try train.gradient_precision=fp32."
        )


def _faults(settings: Settings) -> Iterator[str]:
    for index, fault in enumerate(settings.faults):
        if fault.kind in get_args(NodeFault):
            if fault.node is None or fault.rank is not None:
                yield f"faults[{index}]: {fault.kind} needs a node and no rank. Try node: node0."
        elif fault.rank is None or fault.node is not None:
            yield f"faults[{index}]: {fault.kind} needs a rank and no node. Try rank: 0."
        elif fault.rank >= settings.ranks:
            yield (
                f"faults[{index}].rank={fault.rank}: the last rank is {settings.ranks - 1}. "
                "Try rank: 0, or faults=[] for none."
            )
    for rank in settings.profile.ranks:
        if rank >= settings.ranks:
            yield f"profile.ranks: the last rank is {settings.ranks - 1}. Try profile.ranks=[0]."
