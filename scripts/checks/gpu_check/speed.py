"""Times full-width layers of the 30B: forward, backward, and accumulation in fp32."""

import re
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from statistics import mean, median

import torch
from torch.autograd import DeviceType

from outlast.run.model.arithmetic import datasheet_peak, flops_per_token
from outlast.run.settings import Settings
from outlast.train.model.kernels import describe_kernels
from outlast.train.setup.peak import matmul_rate

from .models import StockModel, kernels_of, our_trainer, random_batch
from .results import Result, judged
from .snapshots import snapshot_cost
from .timing import sustain

TARGET_MFU = 0.6
_FUSED_ATTENTION = re.compile(r"sdpa|flash|fmha", re.IGNORECASE)


def _speed(
    check: str, settings: Settings, device: torch.device, times: list[float], target: float | None
) -> Result:
    """MFU counts causal attention, and is against the datasheet's peak where the card has one."""
    model, train = settings.model, settings.train
    rate = flops_per_token(model, train.seq_len) * settings.tokens_per_step / mean(times)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    listed = datasheet_peak(name, "bf16")
    peak = listed or matmul_rate(device, torch.bfloat16, 0.2)
    judge = target is not None and listed is not None
    return judged(
        check,
        rate / peak >= target if judge else None,
        f"{rate / peak:.1%} MFU of the {'datasheet' if listed else 'measured'} peak"
        f"{f' (target {target:.0%})' if judge else ''}: {rate / 1e12:.3g} TFLOP/s for "
        f"{sum(times):.0f} s, {model.layers} x {model.hidden} wide at sequence {train.seq_len}",
        mfu=rate / peak,
        flops=rate,
        peak_flops=peak,
        step_seconds=times,
    )


def stock_layers(settings: Settings, device: torch.device) -> Iterator[Result]:
    stock = StockModel(settings, torch.bfloat16, device)
    step = partial(stock.compute_gradients, random_batch(settings, device))
    yield _speed("stock layers", settings, device, sustain(step, device, 5), None)


def our_layers(settings: Settings, device: torch.device) -> Iterator[Result]:
    trainer = our_trainer(settings, device)
    step = partial(trainer.compute_gradients, random_batch(settings, device))
    ours = _speed("our layers", settings, device, sustain(step, device, 60), TARGET_MFU)
    yield ours
    yield _matmul(device, ours.figures["flops"])
    yield _kernels(step, settings, device)
    yield from snapshot_cost(step, settings, device)
    yield _host_waits(step, device)


def _matmul(device: torch.device, ours: float) -> Result:
    """Straight after the layers, so the card is as hot. A cold one's best is out of their reach."""
    side, repeats = (8192, 100) if device.type == "cuda" else (256, 2)
    left, right, out = torch.randn(3, side, side, device=device, dtype=torch.bfloat16)
    times = sustain(lambda: [torch.mm(left, right, out=out) for _ in range(repeats)], device, 5)
    rate = 2 * side**3 * repeats / median(times)
    text = f"{rate / 1e12:.3g} TFLOP/s sustained in bf16; our layers reach {ours / rate:.0%} of it"
    return judged("matmul", None, text, flops=rate)


def _kernels(step: Callable[[], object], settings: Settings, device: torch.device) -> Result:
    on_gpu = device.type == "cuda"
    with torch.profiler.profile() as profiler:
        step()
        torch.get_device_module(device).synchronize()
    spent: Counter[str] = Counter()
    for event in profiler.key_averages():
        if (event.device_type == DeviceType.CUDA) == on_gpu:
            taken = event.self_device_time_total if on_gpu else event.self_cpu_time_total
            spent[event.key[:120]] += taken
    attention = sum(taken for name, taken in spent.items() if _FUSED_ATTENTION.search(name))
    path = describe_kernels(kernels_of(settings, device), "cuda" if on_gpu else "cpu")
    return judged(
        "fused attention",
        attention > 0,
        f"{attention / max(spent.total(), 1):.0%} of a profiled step, with {path}",
        microseconds=dict(spent.most_common(25)),
    )


def _host_waits(step: Callable[[], object], device: torch.device) -> Result:
    if device.type == "cpu":
        return Result("host runs ahead", "skipped", "needs a GPU")
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    except RuntimeError as error:
        traceback.print_exc()
        return judged("host runs ahead", False, f"{error}; slice.log says where")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return judged("host runs ahead", True, "no synchronisation in a step's micro-batches")
