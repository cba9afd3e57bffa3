"""Writes a script's checkpoint as a folder that `torch.distributed.checkpoint.load` reads."""

import warnings
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.planner import WriteItem
from torch.distributed.checkpoint.state_dict_saver import save

from ...run.checkpoint.stored import CheckpointReader
from ..checkpoint.capture import read_tensor, stored_tensor
from ..checkpoint.codec import TORCH_DTYPES, decode
from .state import Stored

OWN = "outlast"
"""The key for what is not in `Tracker(state=...)`: the step, and what differs between ranks."""


def write_state(reader: CheckpointReader, folder: Path) -> None:
    """Writes each object's state under its name, with sharded tensors made whole.

    Where the ranks differ, that is the first rank's value, and each other rank's own is under
    `outlast.ranks.RANK`. Only one whole tensor is in memory at a time.
    """
    planner = _ReadingPlanner(reader)
    state, others = planner.state_of(0), {}
    for rank in range(1, reader.checkpoint.ranks):
        if own := _merge(state, planner.state_of(rank)):
            others[str(rank)] = own
    state[OWN] = {"step": reader.checkpoint.manifest.step, "ranks": others}
    # With one file for all tensors, or by copying ahead, the writer would keep them in memory.
    writer = FileSystemWriter(folder, single_file_per_rank=False, per_thread_copy_ahead=0)
    with warnings.catch_warnings(action="ignore"):  # that torch.distributed is not in use
        save(state, storage_writer=writer, planner=planner, no_dist=True)


class _ReadingPlanner(DefaultSavePlanner):
    """Plans with stand-ins for the tensors that several ranks have stored, and reads each late."""

    def __init__(self, reader: CheckpointReader) -> None:
        super().__init__()
        self._reader = reader
        self._stand_ins: dict[str, Tensor] = {}
        self._names: dict[Tensor, str] = {}

    def state_of(self, rank: int) -> dict[str, Any]:
        snapshot = self._reader.snapshot(rank)
        stored = Stored.of(snapshot)
        replicated = set(stored.replicated)

        def read(name: str) -> Tensor:
            layout = stored.layouts[name]
            if name not in replicated and not layout.sharding:
                return stored_tensor(snapshot, name)
            if name not in self._stand_ins:
                empty = torch.empty(layout.shape, dtype=TORCH_DTYPES[layout.dtype], device="meta")
                self._stand_ins[name], self._names[empty] = empty, name
            return self._stand_ins[name]

        return dict(decode(stored.tree, read))

    def resolve_data(self, write_item: WriteItem) -> Any:
        data = super().resolve_data(write_item)
        if isinstance(data, Tensor) and data in self._names:
            return read_tensor(self._reader, self._names[data])
        return data


def _merge(first: dict[Any, Any], other: dict[Any, Any]) -> dict[Any, Any]:
    """Adds to `first` what only `other` has, such as a later stage's layers. Gives what differs."""
    differing = {}
    for key, value in other.items():
        if key not in first:
            first[key] = value
        elif isinstance(value, dict) and isinstance(first[key], dict):
            if inner := _merge(first[key], value):
                differing[key] = inner
        elif not _is_same(first[key], value):
            differing[key] = value
    return differing


def _is_same(left: Any, right: Any) -> bool:
    if left is right or type(left) is not type(right):
        return left is right
    if isinstance(left, Tensor):
        return not (left.is_meta or right.is_meta) and torch.equal(left, right)
    if isinstance(left, np.ndarray):
        return np.array_equal(left, right)
    if isinstance(left, dict):
        return _is_same(list(left.items()), list(right.items()))
    if isinstance(left, list | tuple | deque):
        return len(left) == len(right) and all(map(_is_same, left, right))
    return bool(left == right)
