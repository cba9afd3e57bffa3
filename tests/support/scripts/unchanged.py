"""An ordinary DistributedDataParallel script that knows nothing of Outlast.

`unchanged.py FOLDER`: rank 1 hangs in the first run, and rank 0 leaves a result in the second.
"""

import sys
import threading
from pathlib import Path

import torch
import torch._dynamo  # or DDP imports it between two collectives, for longer than the test's limit
import torch.distributed as dist

folder = Path(sys.argv[1])
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
for step in range(10):
    if step == 5 and dist.get_rank() == 1 and not (folder / "hung").exists():
        (folder / "hung").touch()
        threading.Event().wait()
    model(torch.ones(4)).sum().backward()
if dist.get_rank() == 0:
    result = (folder / "result").open("w")  # left open, as scripts do
    result.write(f"{dist.get_world_size()} {sys.argv[2:]}")
