"""Which kernels a run will use, and what those can train on a GPU.

`plan`, `submit`, `run` and the ranks all ask here. These rules depend on the device and on what is
installed, so loading settings does not apply them.
"""

from collections.abc import Callable, Iterator
from functools import cache
from importlib.util import find_spec
from math import lcm
from typing import Literal

from ..errors import UserError
from .rules import require, sequence_pieces
from .schema import Settings

Kernels = Literal["transformer_engine", "torch"]

# Set by the agent, because its ranks import before they are given their settings.
WITHOUT_ENGINE = "OUTLAST_WITHOUT_ENGINE"

HOW_TO_INSTALL = (
    "In a clone of Outlast, run: pip install '.[transformer-engine]' && scripts/install-engine"
)

_LARGEST_HEAD = 256
# Transformer Engine's library has user-buffer kernels for groups of these sizes only.
_USER_BUFFER_GROUPS = (2, 4, 8, 16, 32)
# Documents times heads times the squared length, from which Transformer Engine gives up cuDNN.
_DETERMINISTIC_PACKING_LIMIT = 2**30


def ranks_have(settings: Settings, package: str) -> bool:
    """Whether a job's ranks will find it. An image or another Python is taken to have all."""
    return bool(settings.slurm.image or settings.slurm.python) or _is_installed(package)


@cache
def _is_installed(package: str) -> bool:
    return find_spec(package) is not None


def may_use_engine(settings: Settings) -> bool:
    """Whether the settings allow Transformer Engine. Ranks ask before they import Megatron.

    `auto` leaves it out in fp32, for which it has no fused attention.
    """
    train = settings.train
    return train.kernels == "transformer_engine" or (
        train.kernels == "auto" and train.precision != "fp32"
    )


def needs_engine(settings: Settings) -> bool:
    return settings.train.kernels == "transformer_engine" or settings.train.precision == "fp8"


def expected_kernels(settings: Settings) -> Kernels:
    """Gives the kernels that the ranks will choose if they find GPUs. It imports none."""
    if settings.train.device == "cpu" or not may_use_engine(settings):
        return "torch"
    present = needs_engine(settings) or ranks_have(settings, "transformer_engine")
    return "transformer_engine" if present else "torch"


def check_kernels(settings: Settings, kernels: Kernels | None = None) -> None:
    """Raises UserError unless these kernels, or the expected ones, can train on a GPU."""
    if problems := broken_kernel_rules(settings, kernels or expected_kernels(settings)):
        raise UserError("\n".join(problems))


def broken_kernel_rules(settings: Settings, kernels: Kernels) -> list[str]:
    """Gives a complaint for each setting that these kernels cannot train with on a GPU."""
    if settings.train.device == "cpu":
        return []
    if kernels == "torch":
        return list(_torch_attention(settings))
    groups = (_engine_attention, _packing, _user_buffers, _fp8)
    return [problem for group in groups for problem in group(settings)]


def _head_size(settings: Settings, works: Callable[[int], bool], rule: str) -> Iterator[str]:
    model = settings.model
    if model.head_dim:
        yield from require(
            "model.head_dim", model.head_dim, lambda size: size % 2 == 0 and works(size), rule
        )
        return
    yield from require(
        "model.hidden",
        model.hidden,
        lambda hidden: hidden % (2 * model.heads) == 0 and works(hidden // model.heads),
        f"over model.heads ({model.heads}) gives heads of {model.head_size}, and {rule}",
    )


def _torch_attention(settings: Settings) -> Iterator[str]:
    """Checks the head size. Flash attention pads small heads, but takes no mask and no fp32."""
    train = settings.train
    multiple = 4 if train.precision == "fp32" else 8
    masked = train.mask_documents or settings.parallel.context > 1
    padded = 0 if masked or train.precision == "fp32" else _LARGEST_HEAD
    yield from _head_size(
        settings,
        lambda size: size % multiple == 0 or size <= padded,
        f"with these settings torch's attention on a GPU needs a multiple of {multiple}",
    )


def _engine_attention(settings: Settings) -> Iterator[str]:
    train = settings.train
    if train.precision != "fp32":
        yield from _head_size(
            settings,
            lambda size: size % 8 == 0 and size <= _LARGEST_HEAD,
            f"Transformer Engine's attention needs a multiple of 8, up to {_LARGEST_HEAD}",
        )
        rule = "must be above 1 for Transformer Engine's attention"
        yield from require("train.seq_len", train.seq_len, lambda length: length > 1, rule)
    elif settings.parallel.context > 1:
        yield (
            "train.precision=fp32: Transformer Engine has no attention for it with "
            "parallel.context above 1. Try train.kernels=torch."
        )


def _packing(settings: Settings) -> Iterator[str]:
    train, parallel = settings.train, settings.parallel
    if not train.mask_documents:
        return
    rule = "must be 1 for train.mask_documents with Transformer Engine"
    if train.precision != "fp8":
        rule += ", though not with train.kernels=torch"
    yield from require("train.micro_batch", train.micro_batch, lambda size: size == 1, rule)
    two_documents = 2 * settings.model.heads // parallel.tensor * train.seq_len**2
    if (
        train.deterministic
        and train.precision != "fp32"
        and two_documents >= _DETERMINISTIC_PACKING_LIMIT
        and not ranks_have(settings, "flash_attn")
    ):
        yield (
            "train.deterministic=true: with train.mask_documents and sequences this long, "
            "Transformer Engine needs flash-attn, which is not installed. "
            "Try train.deterministic=false."
        )


def _user_buffers(settings: Settings) -> Iterator[str]:
    tensor, cluster = settings.parallel.tensor, settings.cluster
    if not settings.user_buffers:
        return
    if cluster.ranks_per_node % tensor:
        rule = f"inside one node, and cluster.ranks_per_node is {cluster.ranks_per_node}"
    elif tensor not in _USER_BUFFER_GROUPS:
        rule = f"to number a power of two, up to {_USER_BUFFER_GROUPS[-1]}"
    else:
        return
    yield (
        f"parallel.overlap_tensor=true: Transformer Engine needs each group's {tensor} "
        f"tensor-parallel ranks {rule}. Try parallel.overlap_tensor=false."
    )


def _fp8(settings: Settings) -> Iterator[str]:
    """Checks every dimension of a rank's matmuls, since one of the three passes sums over each."""
    model, train, parallel = settings.model, settings.train, settings.parallel
    if train.precision != "fp8":
        return
    width = 16 * parallel.tensor
    rule = f"fp8 needs a multiple of 16 on each tensor-parallel rank, so of {width}"
    yield from require("model.ffn", model.ffn, lambda ffn: ffn % width == 0, rule)
    if model.head_dim:
        yield from require(
            "model.hidden",
            model.hidden,
            lambda hidden: hidden % 16 == 0,
            "fp8 needs a multiple of 16",
        )
        yield from require(
            "model.head_dim",
            model.head_dim,
            lambda size: size * model.heads % width == 0,
            f"times model.heads ({model.heads}), {rule}",
        )
    elif model.head_size % 8 == 0:  # or else the heads come first
        yield from require(
            "model.hidden",
            model.hidden,
            lambda hidden: hidden % width == hidden % (8 * model.heads) == 0,
            rule,
        )
    # Under sequence parallelism, each rank's part is cast by itself, and needs a multiple of 8.
    tokens = lcm(16, 8 * parallel.tensor if parallel.sequence else 1) * parallel.context
    yield from require(
        "train.seq_len",
        train.seq_len,
        lambda length: (
            length * train.micro_batch % tokens == length % sequence_pieces(settings) == 0
        ),
        f"times train.micro_batch ({train.micro_batch}), must be a multiple of {tokens} for fp8",
    )
