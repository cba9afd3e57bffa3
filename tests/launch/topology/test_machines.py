"""Machines as `nvidia-smi topo -m` shows them, rebuilt in the NVML stand-in and a sysfs.

The matrices are synthetic, and their answers model-labelled. NCCL chooses each GPU's adapter, so
`nearest_nic` is not checked.
"""

import json
import os
import re
from pathlib import Path

import pytest

from outlast.launch.topology.numa import cores_for_ranks
from support.in_process import outlast
from support.nvml import GpuMachine

FOLDER = Path(__file__).parent / "machines"
# Two sockets of 56 cores, and the second hyperthreads numbered from 112.
CORES = 112


@pytest.mark.parametrize("name", ["topo-matrix-dgx-twelve-nics", "topo-matrix-hgx-ten-nics"])
def test_is_healthy_and_each_rank_is_bound_to_its_gpus_numa_node(name, tmp_path, monkeypatch):
    expected = json.loads((FOLDER / name / "expected.json").read_text())
    matrix = (FOLDER / name / "topo.txt").read_text()
    rows = re.findall(r"^GPU\d\t.*?NV(\d+).*\t(\d+-[\d,-]+)\t", matrix, re.MULTILINE)
    machine = GpuMachine(tmp_path / "nvml", gpus=len(rows))
    machine.attach(monkeypatch)
    siblings = "devices/system/cpu/cpu{}/topology/thread_siblings_list"
    files = {siblings.format(n): f"{n % CORES},{n % CORES + CORES}" for n in range(2 * CORES)}
    for gpu, (links, cores) in enumerate(rows):
        machine.set(gpu, nvlinks_down_mask=(1 << 18) - (1 << int(links)))
        files[f"bus/pci/devices/{machine.address(gpu)}.0/local_cpulist"] = cores
    for path, text in files.items():
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(text)

    log = f"health.kernel_log={machine.kernel_log}"
    health = json.loads(outlast("health", log, f"--gpus={expected['gpu_count']}", "--json").stdout)
    assert (health["healthy"], health["gpus"]) == (expected["healthy"], expected["gpus"])

    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(2 * CORES)))
    chosen, _ = cores_for_ranks(expected["gpu_count"], tmp_path)
    nodes = [{core % CORES // (CORES // 2) for core in cores} for cores in chosen]
    assert nodes == [{node} for node in expected["numa"].values()]
