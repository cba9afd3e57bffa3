"""Times an all-reduce over all ranks, and tells whether it went through the kernel's sockets."""

import time
from pathlib import Path

import torch
import torch.distributed as dist

from ..run.journal.events import Notice
from ..run.units import size

_BYTES = {"cuda": 256 << 20, "cpu": 1 << 20}
_ROUNDS = 3


def measure_network(device: torch.device, nodes: int) -> list[Notice]:
    """Every rank must call it, and all get the same answer."""
    ranks, payload = dist.get_world_size(), _BYTES[device.type]
    buffer = torch.zeros(payload // 4, device=device)

    def all_reduce() -> float:
        began = time.perf_counter()
        dist.all_reduce(buffer)
        buffer[0].item()  # waits for the GPU
        return time.perf_counter() - began

    all_reduce()  # the first one also connects
    before = bytes_through_sockets()
    seconds = min(all_reduce() for _ in range(_ROUNDS))
    # RDMA and NVLink pass the kernel by. Over sockets, a node sends the payload at least once.
    on_sockets = bytes_through_sockets() - before > _ROUNDS * payload / 2
    worst = torch.tensor([seconds, float(on_sockets)], device=device)
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    bus_rate = 2 * (ranks - 1) / ranks * payload / worst[0].item()
    return judge_network(device.type, nodes, ranks, bus_rate, bool(worst[1].item()))


def judge_network(
    device: str, nodes: int, ranks: int, bus_rate: float, on_sockets: bool
) -> list[Notice]:
    way = ", through sockets" if on_sockets else ""
    speed = f"all-reduce over {ranks} ranks: {size(bus_rate)}/s of bus bandwidth{way} (measured)"
    notices = [Notice("info", speed)]
    if on_sockets and device == "cuda" and nodes > 1:
        warning = (
            "NCCL HAS FALLEN BACK TO TCP SOCKETS, which makes training many times slower than "
            "InfiniBand or RoCE would. Check that the nodes, and the container, have "
            "/dev/infiniband and the site's NCCL plugin. NCCL_DEBUG=INFO shows what NCCL tried"
        )
        notices.append(Notice("warning", warning))
    return notices


def bytes_through_sockets() -> int:
    """Sent by this host's IP stack. The counters need no knowledge of NCCL's version or plugins."""
    rows = [line.split() for line in _lines("netstat") if line.startswith("IpExt:")]
    counters = dict(zip(*rows, strict=True)) | dict(line.split() for line in _lines("snmp6"))
    return int(counters.get("OutOctets", 0)) + int(counters.get("Ip6OutOctets", 0))


def _lines(name: str) -> list[str]:
    path = Path("/proc/net", name)
    return path.read_text().splitlines() if path.exists() else []
