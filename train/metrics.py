"""Metrics that any rank may record, and that all ranks combine in the step's one all-reduce."""

import math
from dataclasses import dataclass, field
from typing import Literal, SupportsFloat, get_args

import msgspec
import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ..run.errors import UserError
from ..run.journal.metrics import check_metric_name

Reduction = Literal["mean", "sum", "max", "min"]

_SUMMED = ("mean", "sum")


@dataclass
class _Recorded:
    """What this rank has recorded under one name in this step. A minimum's values are negated."""

    reduce: Reduction
    count: int = 0
    on_host: list[float] = field(default_factory=list)
    on_device: list[Tensor] = field(default_factory=list)
    device_counts: list[Tensor] = field(default_factory=list)


class Metrics:
    """Collects this rank's values, and gives each name a place in the all-reduce.

    Ranks may record different names, in any order and on any steps, so the places are handed out
    through the attempt's key-value store. That costs a round trip for each new name, and no
    collective.
    """

    def __init__(self, store: dist.Store, capacity: int, device: torch.device) -> None:
        """`capacity` is how many names there may be, and must be the same on every rank."""
        self.capacity = capacity
        self._store = store
        self._device = device
        self._places: dict[str, int] = {}
        self._known: list[tuple[str, Reduction]] = []
        self._recorded: dict[str, _Recorded] = {}

    def record(
        self,
        name: str,
        value: Tensor | SupportsFloat,
        reduce: Reduction = "mean",
        mask: Tensor | None = None,
    ) -> None:
        """Adds a number, or each element of a tensor, to the step's metric. It never waits.

        Of a tensor whose shape begins with that of `mask`, only what the mask selects counts.
        """
        check_metric_name(name)
        if reduce not in get_args(Reduction):
            raise UserError(f"metric {name!r}: reduce should be mean, sum, max or min: {reduce!r}")
        recorded = self._recorded.setdefault(name, _Recorded(reduce))
        _require_same(name, reduce, recorded.reduce)
        sign = -1 if reduce == "min" else 1
        if not isinstance(value, Tensor):
            recorded.on_host.append(sign * _number(name, value))
            recorded.count += 1
        elif mask is not None and value.shape[: mask.dim()] == mask.shape:
            rows = value.detach().reshape(mask.numel(), -1).float()
            neutral = 0 if reduce in _SUMMED else -sign * math.inf
            selected = torch.where(mask.reshape(-1, 1), rows, neutral)
            recorded.on_device.append(sign * _reduced(selected, reduce))
            recorded.device_counts.append(mask.sum() * rows.size(1))
        elif value.numel():
            part = sign * _reduced(value.detach(), reduce)
            if part.device.type == self._device.type:
                recorded.on_device.append(part)
            else:
                recorded.on_host.append(part.item())
            recorded.count += value.numel()

    def host_values(self) -> list[float]:
        """Gives three rows of `capacity` in one list: sums, counts and maxima."""
        table = np.zeros((3, self.capacity))
        table[2] = -math.inf
        for name, recorded in self._recorded.items():
            place = self._place_of(name, recorded.reduce)
            table[1, place] = recorded.count
            if recorded.reduce in _SUMMED:
                table[0, place] = sum(recorded.on_host)
            else:
                table[2, place] = np.max(recorded.on_host, initial=-math.inf)
        values: list[float] = table.ravel().tolist()
        return values

    def add_device_values(self, table: Tensor) -> None:
        """Completes the device's copy of `host_values`, and forgets what was recorded."""
        sums, counts, maxima = table.view(3, self.capacity)
        for name, recorded in self._recorded.items():
            if recorded.device_counts:
                counts[self._places[name]].add_(torch.stack(recorded.device_counts).sum())
            if recorded.on_device:
                place, parts = self._places[name], torch.stack(recorded.on_device)
                if recorded.reduce in _SUMMED:
                    sums[place].add_(parts.sum())
                else:
                    torch.maximum(maxima[place], parts.amax(), out=maxima[place])
        self._recorded = {}

    def named(self, values: list[float]) -> dict[str, float]:
        """Gives the metrics that any rank has recorded, from the rows of all ranks combined."""
        metrics = {}
        for place in range(self.capacity):
            total, count, maximum = values[place :: self.capacity]
            if count:
                while place >= len(self._known):
                    self._learn(self._store.get(str(len(self._known))))
                name, reduce = self._known[place]
                kinds = {"mean": total / count, "sum": total, "max": maximum, "min": -maximum}
                metrics[name] = kinds[reduce]
        return dict(sorted(metrics.items()))

    def _place_of(self, name: str, reduce: Reduction) -> int:
        """Gives the name's place. A new one gets the first that no rank has taken."""
        while name not in self._places:
            if len(self._known) == self.capacity:
                raise UserError(f"metric {name!r} is one more than the {self.capacity} allowed")
            wish = msgspec.json.encode([name, reduce]).decode()
            self._learn(self._store.compare_set(str(len(self._known)), "", wish))
        _require_same(name, reduce, self._known[self._places[name]][1])
        return self._places[name]

    def _learn(self, entry: bytes) -> None:
        name, reduce = msgspec.json.decode(entry)
        self._places[name] = len(self._known)
        self._known.append((name, reduce))


def _reduced(values: Tensor, reduce: Reduction) -> Tensor:
    if reduce not in _SUMMED:
        return (values.amax() if reduce == "max" else values.amin()).double()
    # A sum in 16 bits would be far off, and one in 64 would first copy the tensor.
    is_narrow = values.is_floating_point() and values.element_size() < 4
    return values.sum(dtype=torch.float32 if is_narrow else None).double()


def _number(name: str, value: object) -> float:
    if not isinstance(value, SupportsFloat) or np.size(value) != 1:  # type: ignore[arg-type]
        kind = type(value).__name__
        raise UserError(f"metric {name!r} should be a number or a tensor, not a {kind}")
    return float(value)


def _require_same(name: str, reduce: Reduction, before: Reduction) -> None:
    if reduce != before:
        raise UserError(f"metric {name!r} is recorded both as a {before} and as a {reduce}")
