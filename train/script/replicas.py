"""Finds the tensors that all ranks have alike, and shares out the work of storing them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

from .layouts import in_memory_order
from .peers import Peers

SMALLEST_SHARED = 1024
"""Every rank stores its own copy of a tensor with fewer elements than this."""
_SAMPLES = 16
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Share(NamedTuple):
    """The rows of a replicated tensor that one member of its group stores."""

    name: str
    member: int
    rows: slice


def share_out(tensors: Mapping[str, Tensor], members: int) -> Iterator[Share]:
    """Puts the tensors end to end, and cuts that between rows into one even part for each member.

    So a member has few shares, however many members there are.
    """
    total, start = sum(tensor.nbytes for tensor in tensors.values()), 0
    for name in sorted(tensors):
        tensor = tensors[name]
        row, rows, row_bytes = 0, len(tensor), tensor.nbytes // len(tensor)
        while row < rows:
            member = (start + row * row_bytes) * members // total
            left = (member + 1) * total - start * members
            end = min(rows, -(-left // (row_bytes * members)))
            yield Share(name, member, slice(row, end))
            row = end
        start += tensor.nbytes


class ReplicaFinder:
    """Compares the ranks' tensors at every snapshot, so that none is taken for a replica on trust.

    A tensor that has once differed is not compared again.
    """

    def __init__(self) -> None:
        self._differing: set[str] = set()

    def find(self, tensors: Mapping[str, Tensor], peers: Peers) -> list[str]:
        """Names the tensors that are the same on every rank. Every rank must call it.

        Each is read whole. Even DDP's replicas can differ in a few rows, as those of an embedding
        with `max_norm` do.
        """
        candidates = {
            name: tensor
            for name, tensor in sorted(tensors.items())
            if tensor.is_floating_point()
            and tensor.numel() >= SMALLEST_SHARED
            and name not in self._differing
        }
        prints = list(map(_fingerprint, candidates.values()))
        digests = {
            name: _digest(f"{name} {tensor.dtype} {tensor.shape}".encode() + content)
            for (name, tensor), content in zip(candidates.items(), _read(prints), strict=True)
        }
        if not peers.all_have(_digest(repr(digests).encode())):
            everyone = peers.gather(digests)
            for theirs in everyone:
                self._differing.update(name for name, _ in theirs.items() ^ everyone[0].items())
        return [name for name in digests if name not in self._differing]


def _fingerprint(tensor: Tensor) -> Tensor:
    """Gives bytes that depend on each value and its place.

    The sample tells apart tensors of one value each, whose sums can wrap around to the same.
    """
    words = in_memory_order(tensor).view(_INTEGERS[tensor.element_size()])
    end = len(words) - len(words) % SMALLEST_SHARED
    grid = words[:end].view(-1, SMALLEST_SHARED)
    sums = [grid.sum(dim, dtype=words.dtype) for dim in (0, 1)]
    return torch.cat([words[:: len(words) // _SAMPLES + 1], *sums, words[end:]]).view(torch.uint8)


def _read(prints: Sequence[Tensor]) -> list[bytes]:
    """Brings the fingerprints to the host, with one wait for the device."""
    on_device = [each for each in prints if not each.is_cpu]
    lengths = [len(each) for each in on_device]
    fetched = iter(torch.cat(on_device).cpu().split(lengths) if on_device else ())
    return [(each if each.is_cpu else next(fetched)).numpy().tobytes() for each in prints]


def _digest(content: bytes) -> int:
    return xxhash.xxh3_64_intdigest(content) >> 1
