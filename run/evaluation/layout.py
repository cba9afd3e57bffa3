"""The settings that a checkpoint is evaluated with. They owe nothing to the run's own layout."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..link.messages import Device
from ..model.arithmetic import parameters
from ..settings import Settings
from ..settings.explain import show
from ..settings.loading import checked
from ..text import plural, size

_SIZES = ("parallel.tensor", "parallel.pipeline", "parallel.context")
OVERRIDABLE = (
    *_SIZES,
    "parallel.virtual_stages",
    "parallel.sequence",
    "cluster.ranks_per_node",
    "train.seq_len",
    "train.micro_batch",
    "train.mask_documents",
    "train.precision",
    "train.kernels",
    "train.device",
)
# The rest is for the CUDA context, NCCL, workspaces and the error of the estimate.
_USABLE_MEMORY = 0.7
# In each batch. A pipeline is then idle for under a fifth of the time.
_MICRO_BATCHES_PER_STAGE = 4


@dataclass(frozen=True)
class Machine:
    """The nodes that evaluate, which are taken to be alike. Memory is in bytes."""

    nodes: int
    gpus: int
    gpu_memory: int
    host_memory: int


def check_overrides(overrides: Mapping[str, Any]) -> None:
    for key in overrides.keys() - OVERRIDABLE:
        raise UserError(
            f"{show(key)} cannot be set for an evaluation. These can be: {', '.join(OVERRIDABLE)}."
        )


def evaluation_settings(
    trained: Settings, overrides: Mapping[str, Any], machine: Machine, scratch: Path
) -> tuple[Settings, Device]:
    """Gives the settings and the device for a model that was `trained` with these settings.

    Unless `overrides` has a layout, each copy of the model gets the fewest GPUs that hold it, and
    data parallelism takes the others. With no GPU, each node runs one rank.
    """
    train = trained.train
    device = overrides.get("train.device", "cpu" if train.device == "cpu" else "auto")
    on_gpus = device != "cpu" and machine.gpus > 0
    values = {
        "run.dir": str(scratch),
        "train.seq_len": train.seq_len,
        "train.mask_documents": train.mask_documents,
        "train.micro_batch": 1 if train.mask_documents else train.micro_batch,
        "train.precision": "bf16" if on_gpus and train.precision != "fp32" else "fp32",
        "train.kernels": "torch" if train.kernels == "torch" else "auto",
        "train.device": device,
        "parallel.overlap_tensor": False,
        "cluster.nodes": machine.nodes,
        **overrides,
    }
    if on_gpus and overrides.keys().isdisjoint(_SIZES):
        settings = _smallest_that_fits(trained, values, machine)
    else:
        settings = _settings(trained, values, machine.gpus if on_gpus else 1)
    _check_machine(settings, machine, on_gpus)
    return settings, "cuda" if on_gpus else "cpu"


def rounds_weights(trained: Settings, overrides: Mapping[str, Any]) -> bool:
    """Whether to round the master weights to bf16, as the run's own model and its export have them.

    A CPU computes with them in fp32, which is exact and for most CPUs quicker.
    """
    return bool(overrides.get("train.precision", trained.train.precision) != "fp32")


def _settings(trained: Settings, values: Mapping[str, Any], devices: int) -> Settings:
    """Checks the values, with as many ranks as a node's devices have whole replicas for."""

    def number(key: str) -> int:
        value = values.get(key, 1)
        return value if isinstance(value, int) and value > 0 else 1  # `checked` explains it

    nodes, replica = number("cluster.nodes"), math.prod(map(number, _SIZES))
    least = replica // math.gcd(replica, nodes)
    values = {"cluster.ranks_per_node": max(devices // least, 1) * least, **values}
    replicas = max(nodes * number("cluster.ranks_per_node") // replica, 1)
    micro_batches = _MICRO_BATCHES_PER_STAGE * number("parallel.pipeline")
    tree: dict[str, Any] = {
        "model": trained.model.model_dump(mode="json"),
        "train": {"global_batch": replicas * micro_batches * number("train.micro_batch")},
    }
    for key, value in values.items():
        section, name = key.split(".")
        tree.setdefault(section, {})[name] = value
    return checked(tree)


def _smallest_that_fits(trained: Settings, values: Mapping[str, Any], machine: Machine) -> Settings:
    """Gives the first layout that fits by the estimate, or else the one that comes closest."""
    plain = _settings(trained, values, machine.gpus)

    def candidates() -> Iterator[Settings]:
        for replica in _divisors(plain.ranks):
            for tensor in reversed(_divisors(math.gcd(replica, plain.cluster.ranks_per_node))):
                sizes = {"parallel.tensor": tensor, "parallel.pipeline": replica // tensor}
                with contextlib.suppress(UserError):  # the model cannot be split like that
                    yield _settings(trained, {**values, **sizes}, machine.gpus)

    enough = _USABLE_MEMORY * machine.gpu_memory
    return min(candidates(), key=lambda settings: max(_peak_bytes(settings), enough))


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


def _value_bytes(settings: Settings) -> int:
    return 4 if settings.train.precision == "fp32" else 2


def _weight_bytes(settings: Settings) -> float:
    """Gives one rank's share of the weights."""
    ranks = settings.parallel.tensor * settings.parallel.pipeline
    return parameters(settings.model) * _value_bytes(settings) / ranks


def _peak_bytes(settings: Settings) -> float:
    """Estimates a rank's memory: its weights, one layer's MLP, and the logits in two precisions."""
    model, train, width = settings.model, settings.train, _value_bytes(settings)
    per_token = 4 * model.ffn * width + model.vocab * (width + 4)
    tokens = train.micro_batch * train.seq_len
    return _weight_bytes(settings) + tokens * per_token / settings.parallel.tensor


def _check_machine(settings: Settings, machine: Machine, on_gpus: bool) -> None:
    train, ranks = settings.train, settings.cluster.ranks_per_node
    asks_for_gpus = train.device == "cuda" or train.kernels == "transformer_engine"
    if (on_gpus or asks_for_gpus or train.precision == "fp8") and ranks > machine.gpus:
        raise UserError(
            f"these settings need {plural(ranks, 'GPU')} on each node, and it has {machine.gpus}. "
            "Leave them out, or try train.device=cpu."
        )
    needed = _weight_bytes(settings) * (1 if on_gpus else ranks)
    if needed > (memory := machine.gpu_memory if on_gpus else machine.host_memory):
        where = "each GPU, which has" if on_gpus else "this host, which has no GPU in use and"
        raise UserError(
            f"the weights take {size(int(needed))} on {where} {size(memory)}. Split them over more "
            "GPUs, on one node or under `srun --ntasks-per-node=1`."
        )
