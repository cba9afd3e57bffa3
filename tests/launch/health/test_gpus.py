import os
import subprocess
import sys

import pytest

from outlast.launch.health.gpus import Gpu, has_gpus, used_memory, visible_gpus
from support.nvml import HANG, LOST, NO_DRIVER, GpuMachine


@pytest.mark.parametrize(
    ("variable", "indexes"),
    [
        ("2,0", [2, 0]),
        ("", []),
        ("-1", []),
        ("1,9,2", [1]),
        (f"{GpuMachine.uuid(3)}, GPU-000000a1", [3, 1]),
        ("GPU-000000a", []),
    ],
)
def test_visibility_follows_cuda(machine, monkeypatch, variable, indexes):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable)
    for gpu in range(4):
        machine.set(gpu, memory_used=1000 + gpu)
    assert [gpu.index for gpu in visible_gpus()] == indexes
    assert used_memory() == [1000 + index for index in indexes]


def test_a_lost_gpu_is_left_out(machine):
    machine.set(1, all=LOST)
    assert visible_gpus() == [
        Gpu(index, machine.uuid(index), "Emulated GPU", 80_000_000_000) for index in (0, 2, 3)
    ]


def test_no_driver_is_no_news(machine, capsys):
    machine.set(None, init=NO_DRIVER)
    assert (visible_gpus(), used_memory(), has_gpus()) == ([], None, False)
    assert capsys.readouterr() == ("", "")


def test_a_call_that_never_returns_costs_one_warning_and_lets_the_process_exit(machine):
    machine.set(0, memory_total=HANG)
    code = """
from outlast.launch.health import gpus
gpus._time_limit._seconds = 0.3
print(gpus.visible_gpus(), gpus.used_memory(), gpus.visible_gpus())
"""
    environment = os.environ | machine.environment
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=60
    )
    assert done.stdout == "[] None []\n"
    assert done.stderr == "NVML did not answer within 0.3 s\n"
