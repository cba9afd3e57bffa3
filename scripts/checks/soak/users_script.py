"""A user's own training script, which saves and resumes by itself: `users_script.py FOLDER END...`.

It trains to the last END, and leaves its weights and moments at each in FOLDER/step-END.
"""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save

from outlast.run.api import Tracker

SAVE_EVERY, STEP_SECONDS = 10, 0.05

folder, ends = Path(sys.argv[1]), [int(end) for end in sys.argv[2:]]
dist.init_process_group("gloo")
state = {"step": torch.tensor(0), "weights": torch.zeros(16), "moments": torch.zeros(16)}
if (folder / "latest").exists():
    state = load_file(folder / "latest")
dist.barrier()


def write(name: str) -> bool:
    try:
        (folder / "partial").write_bytes(save(state))
        (folder / "partial").replace(folder / name)
    except OSError:  # the disk is full
        return False
    return True


tracker = Tracker(tokens_per_step=64, flops_per_token=100)
for step in range(int(state["step"]) + 1, ends[-1] + 1):
    torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
    inputs, weights = torch.randn(32, 16), state["weights"].clone().requires_grad_()
    loss = (inputs @ weights - inputs.sum(1) - torch.randn(32)).square().mean()
    loss.backward()
    time.sleep(STEP_SECONDS)
    totals = torch.cat([weights.grad, loss.detach()[None]])
    dist.all_reduce(totals)
    state["moments"].lerp_(totals[:-1], 0.1)
    state["weights"] -= 0.002 * state["moments"]
    state["step"].fill_(step)
    tracker.step(step, totals[-1])
    if dist.get_rank() == 0:
        with tracker.pause():
            while step in ends and not write(f"step-{step}"):
                time.sleep(STEP_SECONDS)
            if step % SAVE_EVERY == 0:
                write("latest")
