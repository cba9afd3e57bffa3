"""Times an all-reduce over all ranks, and refuses to train if NCCL fell back to TCP sockets."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from ...run.journal.events import Notice
from ...run.link.client import ControlClient
from ...run.link.messages import JournalEvent
from ...run.settings import Settings
from ...run.text import size
from ..failures import KnownFailure

_BYTES = {"cuda": 256 << 20, "cpu": 1 << 20}
_ROUNDS = 3
# InfiniBand, RoCE and EFA, and then Slingshot. A container sees these without the devices' files.
_ADAPTER_CLASSES = (Path("/sys/class/infiniband"), Path("/sys/class/cxi"))


@dataclass(frozen=True)
class Network:
    """What a timed all-reduce over all ranks has shown."""

    ranks: int
    bus_rate: float
    on_sockets: bool
    has_rdma: bool
    """Whether some node has an RDMA adapter."""


def check_network(settings: Settings, client: ControlClient, device: torch.device) -> None:
    """Measures and judges the network, and journals the result. Every rank must call it."""
    config = client.assignment.config
    is_new_run = config.memory_step is None and not config.disk_steps
    network = measure_network(device)
    notices = judge_network(network, device.type, settings.cluster.allow_sockets, is_new_run)
    if client.assignment.rank == 0:
        for notice in notices:
            client.send(JournalEvent(notice))


def measure_network(device: torch.device) -> Network:
    """Times an all-reduce. Every rank must call it, and all get the same answer."""
    ranks = dist.get_world_size()
    payload = _BYTES[device.type]
    buffer = torch.zeros(payload // 4, device=device)

    def all_reduce() -> float:
        began = time.perf_counter()
        dist.all_reduce(buffer)
        buffer[0].item()  # waits for the GPU
        return time.perf_counter() - began

    def went_through_sockets() -> bool:
        before = bytes_through_sockets()
        times.append(all_reduce())
        during = bytes_through_sockets()
        time.sleep(times[-1])  # to see what the node sends anyway, such as a checkpoint
        # RDMA and NVLink pass the kernel by. Over sockets, a node sends the payload at least once.
        return (during - before) - (bytes_through_sockets() - during) > payload / 2

    all_reduce()  # the first one also connects
    times: list[float] = []
    rounds = [went_through_sockets() for _ in range(_ROUNDS)]
    has_rdma = any(any(folder.glob("*")) for folder in _ADAPTER_CLASSES)
    worst = torch.tensor([min(times), all(rounds), has_rdma], device=device)
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    seconds, on_sockets, has_rdma = worst.tolist()
    bus_rate = 2 * (ranks - 1) / ranks * payload / seconds
    return Network(ranks, bus_rate, bool(on_sockets), bool(has_rdma))


def judge_network(network: Network, device: str, allowed: bool, is_new_run: bool) -> list[Notice]:
    """Gives notices, or raises if NCCL uses sockets in place of RDMA and that is not `allowed`.

    A new run then ends, since its set-up is wrong. One that has trained before is restarted, as
    after any fault of the network.
    """
    way = ", through sockets" if network.on_sockets else ""
    rate = f"{size(network.bus_rate)}/s of bus bandwidth{way} (measured)"
    speed = Notice("info", f"all-reduce over {network.ranks} ranks: {rate}")
    if not network.on_sockets or device != "cuda":
        return [speed]
    if allowed or not network.has_rdma:
        why = "cluster.allow_sockets is set" if allowed else "no node shows an RDMA adapter"
        slow = "Training may be many times slower than over InfiniBand, RoCE or EFA"
        return [speed, Notice("warning", f"NCCL uses TCP sockets, and {why}. {slow}")]
    text = (
        f"NCCL has fallen back from RDMA to TCP sockets: an all-reduce had {rate}. {_remedy()} "
        "To train over sockets anyway, set cluster.allow_sockets=true"
    )
    raise KnownFailure("user_error" if is_new_run else "interconnect", text, final=is_new_run)


def _remedy() -> str:
    for name, value in (("NCCL_IB_DISABLE", "1"), ("NCCL_NET", "socket")):
        if os.environ.get(name, "").lower() == value:
            return f"Unset {name}={os.environ[name]}, which turns RDMA off."
    return (
        "Check that the ports are up, and that the nodes and the container have /dev/infiniband, "
        "libibverbs and the site's NCCL plugin. EFA and Slingshot need the plugin aws-ofi-nccl, "
        "which slurm/Dockerfile adds for EFA with EFA_INSTALLER. NCCL_DEBUG=INFO shows what NCCL "
        "tried."
    )


def bytes_through_sockets() -> int:
    """Gives the bytes that this host's IP stack has sent, whatever NCCL's version or plugins."""
    rows = [line.split() for line in _lines("netstat") if line.startswith("IpExt:")]
    counters = dict(zip(*rows, strict=True)) | dict(line.split() for line in _lines("snmp6"))
    return int(counters.get("OutOctets", 0)) + int(counters.get("Ip6OutOctets", 0))


def _lines(name: str) -> list[str]:
    path = Path("/proc/net", name)
    return path.read_text().splitlines() if path.exists() else []
