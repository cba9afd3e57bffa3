"""A DDP script with state: `steered.py FOLDER`. It steps until FOLDER/finish exists.

Each step adds 1 to every weight. FOLDER/nan spoils one update, though not its loss, and
FOLDER/slow-NODE slows that node.
"""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from outlast.run.api import Tracker
from outlast.run.link.client import AgentClient

folder = Path(sys.argv[1])
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2048, 1, bias=False))
torch.nn.init.zeros_(model.module.weight)
optimizer = torch.optim.SGD(model.parameters(), lr=1)
tracker = Tracker(state={"model": model, "optimizer": optimizer})
step, finish = tracker.restore(), torch.zeros(1)
print(f"going on after step {step}")
while not finish.item():
    step += 1
    is_slow = (folder / f"slow-{AgentClient.current.assignment.node}").exists()
    time.sleep(0.2 if is_slow else 0.02)
    (loss := model(-torch.ones(2048)).sum()).backward()
    if dist.get_rank() == 1 and (folder / "nan").exists():
        (folder / "nan").unlink()
        model.module.weight.grad[0, 77] = torch.nan
    optimizer.step()
    optimizer.zero_grad()
    finish += (folder / "finish").exists()
    dist.all_reduce(finish)
    tracker.step(step, loss)
dist.destroy_process_group()
