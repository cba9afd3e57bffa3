"""Lists and samples the GPUs that this process may use, through NVML, without a CUDA context.

A sick driver can block any NVML call for ever. Whoever calls `visible_indexes` or a `GpuSampler`
must set a time limit. The other functions have their own.
"""

import ctypes
import functools
import os
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import pynvml

from ...run.system.logs import log
from ...run.system.timeouts import TimedOut, TimeLimit

# Without persistence mode, starting NVML takes a second or two for each GPU.
NVML_SECONDS = 20.0
NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA_VENDOR = "0x10de"
_3D_CONTROLLER = "0x0302"
# "Unknown Error" is how a GPU that has already left the bus refuses a handle.
_NO_HANDLE_FOR_A_BROKEN_GPU = (
    pynvml.NVML_ERROR_GPU_IS_LOST,
    pynvml.NVML_ERROR_INSUFFICIENT_POWER,
    pynvml.NVML_ERROR_IRQ_ISSUE,
    pynvml.NVML_ERROR_UNKNOWN,
)
_RECOVERY_ACTION_FIELD = 230
# Replays and flit errors are routine on a healthy link, and each counter costs a call per link.
_NVLINK_COUNTERS = (pynvml.NVML_NVLINK_ERROR_DL_RECOVERY, pynvml.NVML_NVLINK_ERROR_DL_CRC_DATA)
_MOST_EVENTS_PER_SAMPLE = 1000
# More than the driver and a desktop take. A container cannot list the processes of others.
_IN_USE_BYTES = 2 * 2**30

_time_limit = TimeLimit("NVML", NVML_SECONDS)


class Gpu(msgspec.Struct, frozen=True):
    """A GPU that this process may use."""

    index: int
    """NVML's index, which nvidia-smi shows too."""
    uuid: str
    name: str
    memory_bytes: int


def visible_gpus() -> list[Gpu]:
    """Lists the working GPUs in the order of CUDA_VISIBLE_DEVICES, or none without a driver."""
    return _query(_describe_visible) or []


def used_memory() -> list[int] | None:
    """Gives the bytes in use on each of `visible_gpus()`, or None where NVML cannot say."""
    return _query(
        lambda: [
            pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(gpu.index)).used
            for gpu in _describe_visible()
        ]
    )


def busy_gpus() -> list[Gpu]:
    """Gives those of `visible_gpus()` that a process computes on, or whose memory is in use."""

    def is_busy(gpu: Gpu) -> bool:
        handle = pynvml.nvmlDeviceGetHandleByIndex(gpu.index)
        call = _NvmlCaller(handle)
        has_process = bool(call(pynvml.nvmlDeviceGetComputeRunningProcesses))
        return has_process or pynvml.nvmlDeviceGetMemoryInfo(handle).used > _IN_USE_BYTES

    return _query(lambda: list(filter(is_busy, _describe_visible()))) or []


def has_gpus() -> bool:
    """Whether there is anything to check: a GPU, even a lost one, or a driver in trouble."""
    try:
        _time_limit(pynvml.nvmlInit)
        return bool(_time_limit(visible_indexes))
    except TimedOut:
        return True
    except pynvml.NVMLError as error:
        return error.value not in NO_DRIVER


def driverless_gpus() -> int:
    """Counts NVIDIA's data-centre cards on the PCI bus that lack their driver."""
    return sum(
        (device / "vendor").read_text().strip() == _NVIDIA_VENDOR
        and (device / "class").read_text().startswith(_3D_CONTROLLER)
        and (device / "driver").resolve().name in ("driver", "nouveau")
        for device in PCI_DEVICES.glob("*")
    )


def choose_visible(uuids: Sequence[str | None], variable: str | None) -> list[int]:
    """Gives the indexes that CUDA_VISIBLE_DEVICES picks. As in CUDA, a bad entry ends the list."""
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
    """Gives NVML's indexes of the visible GPUs, lost ones included. NVML must have been started."""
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


def _query[T](question: Callable[[], T]) -> T | None:
    """Asks NVML within the time limit. Gives None, and warns once, if it fails or is stuck."""

    def call() -> T:
        # NVML counts its starts, and a second one costs nothing.
        pynvml.nvmlInit()
        return question()

    try:
        return _time_limit(call)
    except TimedOut as stuck:
        _warn_once(str(stuck))
    except pynvml.NVMLError as error:
        if error.value not in NO_DRIVER:
            _warn_once(f"NVML failed: {error}")
    return None


@functools.cache
def _warn_once(message: str) -> None:
    log.warning(message)


@dataclass(frozen=True, slots=True)
class FabricSample:
    """A GPU's registration with the NVLink fabric."""

    registered: bool
    status: int
    """NVML's error code for a registration that has failed, or 0."""
    clique: int
    """Only GPUs of one clique reach each other over NVLink."""


@dataclass(frozen=True, slots=True)
class GpuSample:
    """One GPU's state at one time. None means that the hardware or the driver does not say."""

    index: int
    lost: bool = False
    needs_reset: bool = False
    celsius: int | None = None
    watts: float | None = None
    busy_percent: int | None = None
    memory_used: int | None = None
    ecc_corrected: int | None = None
    ecc_uncorrected: int | None = None
    remap_pending: bool = False
    remap_failed: bool = False
    sram_worn_out: bool = False
    recovery_action: int | None = None
    throttle_reasons: int | None = None
    nvlinks_up: frozenset[int] = frozenset()
    nvlinks_down: frozenset[int] = frozenset()
    nvlink_errors: int | None = None
    fabric: FabricSample | None = None
    pcie_width: int | None = None
    pcie_max_width: int | None = None
    pcie_replays: int | None = None


@dataclass(frozen=True, slots=True)
class GpuProcess:
    """A process that holds a share of a GPU's memory."""

    gpu: int
    pid: int
    memory_share: float


class GpuSampler:
    """Reads the state, the Xid events and the processes of the visible GPUs."""

    def __init__(self) -> None:
        self.addresses: dict[int, str] = {}
        """Each visible GPU's PCI address, by index."""
        self.sees_whole_machine = False
        """Whether every GPU of the machine is visible, so that no other job has any."""
        self.xids: deque[tuple[int, int]] = deque()
        """Unread Xid events, as (GPU, code). They wait here in case a later call gets stuck."""
        self._handles: dict[int, Any] | None = None
        self._events: Any = None

    def sample(self) -> list[GpuSample]:
        """Gives each GPU's present state, and adds any new events to `xids`."""
        handles = self._open()
        self._take_events(handles)
        return [
            GpuSample(index, lost=True) if handle is None else _sample(index, _NvmlCaller(handle))
            for index, handle in handles.items()
        ]

    def processes(self) -> list[GpuProcess]:
        found = []
        for index, handle in self._open().items():
            call = _NvmlCaller(handle)
            if handle is not None and (memory := call(pynvml.nvmlDeviceGetMemoryInfo)):
                found += [
                    GpuProcess(index, process.pid, (process.usedGpuMemory or 0) / memory.total)
                    for process in call(pynvml.nvmlDeviceGetComputeRunningProcesses) or []
                ]
        return found

    def _open(self) -> dict[int, Any]:
        """Gives each GPU's handle, or None for a lost one.

        The handles are taken only once, since indexes shift when a GPU disappears.
        """
        if self._handles is not None:
            return self._handles
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError_DriverNotLoaded:
            return {}
        indexes = visible_indexes()
        self.sees_whole_machine = len(indexes) == pynvml.nvmlDeviceGetCount()
        self._events = _NvmlCaller()(pynvml.nvmlEventSetCreate)
        handles: dict[int, Any] = {}
        for index in indexes:
            try:
                handles[index] = pynvml.nvmlDeviceGetHandleByIndex(index)
            except pynvml.NVMLError as error:
                if error.value in _NO_HANDLE_FOR_A_BROKEN_GPU:
                    handles[index] = None
                continue
            call = _NvmlCaller(handles[index])
            if pci := call(pynvml.nvmlDeviceGetPciInfo):
                self.addresses[index] = f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}"
            if self._events:
                xids = pynvml.nvmlEventTypeXidCriticalError
                call(pynvml.nvmlDeviceRegisterEvents, xids, self._events)
        self._handles = handles
        return handles

    def _take_events(self, handles: dict[int, Any]) -> None:
        if not self._events:
            return
        indexes = {_pointer(handle): index for index, handle in handles.items() if handle}
        for _ in range(_MOST_EVENTS_PER_SAMPLE):
            event = _NvmlCaller(self._events)(pynvml.nvmlEventSetWait_v2, 0)
            if event is None:
                return
            if (index := indexes.get(_pointer(event.device))) is not None:
                self.xids.append((index, event.eventData))


def _pointer(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


class _NvmlCaller:
    """Calls NVML about one thing. A failed call gives None, and its error code is noted."""

    def __init__(self, *about: Any) -> None:
        self._about = about
        self.errors: set[int] = set()

    def __call__(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*self._about, *arguments)
        except pynvml.NVMLError as error:
            self.errors.add(error.value)
        except pynvml.NVMLLibraryMismatchError:  # The driver is older than the call.
            pass
        return None


def _sample(index: int, call: _NvmlCaller) -> GpuSample:
    memory = call(pynvml.nvmlDeviceGetMemoryInfo)
    milliwatts = call(pynvml.nvmlDeviceGetPowerUsage)
    utilization = call(pynvml.nvmlDeviceGetUtilizationRates)
    _, _, remap_pending, remap_failed = call(pynvml.nvmlDeviceGetRemappedRows) or (0, 0, 0, 0)
    sram = pynvml.c_nvmlEccSramErrorStatus_v1_t()
    call(pynvml.nvmlDeviceGetSramEccErrorStatus, ctypes.byref(sram))
    throttle_reasons = call(pynvml.nvmlDeviceGetCurrentClocksEventReasons)
    if throttle_reasons is None:
        throttle_reasons = call(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons)
    links = {
        link: call(pynvml.nvmlDeviceGetNvLinkState, link)
        for link in range(pynvml.NVML_NVLINK_MAX_LINKS)
    }
    links_up = frozenset(link for link, state in links.items() if state)
    return GpuSample(
        index,
        celsius=call(pynvml.nvmlDeviceGetTemperature, pynvml.NVML_TEMPERATURE_GPU),
        watts=milliwatts and milliwatts / 1000,
        busy_percent=utilization and utilization.gpu,
        memory_used=memory and memory.used,
        ecc_corrected=_ecc(call, pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED),
        ecc_uncorrected=_ecc(call, pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
        remap_pending=bool(remap_pending),
        remap_failed=bool(remap_failed),
        sram_worn_out=bool(sram.bThresholdExceeded),
        recovery_action=_recovery_action(call),
        throttle_reasons=throttle_reasons,
        nvlinks_up=links_up,
        nvlinks_down=frozenset(link for link, state in links.items() if state == 0),
        nvlink_errors=_nvlink_errors(call, links_up),
        fabric=_fabric(call),
        pcie_width=call(pynvml.nvmlDeviceGetCurrPcieLinkWidth),
        pcie_max_width=call(pynvml.nvmlDeviceGetMaxPcieLinkWidth),
        pcie_replays=call(pynvml.nvmlDeviceGetPcieReplayCounter),
        # These come last, because any call above may have revealed them.
        lost=pynvml.NVML_ERROR_GPU_IS_LOST in call.errors,
        needs_reset=pynvml.NVML_ERROR_RESET_REQUIRED in call.errors,
    )


def _nvlink_errors(call: _NvmlCaller, links: frozenset[int]) -> int | None:
    """Sums the links' error counters, leaving out those that this generation of GPU lacks."""
    by_counter = [
        [call(pynvml.nvmlDeviceGetNvLinkErrorCounter, link, counter) for link in links]
        for counter in _NVLINK_COUNTERS
    ]
    counts = [count for each in by_counter if set(each) != {None} for count in each]
    return None if not counts or None in counts else sum(counts)


def _fabric(call: _NvmlCaller) -> FabricSample | None:
    """Reads the GPU's registration. None if it needs none, or the driver does not say."""
    info = pynvml.c_nvmlGpuFabricInfoV_t()
    call(pynvml.nvmlDeviceGetGpuFabricInfoV, ctypes.byref(info))
    state = info.state & 0xFF  # It is one byte in C, and the binding reads its padding too.
    if state == pynvml.NVML_GPU_FABRIC_STATE_NOT_SUPPORTED:
        return None
    if state != pynvml.NVML_GPU_FABRIC_STATE_COMPLETED:
        return FabricSample(False, 0, 0)
    return FabricSample(info.status == pynvml.NVML_SUCCESS, info.status, info.cliqueId)


def _ecc(call: _NvmlCaller, kind: int) -> int | None:
    """Reads an ECC count since the last reset, so a repaired GPU is not blamed for its past."""
    count: int | None = call(pynvml.nvmlDeviceGetTotalEccErrors, kind, pynvml.NVML_VOLATILE_ECC)
    return count


def _recovery_action(call: _NvmlCaller) -> int | None:
    fields = call(pynvml.nvmlDeviceGetFieldValues, [_RECOVERY_ACTION_FIELD])
    if fields is None or fields[0].nvmlReturn != pynvml.NVML_SUCCESS:
        return None
    return int(fields[0].value.uiVal)
