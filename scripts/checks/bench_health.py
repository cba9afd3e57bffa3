"""The share of a core that health polls take, and the time of the known-answer matmul.

Uses the machine's GPUs. With none, it uses eight of the tests' stand-ins, which leaves out the
driver's own cost.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import pytest

from outlast.launch.health.gpus import visible_gpus
from outlast.launch.health.monitor import HealthMonitor
from outlast.launch.health.trends import WINDOW_SECONDS
from outlast.run.settings.health import Health

TARGET_SHARE = 0.02
POLLS = 100


def poll_share(settings: Health, gpus: int) -> float:
    now = 0.0
    monitor = HealthMonitor(settings, gpus, [Path.cwd()], clock=lambda: now)
    costs = []
    # Only polls with a full window of samples count.
    for _ in range(int(WINDOW_SECONDS / settings.poll_seconds) + POLLS):
        now += settings.poll_seconds
        start = time.process_time()
        monitor.poll()
        costs.append(time.process_time() - start)
    return statistics.mean(costs[-POLLS:]) / settings.poll_seconds


def known_answer_seconds(device: str) -> float:
    from outlast.train.known_answer import matmul_is_exact

    times = []
    for _ in range(50):
        start = time.perf_counter()
        if not matmul_is_exact(device):
            sys.exit(f"{device} gave a wrong answer")
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    gpus = visible_gpus()
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        settings = Health()
        if not gpus:
            from support.nvml import GpuMachine

            machine = GpuMachine(folder, gpus=8)
            machine.attach(patch)
            settings = Health(kernel_log=str(machine.kernel_log))
        share = poll_share(settings, len(gpus) or 8)
    what = f"{len(gpus)} x {gpus[0].name}" if gpus else "8 stand-in GPUs"
    print(f"polls of {what}: {share:.2%} of a core (target: under {TARGET_SHARE:.0%})")
    device = "cuda" if gpus else "cpu"
    print(f"known-answer matmul on {device}: {1000 * known_answer_seconds(device):.2f} ms")
    sys.exit(share >= TARGET_SHARE)


if __name__ == "__main__":
    main()
