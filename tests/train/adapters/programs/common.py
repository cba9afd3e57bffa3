"""What the scripts for the three trainers share."""

import json
import os
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor

from outlast.run.link.client import AgentClient


def tokens(rows):
    return list(torch.randint(1, 32, (rows, 8), generator=torch.Generator().manual_seed(rows)))


class Stream(torch.utils.data.IterableDataset):
    """Data that has no length."""

    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def in_step(step):
    """Lets the test hold the step, which must not be taken for a pause."""
    if client := AgentClient.current:
        from cues import cue

        assert client.phase != "paused"
        cue(step)


def in_pause(what):
    """Leaves a mark that `what` has happened while the watchdog gave it time."""
    if client := AgentClient.current:
        assert client.phase == "paused", f"{what} would look like a hang"
        (Path(os.environ["OUTLAST_TEST_CUES"]) / f"paused-{what}").touch()


def save_weights(folder, model, losses=None):
    weights = {
        name: (each.full_tensor() if isinstance(each, DTensor) else each).cpu().clone()
        for name, each in model.state_dict().items()
    }
    if os.environ["RANK"] == "0":
        folder.mkdir(exist_ok=True)
        save_file(weights, folder / "weights.safetensors")
        (folder / "losses.json").write_text(json.dumps(losses))
