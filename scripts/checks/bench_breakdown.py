"""The host time that a step's breakdown costs a rank, and what it costs the supervisor.

It makes the calls that the loop, Megatron's schedule and the waits of each recipe would, with no
work between them, since a real step's noise is far above this cost. The time includes reading the
events, which a rank does in another thread. On a machine with a GPU, the marks are its events.
"""

import statistics
import sys
import time
from types import SimpleNamespace

import msgspec
import torch
import torch.distributed as dist

from outlast.run.breakdown.collector import BreakdownCollector
from outlast.run.breakdown.sampling import period
from outlast.run.journal import events as ev
from outlast.run.journal.parts import PARTS, Part
from outlast.run.link.framing import frame
from outlast.run.link.messages import StepParts
from outlast.run.model.layout import Layout
from outlast.run.pretrained.resolving import resolve_settings
from outlast.train.watch.breakdown import BreakdownTimer
from outlast.train.watch.collectives import CollectiveTracker, Waited

TARGET_SECONDS = 0.5e-3
RECIPES = ("toy", "llama3-8b", "llama3-30b", "llama3-30b-16-nodes")
REPEATS = 100
FLEET = Layout(tensor=4, pipeline=8, context=1, virtual_stages=1, data=512, micro_batches=16)
BLOCKS: list[Part] = ["data", "optimizer", *(["sync", "saving"] * 2), *(["callbacks"] * 5)]


def step_seconds(layout: Layout, layers: int, is_measured: bool) -> float:
    """Gives the median host time of a step's calls. User buffers would hide most of the waits."""
    tracker, config = CollectiveTracker(), SimpleNamespace(timers=None)
    sent: list[bytes] = []
    every = 1 if is_measured else 10**9
    timer = BreakdownTimer(tracker, config, layout, every, lambda told: sent.append(frame(told)))
    waited = Waited("TENSOR_MODEL_PARALLEL_GROUP", False)
    waits = range(5 * layers // (layout.pipeline * layout.virtual_stages) * (layout.tensor > 1))
    times = []
    for step in range(1, REPEATS):
        began = time.thread_time()
        with timer.passes(layout.micro_batches):
            if config.timers:
                while not tracker.on_wait:  # until the device has passed the first mark
                    tracker.clock.poll()
                for _ in range(layout.micro_batches * layout.virtual_stages):
                    for name in ("forward-compute", "backward-compute"):
                        config.timers(name, log_level=2).start()
                        for _ in waits:
                            if tracker.on_wait:
                                tracker.on_wait(waited, 0.0)
                        config.timers(name).stop()
        for part in BLOCKS:
            with timer.part(part):
                pass
        timer.end_step(step, 1.0, 1, is_typical=True)
        timer.finish()
        times.append(time.thread_time() - began)
    if len(sent) < (REPEATS // 2 if is_measured else 1):
        sys.exit("the steps were not measured")
    return statistics.median(times)


def fleet() -> None:
    written: list[ev.Breakdown] = []
    collector = BreakdownCollector(1, lambda: FLEET, written.append)
    told = StepParts(2, 1.0, tuple(0.123456 for _ in PARTS))
    began = time.thread_time()
    for rank in range(FLEET.ranks):
        collector.hear(rank, told)
    collector.flush()
    print(
        f"{FLEET.ranks:,} ranks in {FLEET.pipeline} stages: one step in {period(FLEET, 64, 'cuda')}"
        f" is measured, and takes the supervisor {1000 * (time.thread_time() - began):.0f} ms to "
        f"collect and summarise in {len(msgspec.json.encode(written[0])):,} bytes"
    )


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.init()
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    print(f"on {torch.cuda.get_device_name() if device == 'cuda' else 'the CPU'}, in ms:")
    print(f"{'recipe':<22}{'passes':>7}{'measured':>10}{'others':>8}{'one in':>8}{'mean':>7}")
    means = []
    for recipe in RECIPES:
        settings = resolve_settings(recipe)
        layout, layers = Layout.of(settings, settings.ranks), settings.model.layers
        measured, other = (step_seconds(layout, layers, each) for each in (True, False))
        every = period(layout, layers, device)
        means.append((measured + (every - 1) * other) / every)
        print(
            f"{recipe:<22}{2 * layout.micro_batches * layout.virtual_stages:>7}"
            f"{1000 * measured:>10.3f}{1000 * other:>8.3f}{every:>8}{1000 * means[-1]:>7.3f}"
        )
    print(f"target: a mean under {1000 * TARGET_SECONDS} ms")
    fleet()
    dist.destroy_process_group()
    sys.exit(max(means) >= TARGET_SECONDS)


if __name__ == "__main__":
    main()
