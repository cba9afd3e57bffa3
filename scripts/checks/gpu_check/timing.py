"""Clocks that wait for the device."""

import time
from collections.abc import Callable

import torch

_CPU_SHARE = 0.01


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    began = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - began


def sustain(work: Callable[[], object], device: torch.device, seconds: float) -> list[float]:
    """Each repeat's time, after two that compile and allocate. A CPU only tries the logic."""
    seconds *= 1 if device.type == "cuda" else _CPU_SHARE
    times: list[float] = []
    while len(times) < 4 or sum(times[2:]) < seconds:
        times.append(seconds_of(work, device))
    return times[2:]
