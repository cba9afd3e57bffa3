"""The built-in trainer's state: a rank's share of the fp32 masters and of the optimizer's state."""

from collections.abc import Callable, Iterator, Mapping, Sized
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from numpy.typing import NDArray
from torch import Tensor

from ...run.checkpoint.snapshot import MASTER, Block, Counters, Snapshot
from ...run.checkpoint.stored import CheckpointReader
from ...run.directory import RunDirectory
from ...run.errors import UserError
from ...run.journal.events import Notice
from ...run.link.client import ControlClient
from ...run.link.messages import JournalEvent
from ...run.model.weights import Region, WeightSource, weight_table
from ...run.settings import Settings
from ...run.settings.schema import Model
from .. import private
from ..model.initial import SeededWeights
from ..model.names import OUTPUT_LAYER, TensorShare, named_parameters, regions_of
from ..trainer import Trainer
from .attached import ModelBuffers, TrackedObjects
from .capture import Capture, Stateful, copy_all, part_views
from .restoring import RestoredFrom, restore


class ShardedState:
    """The tensors that a snapshot holds, and the means to fill them again.

    Megatron's distributed optimizer gives each rank a flat slice of some parameters. `blocks` says
    which rectangles of which named weights those slices are, so that a checkpoint can be resharded
    for any layout.
    """

    def __init__(self, trainer: Trainer, model: Model) -> None:
        self._trainer = trainer
        self._device = trainer.device
        (self._optimizer,) = trainer.optimizer.chained_optimizers
        self._adam = self._optimizer.optimizer
        # An optimizer makes its state at its first step, which is too late to restore it.
        self._optimizer.init_state_fn(self._adam, self._optimizer.config)
        self._shards: dict[str, list[Tensor]] = {MASTER: []}
        self.blocks: list[Block] = []
        share = TensorShare(
            parallel_state.get_tensor_model_parallel_rank(),
            parallel_state.get_tensor_model_parallel_world_size(),
        )
        names = {p: name for chunk in trainer.chunks for name, p in named_parameters(chunk)}
        offset = 0
        for parameter, start, master in private.master_shards(self._optimizer):
            self._add_master(master)
            tied_copy = model.tied_embeddings and names[parameter] == OUTPUT_LAYER
            for region in _cut(regions_of(names[parameter], model, share), start, master.numel()):
                is_whole = weight_table(model)[region.name].split is None
                replica = tied_copy or (is_whole and share.rank > 0)
                self.blocks.append(Block(region, offset, replica))
                offset += region.size
        self._tensor_size = share.size
        self._buffers = ModelBuffers(trainer.chunks, share.rank, share.size)
        self._tracked = TrackedObjects(self._device)

    def _add_master(self, master: Tensor) -> None:
        """Takes in a master, and each tensor that the optimizer keeps for it as a part."""
        for part, tensor in {MASTER: master, **self._adam.state[master]}.items():
            if (tensor.shape, tensor.dtype) != (master.shape, torch.float32):
                raise TypeError(f"the optimizer's {part} is not one fp32 number for each weight")
            self._shards.setdefault(part, []).append(tensor)

    def track(self, objects: Mapping[str, Stateful]) -> None:
        """Has every snapshot hold these objects' state. Call it before `restore`.

        In the same layout each rank gets its own state back, and in another, rank 0's.
        """
        self._tracked.objects.update(objects)

    def restore(
        self, in_memory: Snapshot | None, client: ControlClient
    ) -> tuple[Counters, RestoredFrom]:
        """Fills the state and rebuilds the model's weights. Every rank must call it."""
        settings = self._trainer.settings
        counters, source = restore(self, in_memory, RunDirectory.of(settings), client)
        if source == "start":
            self.load_part(MASTER, _initial_weights(settings).read)
            self._buffers.reset()
        self.resume(counters.step)
        if client.assignment.rank == 0:
            for text in self._tracked.notices:
                client.send(JournalEvent(Notice("warning", text)))
        return counters, source

    def capture(self) -> Capture:
        tree, tensors = self._tracked.capture()
        values = {"tracked": tree, "tensor_parallel": self._tensor_size}
        tensors |= self._buffers.capture()
        return Capture(tensors, values, self.rng(), self.blocks, self._shards)

    def tensors(self) -> list[Tensor]:
        """Gives all the masters, and then each of the optimizer's parts."""
        return [shard for shards in self._shards.values() for shard in shards]

    def views(self, snapshot: Snapshot) -> list[Tensor]:
        """Gives the place of each of `tensors()` in a snapshot of this layout."""
        return part_views(snapshot, self._shards)

    def rng(self) -> dict[str, Tensor]:
        """Gives the state of each random generator, by name."""
        states = {"cpu": torch.get_rng_state()}
        if self._device.type == "cuda":
            states["cuda"] = torch.cuda.get_rng_state()
        tracked = tensor_parallel.get_cuda_rng_tracker().get_states()
        return states | {f"megatron.{name}": state for name, state in tracked.items()}

    def fits(self, snapshot: Snapshot) -> bool:
        """Whether the snapshot was taken by this rank, in this layout, on this kind of device."""
        index = snapshot.header.index
        return (
            (index.rank, index.ranks) == (dist.get_rank(), dist.get_world_size())
            and list(index.blocks) == self.blocks
            and _lengths(snapshot.rng) == _lengths(self.rng())
            and self._buffers.fits(snapshot)
        )

    def load_own(self, snapshot: Snapshot) -> None:
        """Restores everything from a snapshot that `fits`."""
        self._check_parts(snapshot)
        copy_all(self.tensors(), self.views(snapshot))
        self._buffers.load_own(snapshot)
        self._tracked.load(snapshot, (snapshot.values or {}).get("tracked"))
        states = {name: torch.from_numpy(state.copy()) for name, state in snapshot.rng.items()}
        torch.set_rng_state(states.pop("cpu"))
        if "cuda" in states:
            torch.cuda.set_rng_state(states.pop("cuda"))
        tracked = {name.removeprefix("megatron."): state for name, state in states.items()}
        tensor_parallel.get_cuda_rng_tracker().set_states(tracked)

    def load_resharded(self, reader: CheckpointReader) -> None:
        """Restores all but the generators, whose state has no meaning in another layout."""
        first = reader.snapshot(0)
        values = first.values or {}  # version 1 has none
        self._check_parts(first)
        for part in self._shards:
            self.load_part(part, partial(reader.read, part=part))
        self._buffers.load_resharded(reader, values.get("tensor_parallel", self._tensor_size))
        self._tracked.load(first, values.get("tracked"))
        if self._tracked.objects and dist.get_rank() == 0:
            # The last rank differs from the first in stage, replica and every other way.
            self._tracked.note_differences(first, reader.snapshot(reader.checkpoint.ranks - 1))

    def _check_parts(self, snapshot: Snapshot) -> None:
        index = snapshot.header.index
        if index.blocks and self.blocks and set(index.parts) != self._shards.keys():
            raise UserError(
                f"step {snapshot.counters.step} was saved with another optimizer: it holds "
                f"{', '.join(index.parts)}, and this one needs {', '.join(self._shards)}"
            )

    def load_part(self, part: str, read: Callable[[Region], NDArray[np.float32]]) -> None:
        """Fills the masters or a moment, rectangle by rectangle, from a source of any layout."""
        for block, shard, span in self.spans(part):
            values = np.require(read(block.region), requirements=["C", "W"])
            shard[span].copy_(torch.from_numpy(values).view(-1))

    def spans(self, part: str) -> Iterator[tuple[Block, Tensor, slice]]:
        """Gives each block, the flat tensor of this part that holds it, and where in that it is."""
        blocks = iter(self.blocks)
        for shard in self._shards[part]:
            start = 0
            while start < shard.numel():
                block = next(blocks)
                yield block, shard, slice(start, start + block.region.size)
                start += block.region.size

    def resume(self, step: int) -> None:
        """Sets Adam's step count, and rebuilds the model's weights from the masters."""
        for group in self._adam.param_groups:
            if isinstance(self._adam, torch.optim.AdamW):
                group["fused"] = True
                for master in group["params"]:
                    self._adam.state[master]["step"] = master.new_full((), step)
            else:  # Transformer Engine and Apex count per group
                group["step"] = step
        private.copy_masters_to_model(self._optimizer)
        for ddp_chunk in self._trainer.ddp_chunks:
            ddp_chunk.start_param_sync(force_sync=True)


def _initial_weights(settings: Settings) -> WeightSource:
    if settings.model.init_from is None:
        return SeededWeights(settings.model, settings.run.seed)
    from ..convert.sources import open_weights

    return open_weights(settings)


def _lengths(states: Mapping[str, Sized]) -> dict[str, int]:
    return {name: len(state) for name, state in states.items()}


def _cut(stacked: list[Region], start: int, count: int) -> Iterator[Region]:
    """Gives the rectangles that hold `count` elements of a parameter, from `start` on."""
    for region in stacked:
        yield from region.flat_range(start, start + count)
        start -= region.size
