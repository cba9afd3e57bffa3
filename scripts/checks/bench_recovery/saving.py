"""How long a save of over 1 GB blocks training, against a plain copy and a synchronous save."""

import time
from pathlib import Path
from statistics import median

import numpy as np

from outlast.run.checkpoint.snapshot import seal
from outlast.run.journal import events as ev
from outlast.run.system.files import write_atomically
from support.runs import Run

from .common import table, target

EVERY, SAVES = 10, 6
MODEL = [
    "model.hidden=1024",
    "model.ffn=4096",
    "model.layers=6",
    "model.heads=8",
    "model.kv_heads=2",
]
BATCH = ["train.seq_len=16", "train.global_batch=1", "train.micro_batch=1", "optimizer.lr=1e-4"]


def baselines(size: int, folder: Path) -> tuple[float, float]:
    """Both on memory that is already touched. The synchronous save needs no copy first."""
    state, copy = np.ones(size, np.uint8), np.ones(size, np.uint8)
    copies, saves = [], []
    for _ in range(SAVES - 1):
        began = time.perf_counter()
        np.copyto(copy, state)
        copies.append(time.perf_counter() - began)
        began = time.perf_counter()
        seal(state.data)
        write_atomically(folder / "synchronous", state.data)
        saves.append(time.perf_counter() - began)
    return median(copies), median(saves)


def measure(folder: Path) -> bool:
    saving = [
        f"checkpoint.every_steps={EVERY}",
        "checkpoint.memory_every_steps=0",
        "checkpoint.keep=1",
    ]
    with Run(folder / "run") as run:
        steps = f"train.steps={EVERY * SAVES}"
        run.start(
            "toy", *MODEL, *BATCH, *saving, steps, "train.device=cpu", "recovery.standby=false"
        )
        run.process.wait()
        by_step = {step.step: step for step in run.finish().events(ev.Step)}
        saves = run.events(ev.Saved)
    # A save's blocking shows in the step after it, which its copy runs beside.
    after = [by_step[saved.step + 1] for saved in saves[:-1]]
    before = [by_step[saved.step] for saved in saves[:-1]]
    blocked = median(step.save_seconds for step in after)
    slowed = median(s.seconds + s.save_seconds for s in after) - median(s.seconds for s in before)
    copy, synchronous = baselines(saves[0].bytes, folder)
    table(
        [f"{saves[0].bytes / 1e9:.2f} GB, median of {len(after)}", "Seconds"],
        [
            ["Training is blocked", blocked],
            ["The step after a save is longer, blocking included", slowed],
            ["A plain memory copy", copy],
            ["A synchronous save (checksum, write, fsync)", synchronous],
            ["Until the checkpoint is committed", median(saved.seconds for saved in saves)],
        ],
    )
    return all(
        [
            target(f"blocks for {blocked / copy:.2g} times a copy (1.5)", blocked <= 1.5 * copy),
            target(
                f"and {blocked / synchronous:.2g} of a synchronous save (0.125)",
                blocked <= synchronous / 8,
            ),
        ]
    )
