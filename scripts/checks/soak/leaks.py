"""What the supervisor and the agents hold, read between bursts. Ranks are too short-lived."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from outlast.run.saving.host_memory import BUDDY_SLOTS, OWN_SLOTS

from .sites import Site, Status

# How far each may grow. Under Slurm, each revival leaves the supervisor an srun to follow.
SLACK = {"file handles": 5, "threads": 5, "MB": 15}
_CEILING = {
    # One more while a slot that is being written outlives its attempt.
    "snapshot slots": OWN_SLOTS + BUDDY_SLOTS + 1,
    # A torchrun with its rank, the standby's, and the reserve.
    "processes": 5,
}


@dataclass(frozen=True)
class Reading:
    who: str
    pid: int
    amounts: dict[str, int]


def read_holdings(site: Site, status: Status) -> list[Reading]:
    agents = [node for node in status["nodes"] if node["role"] != "excluded"]
    wanted = {f"{node['name']}'s agent": (node["name"], node["agent_pid"]) for node in agents}
    wanted["the supervisor"] = site.home(), status["supervisor_pid"]
    readings = []
    for who, (node, pid) in wanted.items():
        with contextlib.suppress(psutil.Error, OSError):
            process, looks = site.process(node, pid), []
            for _ in range(3):  # transfers and writes come and go
                looks.append(_amounts(process))
                time.sleep(0.01)
            least = {name: min(look[name] for look in looks) for name in looks[0]}
            if "agent" in who:
                # Not the ranks' own children: Megatron runs git. Any that are left become its own.
                least["processes"] = sum(1 + len(each.children()) for each in process.children())
            readings.append(Reading(who, process.pid, least))
    return readings


def _amounts(process: psutil.Process) -> dict[str, int]:
    slots, handles = set(), 0
    for link in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "outlast-snapshot" in str(link.readlink()):
                slots.add(link.stat().st_ino)
            else:
                handles += 1
    memory = process.memory_info()
    return {
        "file handles": handles,
        "threads": process.num_threads(),
        "MB": (memory.rss - memory.shared) // 1_000_000,
        "snapshot slots": len(slots),
    }


def growth(readings: Sequence[Reading]) -> Iterator[tuple[str, str, int]]:
    """Who grew in what, and by how much. An agent is compared only at as many children."""
    lives = defaultdict(list)
    for each in readings:
        lives[each.who, each.pid, each.amounts.get("processes")].append(each.amounts)
    for (who, _, _), life in lives.items():
        for name in SLACK:
            yield who, name, life[-1][name] - life[0][name]


def leaks(readings: Sequence[Reading]) -> Iterator[str]:
    for who, name, more in growth(readings):
        if more > SLACK[name]:
            yield f"{who} grew by {more} {name}"
    for each in readings:
        for name, ceiling in _CEILING.items():
            if each.amounts.get(name, 0) > ceiling:
                yield f"{each.who} had {each.amounts[name]} {name}"
