"""The rate that MFU is measured against."""

import time

import torch

from ..run.link.messages import AttemptConfig
from ..run.model.arithmetic import datasheet_peak
from ..run.settings import Settings

_MEASURE_SECONDS = 0.2
# The first and the largest size. It grows until a matmul is long enough to show the device's peak.
_SIDES = {"cpu": (384, 384), "cuda": (512, 8192)}
_LONG_ENOUGH_SECONDS = 0.005


def matmul_rate(device: torch.device, dtype: torch.dtype, seconds: float) -> float:
    """FLOP/s of the best of many square matmuls, so that other work on the cores counts least."""
    side, largest = _SIDES[device.type]
    while side < largest and min(_matmul_seconds(device, dtype, side, 0)) < _LONG_ENOUGH_SECONDS:
        side *= 2
    return 2 * side**3 / min(_matmul_seconds(device, dtype, side, seconds))


def _matmul_seconds(
    device: torch.device, dtype: torch.dtype, side: int, seconds: float
) -> list[float]:
    generator = torch.Generator(device).manual_seed(0)
    left, right, out = torch.randn(3, side, side, generator=generator, device=device, dtype=dtype)
    synchronize = torch.get_device_module(device).synchronize
    times: list[float] = []
    while len(times) < 3 or sum(times[1:]) < seconds:
        synchronize()
        began = time.perf_counter()
        torch.mm(left, right, out=out)
        synchronize()
        times.append(time.perf_counter() - began)
    return times


def describe_device(
    device: torch.device, precision: str, config: AttemptConfig
) -> tuple[str, float, str]:
    """The device's name, its peak FLOP/s, and where that figure comes from."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    if config.known and config.known.device == name:
        return name, config.known.peak_flops, config.known.peak_source
    if peak := datasheet_peak(name, precision):
        return name, peak, f"the datasheet's dense {precision} peak for {name}"
    dtype, timed = (torch.float32, "fp32") if precision == "fp32" else (torch.bfloat16, "bf16")
    rate = matmul_rate(device, dtype, _MEASURE_SECONDS)
    return name, rate, f"measured {timed} matmul peak on this {name}"


def describe_script_device(settings: Settings, config: AttemptConfig) -> tuple[str, float, str]:
    on_gpu = torch.cuda.is_initialized()
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    return describe_device(device, settings.train.precision, config)
