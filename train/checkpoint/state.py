"""This rank's share of the fp32 masters and Adam's moments, and which weights they belong to."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from numpy.typing import NDArray
from torch import Tensor

from ...run.checkpoint.snapshot import PARTS, Block, Header, Part, Snapshot
from ...run.model.weights import Region, is_norm
from ...run.settings.schema import Model
from .. import private
from ..model.names import OUTPUT_LAYER, TensorShare, named_parameters, regions_of
from ..trainer import Trainer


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
        self._shards: dict[Part, list[Tensor]] = {part: [] for part in PARTS}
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
                replica = tied_copy or (is_norm(region.name) and share.rank > 0)
                self.blocks.append(Block(region, offset, replica))
                offset += region.size
        rng_bytes = {name: state.numel() for name, state in self.rng().items()}
        self.header = Header.build(dist.get_rank(), dist.get_world_size(), self.blocks, rng_bytes)

    def _add_master(self, master: Tensor) -> None:
        """Takes in a master and makes its moments, which Adam would make too late to restore."""
        moments = self._adam.state[master]
        self._shards["master"].append(master)
        for part in PARTS[1:]:
            moments[part] = torch.zeros_like(master)
            self._shards[part].append(moments[part])

    def tensors(self) -> list[Tensor]:
        """Gives all the masters, then the first moments, then the second."""
        return [shard for part in PARTS for shard in self._shards[part]]

    def views(self, snapshot: Snapshot) -> list[Tensor]:
        """Gives the place of each of `tensors()` in a snapshot of this layout."""
        sizes = [shard.numel() for shard in self._shards["master"]]
        if not sizes:
            return []
        return [
            view for part in PARTS for view in torch.from_numpy(snapshot.part(part)).split(sizes)
        ]

    def rng(self) -> dict[str, Tensor]:
        """Gives the state of each random generator, by name."""
        states = {"cpu": torch.get_rng_state()}
        if self._device.type == "cuda":
            states["cuda"] = torch.cuda.get_rng_state()
        tracked = tensor_parallel.get_cuda_rng_tracker().get_states()
        return states | {f"megatron.{name}": state for name, state in tracked.items()}

    def fits(self, snapshot: Snapshot) -> bool:
        """Whether the snapshot was taken by this rank, in this layout, on this kind of device."""
        return snapshot.header == self.header

    def load_own(self, snapshot: Snapshot) -> None:
        """Restores the tensors and the generators from a snapshot that `fits`."""
        private.copy_all(self.tensors(), self.views(snapshot))
        states = {name: torch.from_numpy(state.copy()) for name, state in snapshot.rng.items()}
        torch.set_rng_state(states.pop("cpu"))
        if "cuda" in states:
            torch.cuda.set_rng_state(states.pop("cuda"))
        tracked = {name.removeprefix("megatron."): state for name, state in states.items()}
        tensor_parallel.get_cuda_rng_tracker().set_states(tracked)

    def load_part(self, part: Part, read: Callable[[Region], NDArray[np.float32]]) -> None:
        """Fills the masters or a moment, rectangle by rectangle, from a source of any layout."""
        for block, shard, span in self.spans(part):
            values = np.require(read(block.region), requirements=["C", "W"])
            shard[span].copy_(torch.from_numpy(values).view(-1))

    def spans(self, part: Part) -> Iterator[tuple[Block, Tensor, slice]]:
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


def _cut(stacked: list[Region], start: int, count: int) -> Iterator[Region]:
    """Gives the rectangles that hold `count` elements of a parameter, from `start` on."""
    for region in stacked:
        yield from region.flat_range(start, start + count)
        start -= region.size
