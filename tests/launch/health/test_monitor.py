"""The monitor, through the real NVML binding."""

import os
import shutil
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import msgspec
import psutil
import pytest

from outlast.launch.health.findings import GpuSummary, HealthFinding
from outlast.launch.health.monitor import HealthMonitor
from outlast.run.settings.health import Health
from support.nvml import HANG, LOST, NO_DRIVER, RESET_REQUIRED, UNKNOWN_ERROR, UNSUPPORTED


class Node:
    """A machine with roomy disks, its own sysfs, and a clock that moves 10 s with each poll."""

    def __init__(self, machine, folder):
        self.machine, self.folder, self.now, self.disks = machine, folder, 0.0, {}

    def start(self, gpus=4, folders=(), call_seconds=30, **settings):
        self.monitor = HealthMonitor(
            Health(**{"kernel_log": str(self.machine.kernel_log)} | settings),
            gpus,
            folders,
            call_seconds=call_seconds,
            infiniband_root=self.folder / "infiniband",
            clock=lambda: self.now,
        )
        return brief(self.monitor.check())

    def poll(self, times=1):
        found = []
        for _ in range(times):
            self.now += 10
            found += self.monitor.poll()
        return brief(found)

    def port(
        self, device, state="4: ACTIVE", rate="400 Gb/sec (4X NDR)", layer="InfiniBand", **counters
    ):
        port = self.folder / "infiniband" / device / "ports/1"
        (port / "counters").mkdir(parents=True, exist_ok=True)
        (port / "state").write_text(f"{state}\n")
        (port / "rate").write_text(f"{rate}\n")
        (port / "link_layer").write_text(f"{layer}\n")
        for name, count in counters.items():
            (port / "counters" / name).write_text(f"{count}\n")

    def disk_usage(self, path):
        return SimpleNamespace(free=self.disks.get(str(path), lambda: 10**11)(), total=10**12)


def brief(findings):
    return [(finding.check, finding.severity, finding.gpu) for finding in findings]


@pytest.fixture
def node(machine, tmp_path, monkeypatch):
    node = Node(machine, tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", node.disk_usage)
    return node


def test_a_healthy_node_is_silent_and_gives_a_reading(node, machine):
    machine.set(2, celsius=71, ecc_corrected=5000, ecc_lifetime=9, memory_used=123)
    machine.set(0, throttle_reasons=0x1 | 0x4)
    node.port("mlx5_0", symbol_error=900, link_downed=7)
    node.port("mlx5_1", state="1: DOWN")
    machine.log(f"NVRM: Xid (PCI:{machine.address(1)}): 79, before the monitor started")
    assert node.start() + node.poll(3) == []
    assert node.monitor.reading == GpuSummary(4, 71, 2400, 123, 5000, 0, 0)
    assert brief(node.monitor.earlier_errors()) == [("xid_79", "warning", 1)]


def test_with_no_gpu_expected_the_hardware_is_not_looked_at(node, machine):
    machine.set(None, init=HANG)
    node.port("mlx5_0", state="1: DOWN")
    assert node.start(gpus=0, kernel_log="/no/such/log", dcgm_level=1) + node.poll() == []
    assert node.monitor.reading is None


@pytest.mark.parametrize(
    ("fault", "check", "severity"),
    [
        ({"all": LOST}, "gpu_lost", "exclude"),
        ({"celsius": RESET_REQUIRED}, "gpu_reset", "exclude"),
        ({"recovery_action": 2}, "gpu_reset", "exclude"),
        ({"ecc_uncorrected": 1}, "ecc_uncorrected", "exclude"),
        ({"remap_failed": 1, "remap_pending": 1}, "row_remap", "exclude"),
        ({"sram_worn_out": 1}, "sram", "exclude"),
        ({"nvlinks_down_mask": 1 << 17}, "nvlink_down", "exclude"),
        ({"remap_pending": 1}, "row_remap", "swap"),
        ({"pcie_width": 8}, "pcie_width", "swap"),
        ({"ecc_corrected": 500}, "ecc_corrected", "swap"),
        ({"nvlink_errors": 500}, "nvlink_errors", "swap"),
        ({"nvlink_errors": 500, "nvlink_crc_data": UNSUPPORTED}, "nvlink_errors", "swap"),
        ({"pcie_width": 8, "busy_percent": 0}, "pcie_width", "warning"),
        ({"pcie_replays": 500}, "pcie_replays", "warning"),
        ({"celsius": 89}, "temperature", "warning"),
        ({"throttle_reasons": 0x40}, "throttling", "warning"),
    ],
)
def test_a_fault_is_polled_once_and_stands_at_the_next_check(node, machine, fault, check, severity):
    assert node.start() == []
    machine.set(2, **fault)
    assert node.poll(3) == [(check, severity, 2)]
    standing = node.monitor.check()
    assert brief(standing) == ([] if severity == "warning" else [(check, severity, 2)])
    assert msgspec.json.decode(msgspec.json.encode(standing), type=list[HealthFinding]) == standing


def test_faults_that_were_there_before_the_launch(node, machine):
    machine.set(0, handle=UNKNOWN_ERROR)
    machine.set(3, nvlinks_down_mask=3)
    assert node.start(gpus=8) == [
        ("gpu_count", "exclude", None),
        ("gpu_lost", "exclude", 0),
        ("nvlink_down", "swap", 3),
    ]


def test_no_driver_excludes_a_node_that_should_have_gpus(node, machine):
    machine.set(None, init=NO_DRIVER)
    assert node.start() == [("gpu_count", "exclude", None)]


def test_xid_79_excludes_for_good_and_xid_13_does_not(node, machine):
    node.start()
    for _ in range(50):
        machine.xid(0, 13)
    assert node.poll() == [("xid_13", "warning", 0)]
    assert node.monitor.check() == []
    machine.xid(1, 79)
    machine.log(f"NVRM: Xid (PCI:{machine.address(1)}): 79, GPU has fallen off the bus.")
    assert node.poll(2) == [("xid_79", "exclude", 1)]
    assert brief(node.monitor.check()) == [("xid_79", "exclude", 1)]


def test_the_kernel_log_is_followed_through_half_lines_and_rotation(node, machine):
    node.start()
    with machine.kernel_log.open("ab", buffering=0) as log:
        log.write(b"\xff nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 20034, Fa")
        assert node.poll() == []
        log.write(b"tal, Link 30 LTSSM Fault Up\n")
    assert node.poll() == [("sxid_20034", "exclude", None)]
    machine.kernel_log.rename(machine.folder / "kernel.log.1")
    machine.log("Out of memory: Killed process 77 (python)")
    machine.log(f"NVRM: GPU {machine.address(3)}.0: GPU has fallen off the bus.")
    assert node.poll(2) == [("oom_killer", "warning", None), ("xid_79", "exclude", 3)]


def test_nodes_that_share_a_machine_do_not_blame_one_another(node, machine, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    node.port("mlx5_0")
    assert node.start(gpus=2) == []
    machine.set(0, all=LOST)
    machine.xid(1, 79)
    machine.log(f"NVRM: Xid (PCI:{machine.address(1)}): 79, GPU has fallen off the bus.")
    assert node.poll() == []
    machine.log("nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 20034, Fatal, Link 30")
    node.port("mlx5_0", state="1: DOWN")
    assert {severity for _, severity, _ in node.poll()} == {"warning"}
    machine.xid(3, 48)
    assert node.poll() == [("xid_48", "exclude", 3)]


def test_unsupported_calls_are_no_fault(node, machine):
    for gpu in range(4):
        machine.set(gpu, events=UNSUPPORTED, ecc_corrected=UNSUPPORTED)
    assert node.start() == []
    for gpu in range(4):
        machine.set(gpu, all=UNSUPPORTED)
    assert node.poll(2) + node.monitor.check() == []
    assert node.monitor.reading == GpuSummary(4, None, None, None, None, None, 0)


def test_a_stuck_call_costs_one_warning_and_one_thread_and_hides_no_xid(node, machine):
    assert node.start(call_seconds=2) == []
    threads = threading.active_count()
    machine.set(0, celsius=HANG)
    machine.xid(2, 119)
    assert node.poll(500) == [("nvml", "warning", None), ("xid_119", "exclude", 2)]
    assert threading.active_count() <= threads + 1
    assert node.monitor.reading is None
    machine.log(f"NVRM: Xid (PCI:{machine.address(0)}): 79, GPU has fallen off the bus.")
    assert node.poll() == [("xid_79", "exclude", 0)]
    machine.set(0, celsius=50)
    while node.monitor.reading is None:
        assert node.poll() == []


def test_an_unreadable_log_and_a_missing_dcgmi_cost_one_warning_each(node, monkeypatch):
    monkeypatch.setenv("PATH", str(node.folder))
    found = node.start(kernel_log=str(node.folder / "absent"), dcgm_level=1)
    assert found == [("kernel_log", "warning", None), ("dcgm", "warning", None)]
    node.now += 86_400
    assert node.poll() + node.monitor.check() == []


def test_rising_correctable_errors_warn_and_then_ask_for_a_swap(node, machine):
    node.start()
    found = []
    for count in range(0, 200, 5):
        machine.set(1, ecc_corrected=count)
        found += node.poll()
    assert found == [("ecc_corrected", "warning", 1), ("ecc_corrected", "swap", 1)]


def test_lasting_heat_asks_for_a_swap_and_heat_that_returns_is_news(node, machine):
    node.start()
    machine.set(1, throttle_reasons=0x20)
    assert node.poll(12) == [("throttling", "warning", 1)]
    assert node.poll() == [("throttling", "swap", 1)]
    machine.set(1, throttle_reasons=0)
    node.now += 4000
    assert node.poll() == [("throttling", "cleared", 1)]
    machine.set(1, throttle_reasons=0x20)
    assert node.poll() == [("throttling", "warning", 1)]


def test_a_gpu_that_warms_at_a_steady_load_is_swapped_before_it_is_hot(node, machine):
    node.start()
    found = node.poll(40)
    for celsius in range(60, 75):
        machine.set(3, celsius=celsius)
        found += node.poll(3)
    assert found == [("warming", "swap", 3)]


def test_leftover_processes_are_those_that_are_not_ours(node, machine):
    node.start()
    machine.set(0, pid=111, memory_used=60 * 10**9)
    machine.set(1, pid=222, memory_used=60 * 10**9)
    machine.set(2, pid=333, memory_used=10**8)
    assert node.poll() == []
    assert brief(node.monitor.check(own_pids={111})) == [
        ("leftover_processes", "swap", 1),
        ("leftover_processes", "warning", 2),
    ]


def test_an_ignored_check_only_warns(node, machine):
    machine.set(0, ecc_uncorrected=1)
    assert node.start(ignore=["ecc_uncorrected"]) == [("ecc_uncorrected", "warning", 0)]


def test_infiniband_is_judged_by_its_changes(node):
    for device in "abc":
        node.port(device, link_downed=40, symbol_error=65_000)
    assert node.start() == []
    node.port("a", link_downed=41)
    assert node.poll() == [("infiniband_flaps", "warning", None)]
    node.port("a", link_downed=42)
    assert node.poll() == [("infiniband_flaps", "swap", None)]
    node.port("b", symbol_error=0)
    (node.folder / "infiniband/a/ports/1/state").unlink()
    assert node.poll() == []
    node.port("b", symbol_error=300, rate="100 Gb/sec (1X NDR)")
    assert node.poll() == [("infiniband_rate", "swap", None), ("infiniband_errors", "swap", None)]
    node.port("b", state="1: DOWN")
    shutil.rmtree(node.folder / "infiniband/c")
    down, passed = ("infiniband_down", "exclude", None), ("infiniband_down", "cleared", None)
    assert node.poll() == [down, down, ("infiniband_rate", "cleared", None)]
    node.port("b")
    assert node.poll() == [passed]
    node.now += 7200
    assert passed not in node.poll(), "c has been gone for longer than counters are remembered"


def h100_ports(node, layer="InfiniBand"):
    """Eight rails and a bond for management, as on an H100 node."""
    for number in (0, 1, 4, 5, 6, 7, 8, 9):
        node.port(f"mlx5_{number}", layer=layer)
    node.port("mlx5_bond_0", rate="100 Gb/sec (4X EDR)", layer="Ethernet")


@pytest.mark.parametrize("layer", ["InfiniBand", "Ethernet"])
def test_only_compute_ports_are_judged_and_counted(node, layer):
    h100_ports(node, layer)
    assert node.start(infiniband_ports=8) == []
    node.port("mlx5_bond_0", state="1: DOWN", layer="Ethernet", link_downed=9)
    assert (node.poll(), node.monitor.port_rates) == ([], [400] * 8)
    for fault in ({"state": "1: DOWN"}, {"rate": "100 Gb/sec (1X NDR)"}):
        h100_ports(node, layer)
        node.port("mlx5_4", layer=layer, **fault)
        assert node.start(infiniband_ports=8) == [("infiniband_count", "exclude", None)]
        assert (node.start(), node.monitor.port_rates) == ([], [400] * 7)


@pytest.mark.parametrize(
    ("variable", "gigabits"),
    [("mlx5", 3300), ("=mlx5_0:1,mlx5_1:2,mlx5", 400), ("^mlx5_bond", 3200), ("^=mlx5_0", 2900)],
)
def test_nccls_own_choice_of_ports_decides(node, monkeypatch, variable, gigabits):
    h100_ports(node)
    monkeypatch.setenv("NCCL_IB_HCA", variable)
    node.start()
    assert sum(node.monitor.port_rates) == gigabits


def test_a_counter_that_can_rise_no_further_costs_one_warning(node):
    node.port("mlx5_0", excessive_buffer_overrun_errors=15)
    node.port("mlx5_1", link_downed=255)
    assert node.start() + node.poll(3) == [("infiniband_counters", "warning", None)]


@pytest.mark.parametrize(
    "fault", [{"recovery_action": 5}, {"fabric_state": 2}, {"fabric_status": 999}]
)
def test_trouble_with_the_nvlink_fabric_may_pass(node, machine, fault):
    sound = {"recovery_action": 0, "fabric_state": 3, "fabric_status": 0}
    machine.set(1, **sound)
    assert node.start() == []
    machine.set(1, **fault)
    (finding,) = node.monitor.poll()
    assert (finding.check, finding.severity, finding.may_pass) == ("nvlink_fabric", "exclude", True)
    machine.set(1, **sound)
    assert node.poll() == [("nvlink_fabric", "cleared", 1)]


def test_gpus_in_different_nvlink_cliques_ask_for_a_swap(node, machine):
    for gpu in range(4):
        machine.set(gpu, fabric_state=3, fabric_clique=7 + (gpu == 2))
    assert node.start() == [("nvlink_clique", "swap", None)]


def test_too_few_active_ports_exclude_only_if_a_number_is_set(node):
    node.port("a", state="2: INIT")
    assert node.start() == [("infiniband_count", "warning", None)]
    assert node.start(infiniband_ports=1) == [("infiniband_count", "exclude", None)]


def test_full_or_stalled_shared_storage_never_blames_the_node(node, machine):
    released = threading.Event()
    node.disks = {"/full": lambda: 0, "/stalled": lambda: released.wait() and 0}
    folders = [Path("/full"), Path("/stalled")]
    try:
        assert node.start(folders=folders, call_seconds=2) == [("disk", "warning", None)] * 2
        machine.xid(0, 79)
        assert node.poll(3) == [("xid_79", "exclude", 0)]
    finally:
        released.set()


@pytest.mark.parametrize(("filesystem", "severity"), [("xfs", "swap"), ("lustre", "warning")])
def test_full_scratch_space_is_worth_a_swap_only_if_it_is_local(
    node, monkeypatch, filesystem, severity
):
    mounts = [SimpleNamespace(mountpoint="/", fstype="ext4")]
    mounts += [SimpleNamespace(mountpoint="/scratch", fstype=filesystem)]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    monkeypatch.setenv("TMPDIR", "/scratch/me")
    node.disks = {"/scratch/me": lambda: 0}
    assert node.start() == [("disk", severity, None)]


def test_dcgmi_runs_when_asked_and_only_on_our_gpus(node, program, monkeypatch):
    report = Path(__file__).parent / "dcgm/v4-faulty-memory-two-gpus/diag.json"
    dcgmi = program("dcgmi", f'echo "$@" >> {node.folder}/calls; cat {report}; exit 226')
    monkeypatch.setenv("PATH", f"{dcgmi.parent}:{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    assert node.start(gpus=2) == []
    assert node.start(gpus=2, dcgm_level=2) == [("dcgm", "exclude", 2)]
    assert node.monitor.check(diagnostics=False) == []
    assert (node.folder / "calls").read_text() == "diag -r 2 -j -i 2,3\n"


@pytest.mark.parametrize(
    ("body", "severities"),
    [("exit 0", []), ("exit 1", ["exclude"]), ("no-such-tool", ["warning"])],
)
def test_the_sites_script_decides_by_its_exit_status(node, program, body, severities):
    found = node.start(gpus=0, script=str(program("check me", body)))
    assert found == [("script", severity, None) for severity in severities]


def test_a_script_that_hangs_is_ended_with_its_children(node, program):
    script = program("check", f"sleep 600 & echo $! > {node.folder}/pid; wait")
    assert node.start(gpus=0, script=str(script), script_seconds=1) == [("script", "warning", None)]
    pid, deadline = int((node.folder / "pid").read_text()), time.monotonic() + 30
    with pytest.raises(psutil.NoSuchProcess):
        while time.monotonic() < deadline:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                raise psutil.NoSuchProcess(pid)
