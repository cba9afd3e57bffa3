"""A user's torchrun script: `steps.py FOLDER [STEPS]`. It steps until FOLDER/finish exists.

A file FOLDER/rank-N holding Python code is run once by that rank; FOLDER/always is run by all
in every step.
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from outlast.run.api import Tracker

folder = Path(sys.argv[1])
dist.init_process_group("gloo")
rank, saved = dist.get_rank(), folder / "saved"
step = int(saved.read_text()) if saved.exists() else 0
dist.barrier()
tracker = Tracker(tokens_per_step=100, flops_per_token=1e4)
finish = torch.zeros(1)
while not finish.item():
    step += 1
    loss = 1 + 1 / step
    if (once := folder / f"rank-{rank}").exists():
        code = once.read_text()
        once.unlink()
        exec(code)
    if (folder / "always").exists():
        exec((folder / "always").read_text())
    time.sleep(0.02)
    finish += (folder / "finish").exists()
    dist.all_reduce(finish)
    tracker.step(step, loss)
    if rank == 0:
        (folder / "saving").write_text(str(step))
        os.replace(folder / "saving", saved)  # noqa: PTH105
