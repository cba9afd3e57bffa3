"""One rank's share of a script's state: what its snapshots hold, and how that is loaded again."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from ...run.checkpoint.snapshot import Piece, Snapshot
from ...run.checkpoint.stored import CheckpointReader
from ...run.errors import UserError
from ...run.text import plural
from ..checkpoint.capture import Capture, piece_of, read_tensor, stored_tensor
from ..checkpoint.codec import Encoded, decode, encode
from .ddp import Buckets
from .layouts import Allocator, Sharding, TensorLayout, address, local
from .objects import Generators, ScriptObjects
from .peers import GroupPeers, Peers
from .replicas import SMALLEST_SHARED, ReplicaFinder, share_out
from .updates import Updates


class Stored(msgspec.Struct):
    """What a script's snapshot holds beside its tensors."""

    names: list[str]
    """The keys of `Tracker(state=...)`."""
    tree: Any
    layouts: dict[str, TensorLayout]
    """Every tensor of the tree, whichever rank stores it."""
    replicated: list[str]
    """The plain tensors that all ranks had alike, and that they stored together."""
    generators: list[Any]
    gradient_orders: list[list[int]]

    @classmethod
    def of(cls, snapshot: Snapshot) -> "Stored":
        return msgspec.convert(snapshot.values, cls)


class ScriptState:
    """A script's `RankState`. A rank stores its own tensors, and a part of the replicated ones."""

    def __init__(
        self,
        objects: ScriptObjects,
        group: GroupPeers,
        updates: Updates,
        buckets: list[Buckets],
        resizable: bool,
    ) -> None:
        self.peers: Peers = group
        """With whom `capture` compares the replicas."""
        self.earlier_generators: Generators | None = None
        """If set, `capture` stores these in place of the present ones."""
        self._objects = objects
        self._group = group
        self._updates = updates
        self._buckets = buckets
        self._resizable = resizable
        self._replicas = ReplicaFinder()

    def encode(self) -> Encoded:
        """Gives the state with its tensors as they are, or raises NotStorable."""
        return encode(self._objects.state_dict(), borrow=lambda _: True)

    @torch.no_grad()
    def capture(self) -> Capture:
        """Gives this rank's share. Every rank must call it."""
        tree, tensors = self.encode()
        # These come second, since a loader's `state_dict` may draw a seed.
        generators = self.earlier_generators or Generators.now()
        replicated = self._find_replicated(tensors)
        own, pieces = dict(tensors), {}
        for group, names in _replica_groups(tensors, replicated).items():
            shards = {name: local(own.pop(name)) for name in names}
            member, members = self._place_in(group)
            for share in share_out(shards, members):
                if share.member == member:
                    own[share.name] = shards[share.name][share.rows]
                    pieces[share.name] = _piece_from(tensors[share.name], share.rows.start)
        guarded = self._updates.guarded()
        later = _lazy_clones({n: own[n] for n in own if address(tensors[n]) in guarded})
        pieces |= {n: piece_of(each) for n in later if isinstance(each := own[n], DTensor)}
        stored = Stored(
            self._objects.names,
            None,
            {name: TensorLayout.of(tensor) for name, tensor in tensors.items()},
            replicated,
            generators.others,
            [each.order for each in self._buckets],
        )
        return Capture(
            tensors=own | later,
            values=msgspec.to_builtins(stored) | {"tree": tree},
            rng=generators.of_torch,
            pieces=pieces,
            at_once=own.keys() - later.keys(),
            release=partial(_release, later.values()),
        )

    def fits(self, snapshot: Snapshot) -> bool:
        index = snapshot.header.index
        if (index.rank, index.ranks) != (self._group.rank, self._group.count):
            return False
        stored = Stored.of(snapshot).layouts
        return all(
            stored[name].sharding == (Sharding.of(each) if isinstance(each, DTensor) else None)
            for name, each in self.encode().tensors.items()
            if name in stored
        )

    def load_own(self, snapshot: Snapshot) -> None:
        def fill(stored: Stored, tensors: Mapping[str, Tensor]) -> None:
            groups = _replica_groups(tensors, stored.replicated)
            for name in tensors.keys() - {name for names in groups.values() for name in names}:
                local(tensors[name]).copy_(stored_tensor(snapshot, name))
            for group, names in groups.items():
                self._exchange({name: local(tensors[name]) for name in names}, group, snapshot)

        self._load(snapshot, fill)

    def load_resharded(self, reader: CheckpointReader) -> None:
        rank, ranks, before = self._group.rank, self._group.count, reader.checkpoint.ranks
        if ranks != before and not self._resizable:
            raise UserError(
                f"{reader.checkpoint.folder} was saved by {plural(before, 'rank')}, and the run "
                f"now has {ranks}. Go on with {before}, or pass resizable=True to Tracker if the "
                "script's batches and loader can change their number of ranks."
            )
        nearest = reader.snapshot(rank % before)

        def fill(stored: Stored, tensors: Mapping[str, Tensor]) -> None:
            replicated = set(stored.replicated)
            for name, tensor in tensors.items():
                shard = local(tensor)
                if not shard.numel():
                    continue
                if name in replicated or stored.layouts[name].sharding:
                    offset = piece_of(tensor).offset if isinstance(tensor, DTensor) else None
                    shard.copy_(read_tensor(reader, name, offset, shard.shape))
                elif isinstance(tensor, DTensor):
                    raise UserError(f"{name} is a DTensor now, and was not when it was saved")
                else:
                    shard.copy_(stored_tensor(nearest, name))

        fresh = Generators.now()
        self._load(nearest, fill)
        if rank >= before:  # two ranks must not draw the same numbers
            fresh.apply()

    def _load(
        self, snapshot: Snapshot, fill: Callable[[Stored, Mapping[str, Tensor]], None]
    ) -> None:
        """Makes the tensors that the snapshot describes, has them filled, and loads the objects."""
        stored, step = Stored.of(snapshot), snapshot.counters.step
        self._objects.require_names(stored.names, step)
        for buckets, order in zip(self._buckets, stored.gradient_orders, strict=False):
            buckets.play_back(order, step)
        with torch.no_grad():
            allocator = Allocator(self.encode().tensors)
            tensors = {name: allocator.allocate(name, its) for name, its in stored.layouts.items()}
            fill(stored, tensors)
        self._objects.load_state_dict(decode(stored.tree, tensors.__getitem__))
        of_torch = {name: torch.from_numpy(state.copy()) for name, state in snapshot.rng.items()}
        Generators(of_torch, stored.generators).apply()

    def _find_replicated(self, tensors: Mapping[str, Tensor]) -> list[str]:
        if self._group.count == 1:
            return []
        plain = {name: each for name, each in tensors.items() if not isinstance(each, DTensor)}
        return self._replicas.find(plain, self.peers)

    def _place_in(self, group: "_ReplicaGroup") -> tuple[int, int]:
        """Gives this rank's number in the group, and the group's size."""
        if group is None:
            return self._group.rank, self._group.count
        mesh, dim = group
        return mesh.get_coordinate()[dim], mesh.shape[dim]

    def _exchange(
        self, shards: Mapping[str, Tensor], group: "_ReplicaGroup", snapshot: Snapshot
    ) -> None:
        """Fills replicated tensors, each part of them from the member that has stored it."""
        member, members = self._place_in(group)
        process_group = group and group[0].get_group(group[1])
        for share in share_out(shards, members):
            rows = shards[share.name][share.rows]
            if share.member == member:
                rows.copy_(stored_tensor(snapshot, share.name))
            sent = rows.to(rows.device if group else self._group.device).contiguous()
            content = sent.view(-1).view(torch.uint8)
            dist.broadcast(content, group=process_group, group_src=share.member)
            if sent is not rows:
                rows.copy_(sent)


type _ReplicaGroup = tuple[Any, int] | None
"""The ranks along one dimension of a device mesh, or None for all ranks."""


def _replica_groups(
    tensors: Mapping[str, Tensor], replicated: list[str]
) -> dict[_ReplicaGroup, list[str]]:
    """Names the tensors whose storing is shared out, by the ranks that have them alike."""
    groups: dict[_ReplicaGroup, list[str]] = defaultdict(list, {None: replicated})
    for name, tensor in tensors.items():
        if isinstance(tensor, DTensor) and local(tensor).numel() >= SMALLEST_SHARED:
            mesh = tensor.device_mesh
            for dim, placement in enumerate(tensor.placements):
                if placement.is_replicate() and mesh.shape[dim] > 1:
                    groups[mesh, dim].append(name)
                    break
    return groups


def _piece_from(tensor: Tensor, row: int) -> Piece:
    """Gives the place in the whole tensor of this rank's values from one of its rows on."""
    first, *rest = piece_of(tensor).offset if isinstance(tensor, DTensor) else [0] * tensor.ndim
    return Piece(tuple(tensor.shape), (first + row, *rest))


def _lazy_clones(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Gives clones that share the tensors' memory, until the script writes to those.

    So a script may reset its optimizer's moments during the copy, even through `.data`.
    """
    clones = {}
    for name, tensor in tensors.items():
        with suppress(RuntimeError):  # torch cannot share pinned memory, or NumPy's, in this way
            clones[name] = torch._lazy_clone(local(tensor))
    return clones


def _release(clones: Iterable[Tensor]) -> None:
    """Gives the tensors their memory back, so that the next update does not copy them."""
    for each in clones:
        each.set_()  # type: ignore[call-overload]
