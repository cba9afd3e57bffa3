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


class Loader:
    """Draws this rank's batches of points, each labelled with its largest coordinate."""

    def __init__(self, rank: int) -> None:
        self.generator = torch.Generator().manual_seed(rank)

    def batch(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        points = torch.randn(BATCH, 32, generator=self.generator).to(device)
        return points, points.argmax(1)

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {"generator": self.generator.get_state()}

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        self.generator.set_state(state["generator"])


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
    loader = Loader(dist.get_rank())

    tracker = Tracker(state={"model": model, "optimizer": optimizer, "loader": loader}, steps=STEPS)
    for step in range(tracker.restore() + 1, STEPS + 1):
        points, labels = loader.batch(device)
        logits = model(points)
        loss = nn.functional.cross_entropy(logits, labels)
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        optimizer.zero_grad()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.6f}")
        tracker.step(step, loss, metrics={"accuracy": (logits.argmax(1) == labels).float().mean()})
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
