"""Judges samples of a node's GPUs, and sums them up. Nothing here does I/O."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import takewhile
from statistics import median, median_low

from ...run.journal.causes import Cause
from ...run.text import duration, plural
from .findings import GpuSummary, HealthFinding, Severity
from .gpus import GpuProcess, GpuSample
from .trends import Series, growth, lasted

SUSTAINED_SECONDS = 120
WARMING_CELSIUS = 10
ERRORS_PER_WINDOW = 100
LEFTOVER_MEMORY_SHARE = 0.1
# A GPU that has just been given work warms up for minutes, and that is no trend.
_SETTLING_MINUTES = 5
_STEADY_POWER = 0.1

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

type _Problems = Iterator[tuple[str, Severity, str]]
"""For each problem of one GPU: its check, its severity, and the words that follow "GPU N"."""


def judge_count(found: int, expected: int) -> Iterator[HealthFinding]:
    """Excludes a node that has fewer GPUs than expected."""
    if found < expected:
        message = f"{plural(found, 'GPU')} visible, and {expected} expected"
        yield HealthFinding("gpu_count", "exclude", "gpu_hardware", None, message)


def judge_gpus(node: Sequence[Series[GpuSample]], max_celsius: float) -> Iterator[HealthFinding]:
    """Judges each GPU by its own recent samples, and its NVLinks against the other GPUs'."""
    latest = [series[-1][1] for series in node]
    usual_links = median_low([len(gpu.nvlinks_up) for gpu in latest if not gpu.lost] or [0])
    cliques = {gpu.fabric.clique for gpu in latest if gpu.fabric and gpu.fabric.registered}
    if len(cliques) > 1:
        message = f"its GPUs are split between NVLink cliques {sorted(cliques)}"
        yield HealthFinding("nvlink_clique", "swap", "interconnect", None, message)
    for series in node:
        gpu = series[-1][1]
        groups: list[tuple[Cause, _Problems]] = [
            ("gpu_hardware", _state(gpu)),
            ("gpu_hardware", _memory(series)),
            ("gpu_hardware", _heat(series, max_celsius)),
            ("gpu_hardware", _pcie(series)),
            ("interconnect", _nvlink(series, usual_links)),
            ("interconnect", _fabric(gpu)),
        ]
        # Whatever else a lost GPU reports is noise.
        for cause, problems in groups[:1] if gpu.lost else groups:
            for check, severity, message in problems:
                yield HealthFinding(check, severity, cause, gpu.index, f"GPU {gpu.index} {message}")


def _state(gpu: GpuSample) -> _Problems:
    if gpu.lost:
        yield "gpu_lost", "exclude", "is lost: the driver can no longer reach it"
    elif gpu.needs_reset or gpu.recovery_action not in (None, 0, _RECOVER_IMEX_DOMAIN):
        action = gpu.recovery_action or 1
        needed = _RECOVERY_ACTIONS.get(action, f"recovery action {action}")
        yield "gpu_reset", "exclude", f"needs {needed}, says the driver"


def _fabric(gpu: GpuSample) -> _Problems:
    if gpu.recovery_action == _RECOVER_IMEX_DOMAIN:
        yield "nvlink_fabric", "exclude", "needs its IMEX domain to recover, says the driver"
    elif gpu.fabric and not gpu.fabric.registered:
        why = f" (NVML error {gpu.fabric.status})" if gpu.fabric.status else " yet"
        yield "nvlink_fabric", "exclude", f"has not registered with the NVLink fabric{why}"


def _memory(series: Series[GpuSample]) -> _Problems:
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


def _heat(series: Series[GpuSample], max_celsius: float) -> _Problems:
    gpu = series[-1][1]
    if (gpu.celsius or 0) > max_celsius:
        seconds = lasted(series, lambda then: (then.celsius or 0) > max_celsius)
        yield "temperature", *_sustained(seconds, f"is at {gpu.celsius} °C, over {max_celsius:g}")
    if reasons := _throttling(gpu):
        seconds = lasted(series, lambda then: bool(_throttling(then)))
        yield "throttling", *_sustained(seconds, f"is throttled by {', '.join(reasons)}")
    if (rise := warming_at_steady_load(series)) >= WARMING_CELSIUS:
        yield "warming", "swap", f"has warmed by {rise:.0f} °C at a steady load"


def warming_at_steady_load(series: Series[GpuSample]) -> float:
    """Gives the °C gained since the GPU settled at its present power, from medians by minute."""
    by_age: dict[int, list[tuple[float, int]]] = defaultdict(list)
    for time, gpu in reversed(series):
        if gpu.watts is not None and gpu.celsius is not None:
            by_age[int((series[-1][0] - time) // 60)].append((gpu.watts, gpu.celsius))
    minutes = [
        (median(watts for watts, _ in points), median(celsius for _, celsius in points))
        for points in by_age.values()
    ]
    if not minutes:
        return 0.0
    watts_now, celsius_now = minutes[0]
    steady = takewhile(lambda then: abs(then[0] - watts_now) <= _STEADY_POWER * watts_now, minutes)
    settled = list(steady)[:-_SETTLING_MINUTES]
    return celsius_now - settled[-1][1] if settled else 0.0


def _pcie(series: Series[GpuSample]) -> _Problems:
    gpu = series[-1][1]
    if gpu.pcie_width and gpu.pcie_max_width and gpu.pcie_width < gpu.pcie_max_width:
        # Some cards narrow the link to save power, so only a busy one is judged.
        severity: Severity = "swap" if (gpu.busy_percent or 0) >= 50 else "warning"
        yield "pcie_width", severity, f"runs at PCIe x{gpu.pcie_width} of x{gpu.pcie_max_width}"
    if (count := growth(series, lambda then: then.pcie_replays)) >= ERRORS_PER_WINDOW:
        yield "pcie_replays", "warning", _rising(series, count, "PCIe replay")[1]


def _nvlink(series: Series[GpuSample], usual_links: int) -> _Problems:
    gpu = series[-1][1]
    if fallen := [n for n in gpu.nvlinks_down if any(n in then.nvlinks_up for _, then in series)]:
        yield "nvlink_down", "exclude", f"has lost NVLink {', '.join(map(str, sorted(fallen)))}"
    elif gpu.nvlinks_down and len(gpu.nvlinks_up) < usual_links:
        links = plural(len(gpu.nvlinks_up), "NVLink")
        yield "nvlink_down", "swap", f"has {links} up, and the other GPUs have {usual_links}"
    if count := growth(series, lambda then: then.nvlink_errors):
        yield "nvlink_errors", *_rising(series, count, "NVLink error")


def _throttling(gpu: GpuSample) -> list[str]:
    """Names the harmful reasons for which the GPU is throttled."""
    return [name for bit, name in _HARMFUL_THROTTLING.items() if bit & (gpu.throttle_reasons or 0)]


def _rising(series: Series[GpuSample], count: int, noun: str) -> tuple[Severity, str]:
    """Describes a counter's rise, which is a reason to swap the node if it is large."""
    message = f"had {plural(count, noun)} in {duration(series[-1][0] - series[0][0])}"
    return "swap" if count >= ERRORS_PER_WINDOW else "warning", message


def _sustained(seconds: float, message: str) -> tuple[Severity, str]:
    """Describes a condition, which is a reason to swap the node once it has lasted."""
    if seconds < SUSTAINED_SECONDS:
        return "warning", message
    return "swap", f"{message}, and has been for {duration(seconds)}"


def judge_processes(
    processes: Sequence[GpuProcess], own: Collection[int]
) -> Iterator[HealthFinding]:
    """Reports GPU memory that is held by processes other than the `own` pids."""
    foreign = [process for process in processes if process.pid not in own]
    for gpu in sorted({process.gpu for process in foreign}):
        here = [process for process in foreign if process.gpu == gpu]
        share = sum(process.memory_share for process in here)
        pids = ", ".join(str(process.pid) for process in here)
        message = f"GPU {gpu} has {share:.0%} of its memory held by other processes (pid {pids})"
        severity: Severity = "swap" if share >= LEFTOVER_MEMORY_SHARE else "warning"
        yield HealthFinding("leftover_processes", severity, "gpu_oom", gpu, message)


def summarise(gpus: Sequence[GpuSample]) -> GpuSummary:
    """Sums up a node's GPUs for dashboards."""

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
