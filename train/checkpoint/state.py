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
from ..model.names import TensorShare, named_parameters, regions_of
from ..trainer import Trainer


class ShardedState:
    def __init__(self, trainer: Trainer, model: Model) -> None:
        self._trainer, self._device = trainer, trainer.device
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
            self._adopt(master)
            tied_copy = model.tied_embeddings and names[parameter] == "output_layer.weight"
            for region in _cut(regions_of(names[parameter], model, share), start, master.numel()):
                replica = tied_copy or (is_norm(region.name) and share.rank > 0)
                self.blocks.append(Block(region, offset, replica))
                offset += region.size
        rng_bytes = {name: state.numel() for name, state in self.rng().items()}
        self.header = Header.build(dist.get_rank(), dist.get_world_size(), self.blocks, rng_bytes)

    def _adopt(self, master: Tensor) -> None:
        """Adam would make its moments in the first update, too late to restore into."""
        moments = self._adam.state[master]
        self._shards["master"].append(master)
        for part in PARTS[1:]:
            moments[part] = torch.zeros_like(master)
            self._shards[part].append(moments[part])

    def tensors(self) -> list[Tensor]:
        return [shard for part in PARTS for shard in self._shards[part]]

    def views(self, snapshot: Snapshot) -> list[Tensor]:
        """Where each of `tensors()` lies in a snapshot of this layout."""
        sizes = [shard.numel() for shard in self._shards["master"]]
        if not sizes:
            return []
        return [
            view for part in PARTS for view in torch.from_numpy(snapshot.part(part)).split(sizes)
        ]

    def rng(self) -> dict[str, Tensor]:
        states = {"cpu": torch.get_rng_state()}
        if self._device.type == "cuda":
            states["cuda"] = torch.cuda.get_rng_state()
        tracked = tensor_parallel.get_cuda_rng_tracker().get_states()
        return states | {f"megatron.{name}": state for name, state in tracked.items()}

    def fits(self, snapshot: Snapshot) -> bool:
        """Whether it was taken by this rank, in this layout, on this kind of device."""
        return snapshot.header == self.header

    def load_own(self, snapshot: Snapshot) -> None:
        private.copy_all(self.tensors(), self.views(snapshot))
        states = {name: torch.from_numpy(state.copy()) for name, state in snapshot.rng.items()}
        torch.set_rng_state(states.pop("cpu"))
        if "cuda" in states:
            torch.cuda.set_rng_state(states.pop("cuda"))
        tracked = {name.removeprefix("megatron."): state for name, state in states.items()}
        tensor_parallel.get_cuda_rng_tracker().set_states(tracked)

    def load_part(self, part: Part, read: Callable[[Region], NDArray[np.float32]]) -> None:
        blocks = iter(self.blocks)
        for shard in self._shards[part]:
            filled = 0
            while filled < shard.numel():
                values = torch.from_numpy(
                    np.require(read(next(blocks).region), requirements=["C", "W"])
                )
                shard[filled : filled + values.numel()].copy_(values.view(-1))
                filled += values.numel()

    def resume(self, step: int) -> None:
        """Sets Adam's clock, and rebuilds the model's weights from the masters."""
        for group in self._adam.param_groups:
            if isinstance(self._adam, torch.optim.AdamW):
                group["fused"] = True
                for master in group["params"]:
                    self._adam.state[master]["step"] = master.new_full((), step)
            else:  # Transformer Engine and Apex count per group
                group["step"] = step
        private.copy_masters_to_model(self._optimizer)
        for replica in self._trainer.replicas:
            replica.start_param_sync(force_sync=True)


def _cut(stacked: list[Region], start: int, count: int) -> Iterator[Region]:
    """The rectangles that hold `count` elements of a parameter, from `start` on."""
    for region in stacked:
        yield from region.flat_range(start, start + count)
        start -= region.size
