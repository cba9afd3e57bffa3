import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pynvml
import pytest

from support.in_process import outlast
from support.nvml import LOST, NO_DRIVER, GpuMachine

CASES = sorted((Path(__file__).parents[1] / "launch/health/dcgm").glob("*/diag.json"))


@pytest.fixture
def machine(tmp_path):
    return GpuMachine(tmp_path, gpus=2)


@pytest.fixture
def health(machine):
    def run(*arguments):
        log = f"health.kernel_log={machine.kernel_log}"
        command = [Path(sys.executable).with_name("outlast"), "health", log, *arguments]
        environment = os.environ | machine.environment
        environment.pop("CUDA_VISIBLE_DEVICES", None)
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    return run


def verdict(done):
    document = json.loads(done.stdout)
    assert done.returncode == (0 if document["healthy"] else 1)
    return {"healthy": document["healthy"], "gpus": document["gpus"]}


@pytest.mark.parametrize("report", CASES, ids=lambda report: report.parent.name)
def test_saved_dcgm_reports(report):
    expected = json.loads(report.with_name("expected.json").read_text())
    assert verdict(outlast("health", "--dcgm", report, "--json", status=None)) == expected


@pytest.mark.slow
def test_exit_statuses_fit_a_prolog(health, machine):
    machine.set(0, remap_pending=1)
    assert verdict(health("--json")) == {"healthy": True, "gpus": []}
    assert verdict(health("--json", "--strict")) == {"healthy": False, "gpus": [0]}
    machine.set(1, all=LOST)
    done = health()
    assert done.returncode == 1
    assert "exclude  gpu_lost: GPU 1 is lost" in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("error", [NO_DRIVER, pynvml.NVML_ERROR_LIBRARY_NOT_FOUND])
def test_a_machine_without_gpus_is_healthy_unless_some_are_expected(health, machine, error):
    machine.set(None, init=error)
    done = health("--json")
    assert (json.loads(done.stdout)["findings"], done.stderr, done.returncode) == ([], "", 0)
    assert verdict(health("--json", "--gpus", "8")) == {"healthy": False, "gpus": []}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--dcgm", "/no/such/file"], "cannot read /no/such/file"),
        (["--dcgm", __file__], "is not the output of"),
        (["--burn-in", "nan"], "must be above 0"),
        (["health.dcgm_level=9"], "health.dcgm_level=9"),
        (["train.steps=1"], "only health settings"),
    ],
)
def test_bad_input(arguments, message):
    done = outlast("health", "--json", *arguments, status=2)
    assert done.stdout == ""
    assert message in done.stderr


@pytest.mark.slow
def test_being_terminated_ends_the_check_that_it_was_running(tmp_path):
    script = tmp_path / "check"
    script.write_text("#!/bin/sh\nsleep 600 &\nwait\n")
    script.chmod(0o755)
    program = Path(sys.executable).with_name("outlast")
    with psutil.Popen([program, "health", "--gpus=0", f"health.script={script}"]) as process:
        while len(children := process.children(recursive=True)) < 2:
            assert process.poll() is None
            time.sleep(0.05)
        process.terminate()
    deadline = time.monotonic() + 30
    while any(map(is_alive, children)):
        assert time.monotonic() < deadline


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(("driver", "status"), [(None, 1), ("nouveau", 1), ("vfio-pci", 0)])
def test_cards_that_lack_their_driver_are_no_healthy_cpu_node(
    tmp_path, monkeypatch, driver, status
):
    for address, kind in [("0000:18:00.0", "0x030200"), ("0000:05:00.0", "0x068000")]:
        (device := tmp_path / address).mkdir()
        (device / "vendor").write_text("0x10de\n")
        (device / "class").write_text(f"{kind}\n")
        if driver:
            (device / "driver").symlink_to(f"../../bus/pci/drivers/{driver}")
    monkeypatch.setattr("outlast.launch.health.gpus.PCI_DEVICES", tmp_path)
    monkeypatch.setattr("outlast.launch.health.inspection.has_gpus", lambda: False)
    assert ("and 1 expected" in outlast("health", status=status).stdout) == bool(status)
