"""Resumes a trainer from every step of many set-ups, in one process: `every_step.py TRAINER DIR`.

A run of real ranks can afford three restarts. Here a stand-in for the Tracker keeps the encoded
states in a dict, so that hundreds cost a few seconds. It prints what it found as JSON.
"""

import contextlib
import json
import logging
import os
import sys
import warnings
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from outlast.run.errors import UserError
from outlast.train.adapters import reporter
from outlast.train.adapters.generators import get_generators, set_generators
from outlast.train.checkpoint.codec import decode, encode

FOLDERS = (Path(sys.argv[2]) / str(number) for number in count())


class KeptInDict:
    start = 0
    snapshots = None
    reported = None

    def __init__(self, *, state, **_):
        self.state = state

    def restore(self):
        encode({name: each.state_dict() for name, each in self.state.items()})
        if self.start:
            tree, tensors = self.snapshots[self.start]
            saved, generators = decode(tree, lambda name: tensors[name].clone())
            for name, each in self.state.items():
                each.load_state_dict(saved[name])
            set_generators(None, generators)
        return self.start

    def step(self, step, loss, **_):
        self.reported.append([step, float(loss)])
        if not self.start:
            saved = {name: each.state_dict() for name, each in self.state.items()}
            self.snapshots[step] = encode([saved, get_generators(None)])

    pause = staticmethod(contextlib.nullcontext)


def run(train, start=0, **options):
    KeptInDict.start, KeptInDict.reported = start, []
    if not start:
        KeptInDict.snapshots = {}
    model, facts = train(next(FOLDERS), **options)
    return encode(model.state_dict()).tensors, facts, KeptInDict.reported


def sweep(train, longer=None, **options):
    """Gives the steps made, and those from which a run differs from the trainer's own.

    With `longer`, the runs that resume have those further options.
    """
    final = options | (longer or {})
    weights, facts, _ = run(train, stock=True, **final)

    def is_same(its_weights, its_facts, _):
        return all(map(torch.equal, weights.values(), its_weights.values())) and its_facts == facts

    *_, reported = whole = run(train, **options)
    differs = [] if longer or is_same(*whole) else [0]
    for start, _ in reported:
        resumed = run(train, start, **final)
        if not (is_same(*resumed) and (longer or resumed[2] == reported[start:])):
            differs.append(start)
    return {"steps": [step for step, _ in reported], "differs": differs}


def refusal(train, **options):
    try:
        run(train, **options)
    except UserError as error:
        return str(error)
    return None


def huggingface():
    from with_huggingface import build

    def train(folder, change=lambda trainer: None, resume=None, **options):
        trainer = build(folder, **options)
        change(trainer)
        trainer.train(resume)
        logged = [each for each in trainer.state.log_history if "train_runtime" not in each]
        kept = ("step", "epoch", "loss", "eval_loss", "learning_rate")
        return trainer.model, [[each.get(name) for name in kept] for each in logged]

    def ignoring_own_checkpoint(folder, **options):
        return train(folder, resume="checkpoint-6" if KeptInDict.start else None, **options)

    by_epoch = {"eval_strategy": "epoch", "save_strategy": "epoch"}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss"}
    plateau = {"patience": 0, "threshold": 0.9}
    sweeps = {
        "epochs": sweep(ignoring_own_checkpoint),
        "stream": sweep(train, stream=True, rows=12, max_steps=7),
        "plateau": sweep(
            train,
            lr_scheduler_type="reduce_lr_on_plateau",
            lr_scheduler_kwargs=plateau,
            metric_for_best_model="loss",
            **by_epoch,
        ),
        "early stop": sweep(train, patience=2, eval_steps=2, save_steps=2, **best),
        "by length": sweep(
            train,
            change=as_dicts,
            train_sampling_strategy="group_by_length",
            num_train_epochs=2,
        ),
        "made longer": sweep(train, {"max_steps": 6}, max_steps=3, lr_scheduler_type="constant"),
    }
    refusals = {
        "DeepSpeed": refusal(train, change=lambda t: setattr(t, "is_deepspeed_enabled", True)),
        "auto_find_batch_size": refusal(train, auto_find_batch_size=True),
        "enable_jit_checkpoint": refusal(train, enable_jit_checkpoint=True),
        "resume_from_checkpoint": refusal(train, resume=True),
        "second call": refusal(train, change=lambda trainer: trainer.train()),
    }
    with patch.dict(os.environ):
        alone = refusal(train, change=lambda _: os.environ.update(WORLD_SIZE="2"))
    refusals["a model of its own"] = alone
    return sweeps, refusals


def as_dicts(trainer):
    collate = trainer.data_collator
    trainer.train_dataset = [{"input_ids": row} for row in trainer.train_dataset]
    trainer.eval_dataset = trainer.train_dataset[:2]
    trainer.data_collator = lambda rows: collate([row["input_ids"] for row in rows])


def lightning():
    from lightning.pytorch.callbacks import WeightAveraging
    from with_lightning import build

    def train(folder, ckpt_path=None, loaders=lambda loader: loader, fits=1, **options):
        trainer, model, loader, validation = build(folder, **options)
        for _ in range(fits):
            trainer.fit(model, loaders(loader), validation, ckpt_path=ckpt_path)
        logged_step = trainer.fit_loop.epoch_loop.state_dict()["state_dict"]
        return model, [trainer.global_step, trainer.current_epoch, logged_step]

    train(own := next(FOLDERS), stock=True, max_steps=7)
    (checkpoint,) = own.glob("*.ckpt")

    def ignoring_own_checkpoint(folder, **options):
        return train(folder, ckpt_path=checkpoint if KeptInDict.start else None, **options)

    def seeded():
        return {"generator": torch.Generator().manual_seed(1)}

    def with_its_sampler(data, batch_size, shuffle, **options):
        sampler = StatefulDistributedSampler(data, shuffle=shuffle)
        return StatefulDataLoader(data, batch_size, sampler=sampler, **options)

    def one_worker():
        return {"num_workers": 1}

    alone = {"use_distributed_sampler": False}
    sweeps = {
        "epochs": sweep(ignoring_own_checkpoint, estimates=True),
        "fsdp2": sweep(ignoring_own_checkpoint, fsdp2=True, max_epochs=2),
        "steps": sweep(train, max_steps=10, val_check_interval=2),
        "workers": sweep(train, max_epochs=2, loader=one_worker),
        "stateful workers": sweep(train, max_epochs=2, loader=one_worker, kind=with_its_sampler),
        "global shuffle": sweep(train, **alone),
        "own generator": sweep(train, loader=seeded, **alone),
        "stateful": sweep(train, kind=with_its_sampler),
        "stateful shuffle": sweep(train, kind=StatefulDataLoader, **alone),
        "stream": sweep(train, stream=True),
        "stateful stream": sweep(train, stream=True, kind=StatefulDataLoader),
        "plateau": sweep(train, plateau=True, max_epochs=-1, max_steps=14),
        "early stop": sweep(train, patience=2, max_epochs=9),
        "made longer": sweep(train, {"max_epochs": 2}, max_epochs=1),
    }
    refusals = {
        "ckpt_path": refusal(train, ckpt_path=checkpoint),
        "several training loaders": refusal(train, loaders=lambda loader: [loader, loader]),
        "WeightAveraging": refusal(train, callbacks=[WeightAveraging()]),
        "estimated_stepping_batches": refusal(train, stream=True, estimates=True, max_steps=3),
        "second call": refusal(train, fits=2),
        "StatefulDistributedSampler": refusal(train, kind=StatefulDataLoader),
    }
    return sweeps, refusals


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    reporter.Tracker, reporter.AgentClient = KeptInDict, SimpleNamespace(current=True)
    if sys.argv[1] == "lightning":
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with contextlib.redirect_stdout(None):
        sweeps, refusals = {"huggingface": huggingface, "lightning": lightning}[sys.argv[1]]()
    print(json.dumps({"sweeps": sweeps, "refusals": refusals}))
