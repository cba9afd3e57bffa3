"""A user's script with state that is easy to get wrong: `unusual.py OUTPUT STEPS`.

DDP's replicas differ in a few rows, ZeRO shards the optimizer, and tensor parallelism has uneven
shards. Moments are reset through `.data`, and one rank halves its precision after the loop.
"""

import os
import sys

import torch
import torch.distributed as dist
from cues import cue
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from outlast.run.api import Tracker

output, steps = sys.argv[1:]
rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
dist.init_process_group("gloo", os.environ.get("INIT_METHOD"), rank=rank, world_size=ranks)
torch.manual_seed(0)
# `max_norm` shortens the rows that this rank looks up.
model = DistributedDataParallel(nn.Sequential(nn.Embedding(999, 8, max_norm=1), nn.Linear(8, 200)))
zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1)
schedule = torch.optim.lr_scheduler.ExponentialLR(zero, 0.9)
split = nn.Linear(64, 65)
split = parallelize_module(split, init_device_mesh("cpu", (ranks,)), ColwiseParallel())
adam = torch.optim.Adam(split.parameters())

state = {"model": model, "zero": zero, "schedule": schedule, "split": split, "adam": adam}
tracker = Tracker(state=state)
for step in range(tracker.restore() + 1, int(steps) + 1):
    if step % 2 and adam.state:
        adam.state[split.weight]["exp_avg"].data.mul_(0.5)
    model(torch.tensor([rank + 1, rank + 991])).square().sum().backward()
    split(torch.randn(64)).square().sum().backward()
    for optimizer in (zero, adam):
        optimizer.step()
        optimizer.zero_grad()
    schedule.step()
    cue(step)
    tracker.step(step)
torch.save([model.state_dict(), split.weight.full_tensor().detach()], f"{output}-{rank}.pt")
if rank == 1:
    model.half()
dist.destroy_process_group()
