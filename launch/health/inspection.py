"""Takes one look at a node, or at its saved DCGM report, outside any run."""

import socket
from pathlib import Path

import msgspec

from ...run.errors import UserError
from ...run.runtime.burn_in import BurnInResult
from ...run.settings.health import Health
from ...run.system.small_files import read_text
from ...run.text import plural
from .burn_in import burn_in
from .dcgm import judge_report
from .findings import GpuSummary, HealthFinding
from .gpu_rules import judge_count
from .gpus import driverless_gpus, has_gpus, visible_gpus
from .monitor import HealthMonitor


class Inspection(msgspec.Struct, frozen=True):
    """What one look has found."""

    checked: str
    """What was looked at, in words."""
    findings: list[HealthFinding]
    reading: GpuSummary | None = None
    burn_in: list[BurnInResult] = []
    gpu_uuids: list[str] = []
    port_rates: list[float] | None = None
    """The rates of the active compute ports, in Gb/s."""


def inspect_node(settings: Health, gpus: int | None, burn_seconds: float | None) -> Inspection:
    """Checks this node, and then burns it in for `burn_seconds` unless it is already unfit.

    Unless `gpus` says how many to expect, it checks those that the driver lists or lacks.
    """
    if gpus is None and not has_gpus():
        gpus = driverless_gpus()
    expected = int(has_gpus()) if gpus is None else gpus
    monitor = HealthMonitor(settings, expected)
    findings = monitor.check() + monitor.earlier_errors()
    # A run only warns of a missing NVML library. Here, it is how a node with no driver looks.
    counted = {*settings.ignore, *(finding.check for finding in findings)}
    if gpus and "gpu_count" not in counted and not has_gpus():
        findings += judge_count(0, gpus)
    results: list[BurnInResult] = []
    if burn_seconds and all(finding.severity != "exclude" for finding in findings):
        devices = visible_gpus() if expected else []
        if expected and not devices:
            raise UserError("cannot burn in the GPUs: NVML lists none. Try it without --burn-in.")
        results, burn_findings = burn_in(burn_seconds, devices)
        # Load brings out Xids, ECC errors and heat.
        findings += burn_findings + [each for each in monitor.poll() if each.severity != "cleared"]
    found = plural(monitor.reading.gpus if monitor.reading else 0, "GPU")
    uuids = [gpu.uuid for gpu in visible_gpus()] if monitor.reading else []
    checked = f"{socket.gethostname()}, with {found}"
    return Inspection(checked, findings, monitor.reading, results, uuids, monitor.port_rates)


def inspect_dcgm_file(path: Path) -> Inspection:
    """Judges the saved output of `dcgmi diag -j`."""
    try:
        return Inspection(str(path), judge_report(read_text(path)))
    except ValueError as error:
        raise UserError(f"{path} is not the output of `dcgmi diag -j`: {error}") from None
