"""The settings that are worth timing. All keep the global batch, and what a step computes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from ..model.arithmetic import parameters
from ..model.layout import Layout
from ..plan.cards import CARDS, Card
from ..plan.fit import fits
from ..plan.ranking import rank_layouts
from ..settings import Settings
from ..settings.kernels import broken_kernel_rules, expected_kernels
from ..settings.rules import broken_rules
from .record import Changes, Machine

TUNED = (
    "parallel.tensor",
    "parallel.pipeline",
    "parallel.virtual_stages",
    "parallel.context",
    "train.micro_batch",
    "train.recompute",
    "parallel.overlap_data",
    "parallel.overlap_tensor",
    "parallel.bucket_size",
    "train.norm_kernels",
)
_BUCKET_FACTOR = 4
_UNLIMITED_BYTES = 2**62


def value_of(settings: Settings, key: str) -> Any:
    section, name = key.split(".")
    return getattr(getattr(settings, section), name)


def with_changes(settings: Settings, changes: Changes) -> Settings:
    """Gives the settings with these dotted values, unchecked."""
    for key, value in changes.items():
        section, name = key.split(".")
        changed = getattr(settings, section).model_copy(update={name: value})
        settings = settings.model_copy(update={section: changed})
    return settings


def _micro_batches(settings: Settings) -> Iterator[Changes]:
    size = settings.train.micro_batch
    yield {"train.micro_batch": 2 * size}
    if size % 2 == 0:
        yield {"train.micro_batch": size // 2}


def _data_overlap(settings: Settings) -> Iterator[Changes]:
    if _has_data_traffic(settings):
        yield {"parallel.overlap_data": not settings.parallel.overlap_data}


def _tensor_overlap(settings: Settings) -> Iterator[Changes]:
    other: Changes = {"parallel.overlap_tensor": not settings.parallel.overlap_tensor}
    matters = with_changes(settings, other).user_buffers != settings.user_buffers
    if matters and expected_kernels(settings) == "transformer_engine":
        yield other


def _bucket_sizes(settings: Settings) -> Iterator[Changes]:
    """Megatron makes buckets only to overlap them, and one bucket is one whatever its limit."""
    parallel = settings.parallel
    if not (parallel.overlap_data and _has_data_traffic(settings)):
        return
    held = parameters(settings.model) // (parallel.tensor * parallel.pipeline)
    yield {"parallel.bucket_size": max(min(parallel.bucket_size, held) // _BUCKET_FACTOR, 1)}
    if parallel.bucket_size < held:
        yield {"parallel.bucket_size": parallel.bucket_size * _BUCKET_FACTOR}


def _norm_kernels(settings: Settings) -> Iterator[Changes]:
    # Nothing promises that cuDNN's norms repeat bit for bit.
    if expected_kernels(settings) == "transformer_engine" and not settings.train.deterministic:
        is_cudnn = settings.train.norm_kernels == "cudnn"
        yield {"train.norm_kernels": "transformer_engine" if is_cudnn else "cudnn"}


def _has_data_traffic(settings: Settings) -> bool:
    layout = Layout.of(settings, settings.ranks)
    return layout.data * layout.context > 1


CHOICES: dict[str, Callable[[Settings], Iterator[Changes]]] = {
    "micro_batch": _micro_batches,
    "overlap_data": _data_overlap,
    "overlap_tensor": _tensor_overlap,
    "bucket_size": _bucket_sizes,
    "norm_kernels": _norm_kernels,
}
"""What only hardware can settle, in the order in which it is tried. Each gives its other values."""


@dataclass(frozen=True)
class Candidates:
    """Makes the candidates for one machine, each as its changes to the present settings."""

    present: Settings
    card: Card

    @classmethod
    def on(cls, machine: Machine, settings: Settings) -> "Candidates":
        """Ranks an unlisted GPU's layouts as an H100's, and a CPU's from the simplest."""
        if machine.device == "cpu":
            card = replace(CARDS["h100"], name="CPU", memory_bytes=_UNLIMITED_BYTES)
            return cls(with_changes(settings, {"train.device": "cpu"}), card)
        if "transformer-engine" not in machine.software:
            settings = with_changes(settings, {"train.kernels": "torch"})
        unlisted = replace(CARDS["h100"], memory_bytes=machine.memory_bytes)
        return cls(settings, next((c for c in CARDS.values() if c.name == machine.name), unlisted))

    def layouts(self, count: int) -> list[Changes]:
        """Gives the layouts that `plan` ranks best."""
        return [self._changes(one.settings) for one in rank_layouts(self.present, self.card, count)]

    def around(self, changes: Changes, choice: str) -> list[Changes]:
        """Gives a candidate's neighbours in one of the `CHOICES`."""
        settings = with_changes(self.present, changes)
        others = (with_changes(settings, other) for other in CHOICES[choice](settings))
        return [self._changes(other) for other in others if self._could_run(other)]

    def _could_run(self, settings: Settings) -> bool:
        """A trial shows nothing of the memory after a shrink, so the estimate must allow it too."""
        if broken_rules(settings) or broken_kernel_rules(settings, expected_kernels(settings)):
            return False
        return fits(settings, self.card) or not fits(self.present, self.card)

    def _changes(self, settings: Settings) -> Changes:
        values = {key: value_of(settings, key) for key in TUNED}
        return {key: value for key, value in values.items() if value != value_of(self.present, key)}
