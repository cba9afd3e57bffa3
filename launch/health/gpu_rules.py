"""From GPU samples to findings. Pure."""

from collections.abc import Collection, Iterator, Sequence
from statistics import median_low

from ...run.journal.causes import Cause
from ...run.text import duration, plural
from .findings import GpuSummary, HealthFinding, Severity
from .samples import GpuProcess, GpuSample, Series
from .trends import growth, lasted, warming_at_steady_load

SUSTAINED_SECONDS = 120
WARMING_CELSIUS = 10
ERRORS_PER_WINDOW = 100
LEFTOVER_MEMORY_SHARE = 0.1

# Idling, application clocks and the software power cap are how a healthy GPU runs.
_HARMFUL_THROTTLING = {
    0x08: "hardware slowdown",
    0x20: "software thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
}
_RECOVERY_ACTIONS = {
    1: "a GPU reset",
    2: "a reboot",
    3: "peer-to-peer traffic to be drained",
    4: "a drain and a reset",
    6: "a reset of its bus",
    7: "a reboot of the whole system",
}
# Every GPU of an NVLink rack asks for this when one of its nodes has dropped out.
_RECOVER_IMEX_DOMAIN = 5

type _Verdicts = Iterator[tuple[str, Severity, str]]


def judge_count(found: int, expected: int) -> Iterator[HealthFinding]:
    if found < expected:
        message = f"{plural(found, 'GPU')} visible, and {expected} expected"
        yield HealthFinding("gpu_count", "exclude", "gpu_hardware", None, message)


def judge_gpus(node: Sequence[Series[GpuSample]], max_celsius: float) -> Iterator[HealthFinding]:
    latest = [series[-1][1] for series in node]
    usual_links = median_low([len(gpu.nvlinks_up) for gpu in latest if not gpu.lost] or [0])
    cliques = {gpu.fabric.clique for gpu in latest if gpu.fabric and gpu.fabric.registered}
    if len(cliques) > 1:
        message = f"its GPUs are split between NVLink cliques {sorted(cliques)}"
        yield HealthFinding("nvlink_clique", "swap", "interconnect", None, message)
    for series in node:
        gpu = series[-1][1]
        groups: list[tuple[Cause, _Verdicts]] = [
            ("gpu_hardware", _state(gpu)),
            ("gpu_hardware", _memory(series)),
            ("gpu_hardware", _heat(series, max_celsius)),
            ("gpu_hardware", _pcie(series)),
            ("interconnect", _nvlink(series, usual_links)),
            ("interconnect", _fabric(gpu)),
        ]
        # Whatever else a lost GPU reports is noise.
        for cause, verdicts in groups[:1] if gpu.lost else groups:
            for check, severity, message in verdicts:
                yield HealthFinding(check, severity, cause, gpu.index, f"GPU {gpu.index} {message}")


def _state(gpu: GpuSample) -> _Verdicts:
    if gpu.lost:
        yield "gpu_lost", "exclude", "is lost: the driver can no longer reach it"
    elif gpu.needs_reset or gpu.recovery_action not in (None, 0, _RECOVER_IMEX_DOMAIN):
        action = gpu.recovery_action or 1
        needed = _RECOVERY_ACTIONS.get(action, f"recovery action {action}")
        yield "gpu_reset", "exclude", f"needs {needed}, says the driver"


def _fabric(gpu: GpuSample) -> _Verdicts:
    if gpu.recovery_action == _RECOVER_IMEX_DOMAIN:
        yield "nvlink_fabric", "exclude", "needs its IMEX domain to recover, says the driver"
    elif gpu.fabric and not gpu.fabric.registered:
        why = f" (NVML error {gpu.fabric.status})" if gpu.fabric.status else " yet"
        yield "nvlink_fabric", "exclude", f"has not registered with the NVLink fabric{why}"


def _memory(series: Series[GpuSample]) -> _Verdicts:
    gpu = series[-1][1]
    if gpu.ecc_uncorrected:
        errors = plural(gpu.ecc_uncorrected, "uncorrectable ECC error")
        yield "ecc_uncorrected", "exclude", f"has had {errors} since its last reset"
    if gpu.remap_failed:
        yield "row_remap", "exclude", "failed to remap a faulty memory row"
    elif gpu.remap_pending:
        yield "row_remap", "swap", "has a faulty memory row that waits for a reset to be remapped"
    if gpu.sram_worn_out:
        yield "sram", "exclude", "is past NVIDIA's threshold for SRAM errors"
    if count := growth(series, lambda then: then.ecc_corrected):
        yield "ecc_corrected", *_rising(series, count, "correctable ECC error")


def _heat(series: Series[GpuSample], max_celsius: float) -> _Verdicts:
    gpu = series[-1][1]
    if (gpu.celsius or 0) > max_celsius:
        seconds = lasted(series, lambda then: (then.celsius or 0) > max_celsius)
        yield "temperature", *_sustained(seconds, f"is at {gpu.celsius} °C, over {max_celsius:g}")
    if reasons := _throttling(gpu):
        seconds = lasted(series, lambda then: bool(_throttling(then)))
        yield "throttling", *_sustained(seconds, f"is throttled by {', '.join(reasons)}")
    if (rise := warming_at_steady_load(series)) >= WARMING_CELSIUS:
        yield "warming", "swap", f"has warmed by {rise:.0f} °C at a steady load"


def _pcie(series: Series[GpuSample]) -> _Verdicts:
    gpu = series[-1][1]
    if gpu.pcie_width and gpu.pcie_max_width and gpu.pcie_width < gpu.pcie_max_width:
        # Some cards narrow the link to save power, so only a busy one is judged.
        severity: Severity = "swap" if (gpu.busy_percent or 0) >= 50 else "warning"
        yield "pcie_width", severity, f"runs at PCIe x{gpu.pcie_width} of x{gpu.pcie_max_width}"
    if (count := growth(series, lambda then: then.pcie_replays)) >= ERRORS_PER_WINDOW:
        yield "pcie_replays", "warning", _rising(series, count, "PCIe replay")[1]


def _nvlink(series: Series[GpuSample], usual_links: int) -> _Verdicts:
    gpu = series[-1][1]
    if fallen := [n for n in gpu.nvlinks_down if any(n in then.nvlinks_up for _, then in series)]:
        yield "nvlink_down", "exclude", f"has lost NVLink {', '.join(map(str, sorted(fallen)))}"
    elif gpu.nvlinks_down and len(gpu.nvlinks_up) < usual_links:
        links = plural(len(gpu.nvlinks_up), "NVLink")
        yield "nvlink_down", "swap", f"has {links} up, and the other GPUs have {usual_links}"
    if count := growth(series, lambda then: then.nvlink_errors):
        yield "nvlink_errors", *_rising(series, count, "NVLink error")


def _throttling(gpu: GpuSample) -> list[str]:
    return [name for bit, name in _HARMFUL_THROTTLING.items() if bit & (gpu.throttle_reasons or 0)]


def _rising(series: Series[GpuSample], count: int, noun: str) -> tuple[Severity, str]:
    message = f"had {plural(count, noun)} in {duration(series[-1][0] - series[0][0])}"
    return "swap" if count >= ERRORS_PER_WINDOW else "warning", message


def _sustained(seconds: float, message: str) -> tuple[Severity, str]:
    if seconds < SUSTAINED_SECONDS:
        return "warning", message
    return "swap", f"{message}, and has been for {duration(seconds)}"


def judge_processes(
    processes: Sequence[GpuProcess], own: Collection[int]
) -> Iterator[HealthFinding]:
    strangers = [process for process in processes if process.pid not in own]
    for gpu in sorted({process.gpu for process in strangers}):
        here = [process for process in strangers if process.gpu == gpu]
        share = sum(process.memory_share for process in here)
        pids = ", ".join(str(process.pid) for process in here)
        message = f"GPU {gpu} has {share:.0%} of its memory held by other processes (pid {pids})"
        severity: Severity = "swap" if share >= LEFTOVER_MEMORY_SHARE else "warning"
        yield HealthFinding("leftover_processes", severity, "gpu_oom", gpu, message)


def summarise(gpus: Sequence[GpuSample]) -> GpuSummary:
    def total[N: (int, float)](values: list[N | None]) -> N | None:
        known = [value for value in values if value is not None]
        return sum(known) if known else None

    def most(values: list[int | None]) -> int | None:
        return max((value for value in values if value is not None), default=None)

    return GpuSummary(
        gpus=sum(not gpu.lost for gpu in gpus),
        hottest_celsius=most([gpu.celsius for gpu in gpus]),
        power_watts=total([gpu.watts for gpu in gpus]),
        most_memory_bytes=most([gpu.memory_used for gpu in gpus]),
        ecc_corrected=total([gpu.ecc_corrected for gpu in gpus]),
        ecc_uncorrected=total([gpu.ecc_uncorrected for gpu in gpus]),
        throttled_gpus=sum(bool(_throttling(gpu)) for gpu in gpus),
    )
