"""The device's peak FLOP/s, which MFU is measured against."""

import time

import torch

from ...run.link.client import DevicePeak
from ...run.link.messages import AttemptConfig
from ...run.model.arithmetic import datasheet_peak

_MEASURE_SECONDS = 0.2
# The first and the largest size. It grows until a matmul is long enough to show the device's peak.
_SIDES = {"cpu": (384, 384), "cuda": (512, 8192)}
_LONG_ENOUGH_SECONDS = 0.005


def matmul_rate(device: torch.device, dtype: torch.dtype, seconds: float) -> float:
    """Gives the FLOP/s of the best of many square matmuls, on which other work weighs least."""
    side, largest = _SIDES[device.type]
    while side < largest and min(_matmul_seconds(device, dtype, side, 0)) < _LONG_ENOUGH_SECONDS:
        side *= 2
    return 2 * side**3 / min(_matmul_seconds(device, dtype, side, seconds))


def _matmul_seconds(
    device: torch.device, dtype: torch.dtype, side: int, seconds: float
) -> list[float]:
    """Times a matmul three times at least, and for about `seconds` in all."""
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


def device_peak(device: torch.device, precision: str, config: AttemptConfig) -> DevicePeak:
    """Gives the peak that an earlier attempt found, or the datasheet's, or else measures it."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    if config.known and config.known.device == name:
        return DevicePeak(name, config.known.peak_flops, config.known.peak_source)
    if peak := datasheet_peak(name, precision):
        return DevicePeak(name, peak, f"the datasheet's dense {precision} peak for {name}")
    dtype, timed = (torch.float32, "fp32") if precision == "fp32" else (torch.bfloat16, "bf16")
    rate = matmul_rate(device, dtype, _MEASURE_SECONDS)
    return DevicePeak(name, rate, f"measured {timed} matmul peak on this {name}")
