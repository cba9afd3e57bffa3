"""Samples the visible GPUs through NVML. Any call here may block for ever: see bounded.py."""

import ctypes
from collections import deque
from collections.abc import Callable
from typing import Any

import pynvml

from .gpus import visible_indexes
from .samples import FabricSample, GpuProcess, GpuSample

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


class Nvml:
    def __init__(self) -> None:
        self.addresses: dict[int, str] = {}
        """Each visible GPU's PCI address, by index."""
        self.sees_whole_machine = False
        self.xids: deque[tuple[int, int]] = deque()
        """(GPU, code). Kept here, so that those read before a call got stuck are not lost."""
        self._handles: dict[int, Any] | None = None
        self._events: Any = None

    def sample(self) -> list[GpuSample]:
        handles = self._open()
        self._take_events(handles)
        return [
            GpuSample(index, lost=True) if handle is None else _sample(index, _Asker(handle))
            for index, handle in handles.items()
        ]

    def processes(self) -> list[GpuProcess]:
        found = []
        for index, handle in self._open().items():
            ask = _Asker(handle)
            if handle is not None and (memory := ask(pynvml.nvmlDeviceGetMemoryInfo)):
                found += [
                    GpuProcess(index, process.pid, (process.usedGpuMemory or 0) / memory.total)
                    for process in ask(pynvml.nvmlDeviceGetComputeRunningProcesses) or []
                ]
        return found

    def _open(self) -> dict[int, Any]:
        """Handles are taken once, since indexes shift when a GPU disappears."""
        if self._handles is not None:
            return self._handles
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError_DriverNotLoaded:
            return {}
        indexes = visible_indexes()
        self.sees_whole_machine = len(indexes) == pynvml.nvmlDeviceGetCount()
        self._events = _Asker()(pynvml.nvmlEventSetCreate)
        handles: dict[int, Any] = {}
        for index in indexes:
            try:
                handles[index] = pynvml.nvmlDeviceGetHandleByIndex(index)
            except pynvml.NVMLError as error:
                if error.value in _NO_HANDLE_FOR_A_BROKEN_GPU:
                    handles[index] = None
                continue
            ask = _Asker(handles[index])
            if pci := ask(pynvml.nvmlDeviceGetPciInfo):
                self.addresses[index] = f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}"
            if self._events:
                xids = pynvml.nvmlEventTypeXidCriticalError
                ask(pynvml.nvmlDeviceRegisterEvents, xids, self._events)
        self._handles = handles
        return handles

    def _take_events(self, handles: dict[int, Any]) -> None:
        indexes = {_pointer(handle): index for index, handle in handles.items() if handle}
        for _ in range(_MOST_EVENTS_PER_SAMPLE if self._events else 0):
            event = _Asker(self._events)(pynvml.nvmlEventSetWait_v2, 0)
            if event is None:
                return
            if (index := indexes.get(_pointer(event.device))) is not None:
                self.xids.append((index, event.eventData))


def _pointer(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


class _Asker:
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


def _sample(index: int, ask: _Asker) -> GpuSample:
    memory = ask(pynvml.nvmlDeviceGetMemoryInfo)
    milliwatts = ask(pynvml.nvmlDeviceGetPowerUsage)
    utilization = ask(pynvml.nvmlDeviceGetUtilizationRates)
    _, _, remap_pending, remap_failed = ask(pynvml.nvmlDeviceGetRemappedRows) or (0, 0, 0, 0)
    sram = pynvml.c_nvmlEccSramErrorStatus_v1_t()
    ask(pynvml.nvmlDeviceGetSramEccErrorStatus, ctypes.byref(sram))
    throttle_reasons = ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons)
    if throttle_reasons is None:
        throttle_reasons = ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons)
    links = {
        link: ask(pynvml.nvmlDeviceGetNvLinkState, link)
        for link in range(pynvml.NVML_NVLINK_MAX_LINKS)
    }
    links_up = frozenset(link for link, state in links.items() if state)
    return GpuSample(
        index,
        celsius=ask(pynvml.nvmlDeviceGetTemperature, pynvml.NVML_TEMPERATURE_GPU),
        watts=milliwatts and milliwatts / 1000,
        busy_percent=utilization and utilization.gpu,
        memory_used=memory and memory.used,
        ecc_corrected=_ecc(ask, pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED),
        ecc_uncorrected=_ecc(ask, pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
        remap_pending=bool(remap_pending),
        remap_failed=bool(remap_failed),
        sram_worn_out=bool(sram.bThresholdExceeded),
        recovery_action=_recovery_action(ask),
        throttle_reasons=throttle_reasons,
        nvlinks_up=links_up,
        nvlinks_down=frozenset(link for link, state in links.items() if state == 0),
        nvlink_errors=_nvlink_errors(ask, links_up),
        fabric=_fabric(ask),
        pcie_width=ask(pynvml.nvmlDeviceGetCurrPcieLinkWidth),
        pcie_max_width=ask(pynvml.nvmlDeviceGetMaxPcieLinkWidth),
        pcie_replays=ask(pynvml.nvmlDeviceGetPcieReplayCounter),
        # Last, because any call above may have revealed them.
        lost=pynvml.NVML_ERROR_GPU_IS_LOST in ask.errors,
        needs_reset=pynvml.NVML_ERROR_RESET_REQUIRED in ask.errors,
    )


def _nvlink_errors(ask: _Asker, links: frozenset[int]) -> int | None:
    """Each generation lacks some counters, which must not hide the rest."""
    by_counter = [
        [ask(pynvml.nvmlDeviceGetNvLinkErrorCounter, link, counter) for link in links]
        for counter in _NVLINK_COUNTERS
    ]
    counts = [count for each in by_counter if set(each) != {None} for count in each]
    return None if not counts or None in counts else sum(counts)


def _fabric(ask: _Asker) -> FabricSample | None:
    """None where the GPU needs no fabric manager, or the driver does not say."""
    info = pynvml.c_nvmlGpuFabricInfoV_t()
    ask(pynvml.nvmlDeviceGetGpuFabricInfoV, ctypes.byref(info))
    state = info.state & 0xFF  # one byte in C, which the binding reads with its padding
    if state == pynvml.NVML_GPU_FABRIC_STATE_NOT_SUPPORTED:
        return None
    if state != pynvml.NVML_GPU_FABRIC_STATE_COMPLETED:
        return FabricSample(False, 0, 0)
    return FabricSample(info.status == pynvml.NVML_SUCCESS, info.status, info.cliqueId)


def _ecc(ask: _Asker, kind: int) -> int | None:
    """Volatile counts, which a reset clears: a repaired GPU is not blamed for its past."""
    count: int | None = ask(pynvml.nvmlDeviceGetTotalEccErrors, kind, pynvml.NVML_VOLATILE_ECC)
    return count


def _recovery_action(ask: _Asker) -> int | None:
    fields = ask(pynvml.nvmlDeviceGetFieldValues, [_RECOVERY_ACTION_FIELD])
    if fields is None or fields[0].nvmlReturn != pynvml.NVML_SUCCESS:
        return None
    return int(fields[0].value.uiVal)
