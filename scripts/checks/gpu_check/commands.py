"""The parts that use the `outlast` command, as a user would."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from statistics import mean

import numpy as np

from outlast.run.directory import RunDirectory
from outlast.run.journal import events as ev
from outlast.run.journal.reading import read_events

from .results import Context, Result, judged

STOP, KILL, STUCK, END = 4, 8, 12, 16

_STANDBY = """
import time, pynvml
pynvml.nvmlInit()
gpus = [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]
used = lambda: sum(pynvml.nvmlDeviceGetMemoryInfo(gpu).used for gpu in gpus)
before = used()
import outlast.train.entry.supervised as rank, torch
rank.import_training("cuda")
waiting = used()
torch.zeros(1, device="cuda").item()
print(waiting - before, used() - before)
"""


def standby(context: Context) -> Iterator[Result]:
    """Importing Megatron starts CUDA. It must not go on to make a context."""
    if not context.on_gpu:
        yield Result("standby", "skipped", "needs a GPU")
        return
    waiting, working = (int(word) / 2**20 for word in context.python("-c", _STANDBY).split()[-2:])
    yield judged(
        "standby",
        waiting < 32 < working,
        f"a rank's imports hold {waiting:.0f} MiB of GPU memory; its first tensor, {working:.0f}",
        waiting_mib=waiting,
        working_mib=working,
    )


def _train(context: Context, name: str, *overrides: str) -> Path:
    run = context.folder / name
    place = f"run.dir={json.dumps(str(run))}", f"train.device={context.device}"
    # On a CPU, runs this short end before their standby is warm.
    cold = [] if context.on_gpu else ["recovery.standby=false"]
    context.outlast("run", "toy", *place, *cold, "wandb.mode=disabled", *overrides, logged=True)
    return run


def _losses(context: Context, run: Path) -> list[float]:
    lines = context.outlast("report", run, "--steps").splitlines()
    return [json.loads(line)["loss"] for line in lines]


def _events[T](run: Path, kind: type[T]) -> list[T]:
    return [event for event in read_events(RunDirectory(run).journal) if isinstance(event, kind)]


def toy(context: Context) -> Iterator[Result]:
    run = _train(context, "toy", *([] if context.on_gpu else ["train.steps=60"]))
    text = (resources.files("outlast.configs") / "sample.txt").read_bytes()
    guessing = -sum(n / len(text) * math.log(n / len(text)) for n in Counter(text).values())
    loss, device = mean(_losses(context, run)[-10:]), _events(run, ev.Restored)[0].device
    yield judged(
        "toy",
        loss < guessing - 0.3,
        f"loss {loss:.2f} on {device}; byte frequencies give {guessing:.2f}",
        loss=loss,
    )
    notices = [each.text for each in _events(run, ev.Notice)]
    refusal = next((text for text in notices if "cannot be forked" in text), None)
    yield judged("forked", refusal is None, refusal or "that rank was a fork of its torchrun")


def recovery(context: Context) -> Iterator[Result]:
    """One run is stopped, killed and stalled in turn, and must match an undisturbed one."""
    exact = ["train.deterministic=true", "train.precision=bf16", f"train.kernels={context.kernels}"]
    faults = [("kill", KILL, "crash"), ("stuck_stream", STUCK, "hang")]
    listed = json.dumps([{"kind": kind, "step": step, "rank": 0} for kind, step, _ in faults])
    calm = _train(context, "undisturbed", *exact, f"train.steps={END}")
    run = _train(context, "disturbed", *exact, f"train.steps={STOP}")
    rehearsal = f"faults={listed}", "watchdog.hang_seconds=5"
    _train(context, "disturbed", *exact, f"train.steps={END}", *rehearsal)
    expected, losses = _losses(context, calm), _losses(context, run)

    def level(last: int) -> tuple[bool, str]:
        same = sum(a == b for a, b in zip(losses[:last], expected, strict=False))
        return same == last, f"{same} of {last} losses equal the undisturbed run's"

    restored = _events(run, ev.Restored)[1]
    same, text = level(KILL - 1)
    resumed = (restored.source, restored.step) == ("disk", STOP)
    yield judged("resume", same and resumed, f"from {restored.source} at {restored.step}; {text}")

    incidents = json.loads(context.outlast("report", run, "--json"))["incidents"]
    for (kind, step, cause), last in zip(faults, (STUCK - 1, END), strict=True):
        name, (same, text) = kind.replace("_", " "), level(last)
        incident = next((each for each in incidents if each["step"] == step), None)
        if incident is None:
            yield judged(name, False, f"no incident was reported at step {step}; {text}")
            continue
        seen = f"seen as a {incident['cause']}, down for {incident['downtime_seconds']:.1f} s"
        yield judged(name, same and incident["cause"] == cause, f"{seen}; {text}", **incident)

    ours, theirs = (RunDirectory(each).checkpoints.open(END).snapshot(0) for each in (run, calm))
    equal = np.array_equal(ours.part("master"), theirs.part("master"))
    yield judged("final weights", equal, "equal, bit for bit" if equal else "they differ")


def health(context: Context) -> Iterator[Result]:
    seconds = 5 if context.on_gpu else 0.2
    found = json.loads(context.outlast("health", "--burn-in", seconds, "--json", exits=(0, 1)))
    messages = "".join(f"; {each['severity']}: {each['message']}" for each in found["findings"])
    # A node whose NVML cannot be read still counts as healthy, with a warning.
    read = bool(found["reading"] and found["reading"]["gpus"]) or not context.on_gpu
    yield judged("health", found["healthy"] and read, found["checked"] + messages, **found)
    rates = [
        f"{each['matmul_flops'] / 1e12:.3g} TFLOP/s, "
        f"{each['memory_bytes_per_second'] / 1e9:.0f} GB/s"
        for each in found["burn_in"]
    ]
    right = bool(rates) and not any(each["wrong"] for each in found["burn_in"])
    yield judged("burn-in", right, "; ".join(rates) or "it did not run")
