"""Notices a script that changes its weights between its last step and its end.

It may load the best ones, swap in their average, halve their precision, or leave its loop after an
update that it never reports. Saved as that step, they would spoil a run that is later extended.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from .layouts import in_memory_order, local
from .objects import ScriptObjects

_SAMPLES = 64


class LastWeights:
    """Keeps a few values of each weight, since a clone at every step would cost too much."""

    def __init__(self, objects: ScriptObjects) -> None:
        self._objects = objects
        self._of_models: list[Tensor] = []
        self._weights: list[Tensor] = []
        self._sample = _sample([])

    def list_anew(self) -> None:
        """Finds the models' parameters. Call it only just after the objects' `state_dict`."""
        self._of_models = self._objects.parameters()

    def note(self, updated: Iterable[Tensor]) -> None:
        """Samples those and the optimizers' parameters, with no wait for the device."""
        self._weights = list({id(each): each for each in (*self._of_models, *updated)}.values())
        self._sample = _sample(self._weights)

    def have_changed(self) -> bool:
        """Whether they differ from what `note` last saw, in more than their device."""
        self._objects.state_dict()
        if list(map(id, self._objects.parameters())) != list(map(id, self._of_models)):
            return True
        return not _sample(self._weights).cpu().equal(self._sample.cpu())


def _sample(weights: list[Tensor]) -> Tensor:
    """Gives the bytes of the middle of each, which a GPU gathers in one kernel."""
    parts = []
    for values in (in_memory_order(local(each)) for each in weights if local(each).numel()):
        start = max(0, len(values) - _SAMPLES) // 2
        parts.append(values[start : start + _SAMPLES].contiguous().view(torch.uint8))
    return torch.cat([each.to(parts[0].device) for each in parts]) if parts else torch.empty(0)
