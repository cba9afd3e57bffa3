"""Keeps each rank on the cores nearest its GPU, within those that the job was granted."""

import contextlib
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import psutil
import pynvml

from ...run.system.timeouts import TimedOut, TimeLimit
from ..health.gpus import NVML_SECONDS, visible_indexes
from .hostlist import compress

Cores = frozenset[int]
"""Cores as Linux numbers them, so each hyperthread counts as one."""

SYSFS = Path("/sys")
# A thread that starts during one pass may copy the old cores from one that is not yet bound.
_MOST_PASSES = 10

_time_limit = TimeLimit("NVML", NVML_SECONDS)


def cores_for_ranks(ranks: int, sysfs: Path = SYSFS) -> tuple[list[Cores] | None, str | None]:
    """Chooses each local rank's cores on this node. Otherwise gives None, and the reason."""
    granted = os.sched_getaffinity(0)
    try:
        gpus = cores_near_gpus(sysfs)[:ranks]
        siblings = read_siblings(granted, sysfs)
    except (TimedOut, pynvml.NVMLError, OSError, ValueError) as error:
        return None, f"ranks are not bound to cores: cannot tell which are near each GPU ({error})"
    if len(gpus) < ranks:
        return None, f"ranks are not bound to cores: {ranks} ranks, and GPUs for {len(gpus)}"
    return choose_cores(gpus, granted, siblings)


def choose_cores(
    local: Sequence[Collection[int]], granted: Collection[int], siblings: Mapping[int, Cores]
) -> tuple[list[Cores] | None, str | None]:
    """Gives each rank the granted cores among those `local` to its GPU, or None and the reason.

    Ranks with the same cores divide them, but never divide a physical core. If one rank has none,
    no rank is bound, since it would crowd the others and they could not move away.
    """
    usable = [frozenset(cores) & frozenset(granted) for cores in local]
    chosen = []
    for rank, cores in enumerate(usable):
        if not cores:
            return None, (
                f"ranks are not bound to cores: the job has {_text(granted)}, and local rank "
                f"{rank}'s GPU is near {_text(local[rank])}. Ask Slurm for whole nodes."
            )
        physical = sorted(
            {siblings.get(core, frozenset([core])) & cores for core in cores}, key=min
        )
        sharing = usable.count(cores)
        place = usable[:rank].count(cores)
        if len(physical) >= sharing:
            start = len(physical) * place // sharing
            end = len(physical) * (place + 1) // sharing
            physical = physical[start:end]
        chosen.append(frozenset[int]().union(*physical))
    return chosen, None


def cores_near_gpus(sysfs: Path = SYSFS) -> list[Cores]:
    """Reads the cores near each GPU, in the order of CUDA_VISIBLE_DEVICES."""
    devices = (sysfs / "bus/pci/devices" / address for address in _time_limit(_pci_addresses))
    return [_read_cores(device / "local_cpulist") for device in devices]


def read_siblings(cores: Collection[int], sysfs: Path = SYSFS) -> dict[int, Cores]:
    """Reads, for each core, the hyperthreads of its physical core, itself included."""
    folder = sysfs / "devices/system/cpu"
    return {n: _read_cores(folder / f"cpu{n}/topology/thread_siblings_list") for n in cores}


def bind(pid: int, cores: Collection[int]) -> str | None:
    """Binds every thread of a running process. Gives a notice if it cannot."""
    bound: set[int] = set()
    try:
        for _ in range(_MOST_PASSES):
            if not (fresh := {thread.id for thread in psutil.Process(pid).threads()} - bound):
                break
            for thread in fresh:
                with contextlib.suppress(ProcessLookupError):  # It has ended since.
                    os.sched_setaffinity(thread, cores)
            bound |= fresh
    except (OSError, psutil.Error) as error:
        return f"process {pid} is not bound to {_text(cores)}: {error}"
    return None


def _pci_addresses() -> list[str]:
    pynvml.nvmlInit()
    handles = map(pynvml.nvmlDeviceGetHandleByIndex, visible_indexes())
    infos = map(pynvml.nvmlDeviceGetPciInfo, handles)
    return [f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0" for pci in infos]


def _read_cores(path: Path) -> Cores:
    """Reads a list such as 0-55,112-167."""
    ranges = [part.split("-") for part in path.read_text().replace(",", " ").split()]
    return frozenset(core for ends in ranges for core in range(int(ends[0]), int(ends[-1]) + 1))


def _text(cores: Collection[int]) -> str:
    return f"cores {compress(map(str, sorted(cores))).strip('[]')}" if cores else "no cores"
