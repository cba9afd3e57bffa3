"""Step times that were measured, and those that follow from them for other settings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ..errors import UserError
from ..model.arithmetic import flops_per_token
from ..model.layout import Layout
from ..settings import Settings
from .cards import CARDS, Card, find_card
from .speed import StepTime, step_time

Source = Literal["estimated", "measured", "scaled"]

_SHAPE = ("layers", "hidden", "ffn", "heads", "kv_heads", "head_size", "vocab", "tied_embeddings")
_TRAIN = (
    *("seq_len", "micro_batch", "precision", "gradient_precision", "kernels", "norm_kernels"),
    *("deterministic", "recompute", "mask_documents", "callbacks"),
)


@dataclass(frozen=True)
class Measurement:
    """The median step of some settings."""

    settings: Settings
    seconds: float


@dataclass(frozen=True)
class Timing:
    """A step's seconds, and how they were obtained."""

    seconds: float
    source: Source
    method: str
    parts: StepTime | None
    """In the estimate's proportions, which are never measured. None where it has none."""


@dataclass(frozen=True)
class Measured:
    """What a tuning or a run has measured, on one kind of device."""

    origin: str
    device: str
    peak_flops: float
    """Of one rank, in the measurements' precision."""
    measurements: Sequence[Measurement]

    @property
    def card(self) -> Card | None:
        return next((card for card in CARDS.values() if card.name == self.device), None)

    def check(self, settings: Settings) -> None:
        """Refuses settings of another precision, whose kernels and peak are others too."""
        wanted, known = settings.train.precision, self.measurements[0].settings.train.precision
        if wanted != known:
            raise UserError(
                f"--rates-from {self.origin}: it measured {known}, and train.precision is {wanted}"
            )

    def timing(self, settings: Settings, layout: Layout) -> Timing:
        """Gives the time that was measured, or else scales that of the most similar settings."""
        wanted = _what_sets_the_speed(settings, layout)

        def distance(other: Measurement) -> int:
            theirs = _what_sets_the_speed(other.settings, _layout_of(other))
            return sum(theirs[key] != value for key, value in wanted.items())

        nearest = min(self.measurements, key=distance)
        where = f"{self.origin}, on {self.device}"
        ours = self.card and step_time(settings, layout, self.card)
        theirs = self.card and step_time(nearest.settings, _layout_of(nearest), self.card)
        parts = _scaled(ours, nearest.seconds / theirs.total) if ours and theirs else None
        if distance(nearest) == 0:
            return Timing(nearest.seconds, "measured", f"measured in {where}", parts)
        start = f"scaled from {nearest.seconds:.4g} s for {_layout_of(nearest)} in {where}"
        if parts:
            return Timing(parts.total, "scaled", f"{start}, by the ratio of the estimates", parts)
        work = _flops(settings, layout) / _flops(nearest.settings, _layout_of(nearest))
        return Timing(nearest.seconds * work, "scaled", f"{start}, by FLOPs per rank alone", None)


def choose_card(name: str | None, measured: Measured | None) -> Card:
    """Gives the card that --gpu names, or else the one that was measured, or else an H100."""
    known = measured.card if measured else None
    card = find_card(name) if name else known or CARDS["h100"]
    if measured and known and card != known:
        raise UserError(f"--gpu {name}: {measured.origin} was measured on the {known.name}")
    return card


def timing(
    settings: Settings, layout: Layout, card: Card, measured: Measured | None
) -> Timing | None:
    """Gives a step's time from the measurements if there are any, and else from the estimate."""
    if measured:
        return measured.timing(settings, layout)
    step = step_time(settings, layout, card)
    return Timing(step.total, "estimated", f"estimated for {card.name}", step) if step else None


def _layout_of(measurement: Measurement) -> Layout:
    return Layout.of(measurement.settings, measurement.settings.ranks)


def _what_sets_the_speed(settings: Settings, layout: Layout) -> dict[str, Any]:
    return {
        **{name: getattr(settings.model, name) for name in _SHAPE},
        **{name: getattr(settings.train, name) for name in _TRAIN},
        **dict(settings.parallel),
        "family": settings.model.spec,
        "nodes": settings.cluster.nodes,
        "ranks": layout.ranks,
        "batch": _sequences(settings, layout),
    }


def _sequences(settings: Settings, layout: Layout) -> int:
    return layout.micro_batches * settings.train.micro_batch * layout.data


def _flops(settings: Settings, layout: Layout) -> float:
    length = settings.train.seq_len
    tokens = _sequences(settings, layout) * length
    return flops_per_token(settings.model, length) * tokens / layout.ranks


def _scaled(step: StepTime, factor: float) -> StepTime:
    return StepTime(
        compute=step.compute * factor,
        communication=step.communication * factor,
        bubble=step.bubble * factor,
        forward=step.forward * factor,
        backward=step.backward * factor,
        optimizer=step.optimizer * factor,
        exposed={kind: seconds * factor for kind, seconds in step.exposed.items()},
    )
