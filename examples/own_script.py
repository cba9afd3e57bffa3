"""A plain PyTorch trainer, with DDP or FSDP2, that Outlast recovers from memory.

outlast run cluster.nodes=2 cluster.spares=1 -- examples/own_script.py [--fsdp]
torchrun --nproc-per-node 2 examples/own_script.py [--fsdp]      # the same, without Outlast
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from outlast.run.api import Tracker

STEPS, BATCH = 300, 64


def main() -> None:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(0)
    model: nn.Module = nn.Sequential(
        nn.Linear(32, 512), nn.ReLU(), nn.Dropout(0.1), nn.Linear(512, 32)
    ).to(device)
    if "--fsdp" in sys.argv:
        fully_shard(model)
    else:
        model = DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    data = torch.Generator().manual_seed(dist.get_rank())  # a loader with state_dict works too

    tracker = Tracker(state={"model": model, "optimizer": optimizer, "data": data}, steps=STEPS)
    for step in range(tracker.restore() + 1, STEPS + 1):
        points = torch.randn(BATCH, 32, generator=data).to(device)
        logits, labels = model(points), points.argmax(1)  # it learns which coordinate is largest
        loss = nn.functional.cross_entropy(logits, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.6f}")
        tracker.step(step, loss, metrics={"accuracy": (logits.argmax(1) == labels).float().mean()})
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
