import pytest

from support.nvml import GpuMachine


@pytest.fixture
def machine(tmp_path, monkeypatch):
    machine = GpuMachine(tmp_path / "nvml", gpus=4)
    machine.attach(monkeypatch)
    return machine


@pytest.fixture
def program(tmp_path):
    def write(name, body):
        path = tmp_path / "bin" / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)
        return path

    return write
