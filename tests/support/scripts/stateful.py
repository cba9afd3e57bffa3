"""A user's script with state: `stateful.py OUTPUT STEPS [KIND,…]`. A kind is ddp, fsdp or hsdp.

It trains one model of each kind side by side, on shuffled data and with dropout, and then writes
all that it has to OUTPUT-RANK.pt. It changes much of its state long before the optimizer steps.
"""

import os
import random
import sys

import numpy as np
import torch
import torch.distributed as dist
from cues import cue
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils._pytree import tree_map_only

from outlast.run.api import Tracker


class Loader:
    """Shuffles each epoch. Every rank has other data, and keeps a tensor that is nearly all 0."""

    def __init__(self, rank):
        self.data = torch.randn(32, 48, generator=torch.Generator().manual_seed(rank))
        self.order, self.seen = [], torch.zeros(4096)
        self.seen[rank + 1] = 1

    def __next__(self):
        self.order = self.order or random.sample(range(32), 32)
        batch, self.order = self.order[:8], self.order[8:]
        return self.data[batch] + torch.from_numpy(np.random.randn(8, 48)).float() / 10

    def state_dict(self):
        return {"order": self.order, "seen": self.seen}

    def load_state_dict(self, state):
        self.order, self.seen = state["order"], state["seen"]


def build(kind, device):
    layers = [nn.Linear(48, 101), nn.BatchNorm1d(101), nn.ReLU(), nn.Dropout(0.2)]
    model = nn.Sequential(*layers, nn.Linear(101, 101), nn.ReLU(), nn.Linear(101, 48)).to(device)
    if kind == "ddp":
        return DistributedDataParallel(model, bucket_cap_mb=0.02)
    ranks = dist.get_world_size()
    shape, names = ((ranks,), ("shard",)) if kind == "fsdp" else ((ranks, 1), ("copy", "shard"))
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=names)
    fully_shard(model[4], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).cpu()


def main(output, steps, kinds="ddp,fsdp,hsdp"):
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    backend = "gloo" if device.type == "cpu" else "nccl"
    dist.init_process_group(backend, os.environ.get("INIT_METHOD"), rank=rank, world_size=ranks)
    torch.manual_seed(0)
    models = {kind: build(kind, device) for kind in kinds.split(",")}
    optimizers = {kind: torch.optim.AdamW(models[kind].parameters(), 1e-2) for kind in models}
    schedules = {k: torch.optim.lr_scheduler.ExponentialLR(optimizers[k], 0.9) for k in models}
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(rank + 1)
    state = {"loader": (loader := Loader(rank)), "noise": (noise := torch.Generator())}
    for kind in models:
        state[kind] = models[kind]
        state |= {f"{kind}_optimizer": optimizers[kind], f"{kind}_schedule": schedules[kind]}
    if "ddp" in models:
        state["average"] = AveragedModel(models["ddp"].module, multi_avg_fn=get_ema_multi_avg_fn())

    tracker = Tracker(state=state, resizable="RESIZABLE" in os.environ, tokens_per_step=8 * ranks)
    for step in range(tracker.restore() + 1, int(steps) + 1):
        batch = (next(loader) * (1 + torch.rand(1, generator=noise))).to(device)
        batch += torch.rand_like(batch) / 10  # the emulated GPU's dropout draws on the CPU
        if "ddp" in models:
            models["ddp"].module[0].weight.data.mul_(0.99)
            state["average"].update_parameters(models["ddp"].module)
        for kind, model in models.items():
            loss = (model(batch) - batch).square().mean()
            loss.backward()
            optimizers[kind].step()
            optimizers[kind].zero_grad()
            schedules[kind].step()
        print(f"this is rank {rank} at step {step}")
        cue(step)
        tracker.step(
            step, loss, metrics={"rank": rank} | ({"last": 7} if rank == ranks - 1 else {})
        )

    ended = {"loader": loader.state_dict()}
    for kind in models:
        ended[kind], ended[f"{kind}_optimizer"] = get_state_dict(models[kind], optimizers[kind])
    if "average" in state:
        ended["average"] = state["average"].state_dict()
    torch.save(tree_map_only(torch.Tensor, whole, ended), f"{output}-{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
