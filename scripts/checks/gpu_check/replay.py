"""Whether the check for silent corruption repeats exactly with default kernels, and its cost."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

import torch

from outlast.run.settings import Settings
from outlast.run.settings.schema import Fault
from outlast.train.callbacks.corrupt import corrupt_device
from outlast.train.replay.passes import Replayer

from .models import our_trainer, random_batch
from .results import Result, judged


def check(settings: Settings, device: torch.device) -> Iterator[Result]:
    trainer, batch = our_trainer(settings, device), random_batch(settings, device)[:1]
    replayer, repeats = Replayer(trainer), 50 if device.type == "cuda" else 5
    _, micro_batch = _repeat(lambda: trainer.compute_gradients(batch).item(), 5)
    passes = {
        "real": partial(replayer.real_weights, batch[0]),
        "fixed": partial(replayer.fixed_weights, batch[0]),
    }
    right = {}
    for name, run in passes.items():
        right[name], seconds = _repeat(run, repeats)
        yield judged(
            f"replay, {name}",
            len(right[name]) == 1,
            f"{len(right[name])} distinct of {repeats} fingerprints; {seconds * 1e3:.0f} ms each, "
            f"or {seconds / micro_batch:.2f} micro-batches",
            fingerprints=sorted(right[name]),
            seconds=seconds,
            micro_batch_seconds=micro_batch,
        )

    was_whole, replayer.is_whole = replayer.is_whole, True
    whole, _ = _repeat(passes["real"], 5)
    yield judged("replay, whole", None, f"with nothing left out, {len(whole)} distinct of 5")
    replayer.is_whole = was_whole

    corrupt_device(Fault(kind="corrupt", step=1, rank=0), trainer, ("here", 0))
    seen = [name for name, run in passes.items() if run() not in right[name]]
    yield judged("replay, low bit", seen == list(passes), f"flipped bits show in {seen}")


def _repeat(run: Callable[[], float], times: int) -> tuple[set[float], float]:
    """Gives the distinct results, and the median time."""
    results, seconds = set(), []
    for _ in range(times):
        began = time.perf_counter()
        results.add(run())
        seconds.append(time.perf_counter() - began)
    return results, median(seconds)
