import os
import subprocess
import sys

import psutil
import pytest

from outlast.launch.topology import numa
from outlast.launch.topology.numa import bind, choose_cores, cores_for_ranks
from support.nvml import LOST, GpuMachine

# As in a DGX H100: two sockets of 56 cores, and the second hyperthreads numbered from 112.
SOCKETS = [{*range(56), *range(112, 168)}, {*range(56, 112), *range(168, 224)}]
LOCAL = [SOCKETS[gpu // 4] for gpu in range(8)]
SIBLINGS = {n: frozenset({n % 112, n % 112 + 112}) for n in range(224)}


def test_ranks_split_their_socket_by_physical_cores():
    chosen, notice = choose_cores(LOCAL, range(224), SIBLINGS)
    assert notice is None
    for rank, cores in enumerate(chosen):
        assert cores == {14 * rank + n + thread for n in range(14) for thread in (0, 112)}


def test_only_granted_cores_are_used_and_too_few_are_shared():
    chosen, _ = choose_cores(LOCAL, {0, 1, 2, 3, 4, 112, 56, 57}, SIBLINGS)
    assert chosen == [{0, 112}, {1}, {2}, {3, 4}, *[{56, 57}] * 4]


def test_no_binding_if_a_gpu_has_none_of_the_granted_cores():
    chosen, notice = choose_cores(LOCAL, range(8), SIBLINGS)
    assert chosen is None
    assert "has cores 0-7, and local rank 4's GPU is near cores 56-111,168-223" in notice


@pytest.fixture
def machine(tmp_path, monkeypatch):
    made = GpuMachine(tmp_path / "nvml", gpus=3)
    made.attach(monkeypatch)
    for gpu, cores in enumerate(["0-1,4-5", "0-7", "2-3,6-7"]):
        folder = tmp_path / "bus/pci/devices" / f"{made.address(gpu)}.0"
        folder.mkdir(parents=True)
        (folder / "local_cpulist").write_text(f"{cores}\n")
    for core in range(8):
        folder = tmp_path / f"devices/system/cpu/cpu{core}/topology"
        folder.mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{core % 4},{core % 4 + 4}\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(7)))
    return made


def test_reads_the_visible_gpus_in_their_order(machine, tmp_path, monkeypatch):
    assert numa.cores_near_gpus(tmp_path)[1] == set(range(8))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,0")
    assert cores_for_ranks(2, tmp_path) == ([{2, 3, 6}, {0, 1, 4, 5}], None)


def test_trouble_costs_a_notice(machine, tmp_path):
    assert "GPUs for 3" in cores_for_ranks(4, tmp_path)[1]
    assert "No such file" in cores_for_ranks(3, tmp_path / "hidden")[1]
    machine.set(1, all=LOST)
    assert "lost" in cores_for_ranks(3, tmp_path)[1]


def test_binds_every_thread_of_a_running_process():
    granted = os.sched_getaffinity(0)
    if len(granted) < 2:
        pytest.skip("with one core, every thread is bound already")
    script = (
        "import sys, threading\n"
        "for _ in range(3): threading.Thread(target=threading.Event().wait, daemon=True).start()\n"
        "print(flush=True); sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as rank:
        rank.stdout.readline()
        assert bind(rank.pid, {max(granted)}) is None
        threads = psutil.Process(rank.pid).threads()
        assert [os.sched_getaffinity(thread.id) for thread in threads] == [{max(granted)}] * 4
        assert "not bound to cores 99999" in bind(rank.pid, {99999})
    assert "not bound" in bind(rank.pid, granted)
