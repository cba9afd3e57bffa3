"""A user's script for Lightning: `with_lightning.py FOLDER [stock] [fsdp2]`."""

import os
import signal
import sys
from pathlib import Path

import lightning
import torch
from common import Stream, in_pause, in_step, save_weights, tokens
from lightning.pytorch import strategies
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.utilities import rank_zero_only
from torch.distributed.fsdp import fully_shard
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from outlast.run.link.client import AgentClient
from outlast.train.adapters import lightning as adapter


class Model(lightning.LightningModule):
    def __init__(self, plateau=False, estimates=False):
        super().__init__()
        self.plateau, self.estimates = plateau, estimates
        layers = [torch.nn.Embedding(32, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 32)]
        self.layers = torch.nn.Sequential(*layers)

    def configure_model(self):
        if self.device_mesh:
            fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])

    def loss(self, batch):
        return torch.nn.functional.cross_entropy(self.layers(batch[:, :-1]).mT, batch[:, 1:])

    def training_step(self, batch):
        in_step(self.global_step + 1)
        if self.global_step == 10 and AgentClient.current:  # as Slurm does, at a preemption
            signal.raise_signal(signal.SIGTERM)
        loss = self.loss(batch)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            in_pause("evaluation")
        self.log("validation", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        if self.plateau:
            scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
            return [optimizer], [{"scheduler": scheduler, "monitor": "validation"}]
        steps = self.trainer.estimated_stepping_batches if self.estimates else 20
        scheduler = lr_scheduler.CosineAnnealingLR(optimizer, steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Storage(TorchCheckpointIO):
    def save_checkpoint(self, *arguments, **options):
        in_pause("save")
        super().save_checkpoint(*arguments, **options)


def build(folder, stock=False, rows=14, stream=False, patience=None, kind=DataLoader, **changes):
    """An epoch has seven batches a rank, so its last step has one and the others have two."""
    lightning.seed_everything(0, workers=True, verbose=False)
    model = Model(changes.pop("plateau", False), changes.pop("estimates", False))
    data = Stream(tokens(rows)) if stream else tokens(rows)
    loader = kind(data, batch_size=2, shuffle=not stream, **changes.pop("loader", dict)())
    stopping = [EarlyStopping("validation", 9.0, patience)] if patience else []
    module = strategies if stock else adapter
    strategy = module.DDPStrategy()
    if changes.pop("fsdp2", False):
        strategy = module.ModelParallelStrategy(int(os.environ.get("WORLD_SIZE", 1)), 1)
    settings = {
        "strategy": strategy,
        "accelerator": "cpu",
        "devices": 1,
        "max_epochs": 3,
        "accumulate_grad_batches": 2,
        "callbacks": [ModelCheckpoint(folder, every_n_train_steps=6), *stopping],
        "plugins": [Storage()],
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return lightning.Trainer(**settings | changes), model, loader, DataLoader(tokens(4), 2)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: None)  # as Outlast does in a Slurm job
    folder = Path(sys.argv[1])
    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    nodes = int(os.environ["WORLD_SIZE"]) // devices
    assert rank_zero_only.rank == int(os.environ["RANK"]), "a standby imported it with no rank"
    options = {"rows": 28, "estimates": True, "devices": devices, "num_nodes": nodes}
    options["fsdp2"] = "fsdp2" in sys.argv[2:]
    trainer, model, *loaders = build(folder, "stock" in sys.argv[2:], **options)
    trainer.fit(model, *loaders)
    in_pause("end")
    save_weights(folder, model)
