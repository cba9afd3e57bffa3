"""The GPUs that this process may use, asked of NVML, which needs no CUDA context."""

import functools
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec
import pynvml

from ...run.system.timeouts import TimedOut, TimeLimit

# Without persistence mode, starting NVML takes a second or two for each GPU.
NVML_SECONDS = 20.0
NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _3D_CONTROLLER = "0x10de", "0x0302"

_bounded = TimeLimit("NVML", NVML_SECONDS)


class Gpu(msgspec.Struct, frozen=True):
    index: int
    """NVML's index, which nvidia-smi shows too."""
    uuid: str
    name: str
    memory_bytes: int


def visible_gpus() -> list[Gpu]:
    """In the order of CUDA_VISIBLE_DEVICES. Empty with no driver; a lost GPU is left out."""
    return _ask(_describe_visible) or []


def used_memory() -> list[int] | None:
    """Bytes in use on each of `visible_gpus()`, or None where NVML cannot say."""
    return _ask(
        lambda: [
            pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(gpu.index)).used
            for gpu in _describe_visible()
        ]
    )


def has_gpus() -> bool:
    """Whether there is anything to check: a GPU, even a lost one, or a driver in trouble."""
    try:
        _bounded(pynvml.nvmlInit)
        return bool(_bounded(visible_indexes))
    except TimedOut:
        return True
    except pynvml.NVMLError as error:
        return error.value not in NO_DRIVER


def driverless_gpus() -> int:
    """Counts NVIDIA's data-centre cards on the PCI bus that lack their driver."""
    return sum(
        (device / "vendor").read_text().strip() == _NVIDIA
        and (device / "class").read_text().startswith(_3D_CONTROLLER)
        and (device / "driver").resolve().name in ("driver", "nouveau")
        for device in PCI_DEVICES.glob("*")
    )


def choose_visible(uuids: Sequence[str | None], variable: str | None) -> list[int]:
    """The indexes that CUDA_VISIBLE_DEVICES picks. As in CUDA, a bad entry ends the list."""
    if variable is None:
        return list(range(len(uuids)))
    chosen: list[int] = []
    for entry in (part.strip() for part in variable.split(",")):
        if entry.isdecimal():
            matches = [int(entry)] if int(entry) < len(uuids) else []
        elif entry.startswith("GPU-"):
            matches = [index for index, uuid in enumerate(uuids) if (uuid or "").startswith(entry)]
        else:
            matches = []
        if len(matches) != 1 or matches[0] in chosen:
            break
        chosen += matches
    return chosen


def visible_indexes() -> list[int]:
    """Lost GPUs included. NVML must be started, and the call may block."""
    uuids = [_uuid(index) for index in range(pynvml.nvmlDeviceGetCount())]
    return choose_visible(uuids, os.environ.get("CUDA_VISIBLE_DEVICES"))


def _uuid(index: int) -> str | None:
    try:
        return str(pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(index)))
    except pynvml.NVMLError:
        return None


def _describe_visible() -> list[Gpu]:
    gpus = []
    for index in visible_indexes():
        if (uuid := _uuid(index)) is None:
            continue
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle).total
        gpus.append(Gpu(index, uuid, pynvml.nvmlDeviceGetName(handle), memory))
    return gpus


def _ask[T](question: Callable[[], T]) -> T | None:
    def ask() -> T:
        # NVML counts its starts, and a second one costs nothing.
        pynvml.nvmlInit()
        return question()

    try:
        return _bounded(ask)
    except TimedOut as stuck:
        _warn_once(str(stuck))
    except pynvml.NVMLError as error:
        if error.value not in NO_DRIVER:
            _warn_once(f"NVML failed: {error}")
    return None


@functools.cache
def _warn_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)
