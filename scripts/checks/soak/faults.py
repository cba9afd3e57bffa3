"""The faults, each brought about from outside. Each yields the node that it hit, while it lasts.

- Kill, stop, pause: SIGKILL; SIGSTOP for good; SIGSTOP for up to 2 s, or 4 s for the supervisor
- Slow a rank: It is stopped for 100 ms in every 105.
- Kill a node: It loses its link and processes, and boots within 20 s.
- Cut or flap a link: It is down for 12 to 25 s, or for under a second.
- Fill or stall the disk: A small ext4 file system is full for up to 30 s, or under `fsfreeze` for 5
  to 20 s.
- Flap ports: Stand-ins for InfiniBand ports go down on several nodes for 2 to 12 s.
- Corrupt a device: The `corrupt` fault, 12 steps before the end of each run of the built-in
  trainer.
- Damage a checkpoint: One file of the newest has a bit flipped, or is truncated or removed, unless
  no other checkpoint exists.

The last sixth of a run's faults are stalls and port flaps.
"""

import contextlib
import errno
import os
import random
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import psutil

from .sites import Site, Slurm, Status

# Far below the limits in plan.py, so that no node may be blamed for it.
_BRIEF = (0.5, 2.0)


class NoTarget(Exception):
    """It is gone, or already has this fault. Such a fault is not counted."""


@dataclass
class Aim:
    site: Site
    status: Status
    dice: random.Random
    spares_too: bool

    def choose[T](self, options: Sequence[T]) -> T:
        if not options:
            raise NoTarget
        return self.dice.choice(options)

    def node(self) -> Status:
        roles = ("active", "spare") if self.spares_too else ("active",)
        return self.choose([node for node in self.status["nodes"] if node["role"] in roles])


Victim = tuple[str | None, psutil.Process]
Finder = Callable[[Aim], Victim]


def _rank(aim: Aim) -> Victim:
    rank = aim.choose(aim.status["ranks"])
    return rank["node"], aim.site.process(rank["node"], rank["pid"])


def _agent(aim: Aim) -> Victim:
    node = aim.node()
    return node["name"], aim.site.process(node["name"], node["agent_pid"])


def _helper(aim: Aim) -> Victim:
    """A torchrun, the reserve, or a rank that is importing or standing by."""
    node, agent = _agent(aim)
    placed = [rank["pid"] for rank in aim.status["ranks"] if rank["node"] == node]
    ranks = [aim.site.process(node, pid) for pid in placed]
    return node, aim.choose([each for each in agent.children(recursive=True) if each not in ranks])


def _supervisor(aim: Aim) -> Victim:
    return None, aim.site.process(aim.site.home(), aim.status["supervisor_pid"])


def _awake(find: Finder, aim: Aim) -> Victim:
    node, process = find(aim)
    if process.status() == psutil.STATUS_STOPPED:
        raise NoTarget
    return node, process


def _kill(find: Finder, aim: Aim) -> Iterator[str | None]:
    node, process = find(aim)
    process.kill()
    yield node


def _stop(find: Finder, aim: Aim) -> Iterator[str | None]:
    node, process = _awake(find, aim)
    process.suspend()
    yield node


def _pause(find: Finder, aim: Aim) -> Iterator[str | None]:
    node, process = _awake(find, aim)
    process.suspend()
    yield node
    with contextlib.suppress(psutil.NoSuchProcess):
        process.resume()


def _slow_rank(aim: Aim) -> Iterator[str | None]:
    node, process = _awake(_rank, aim)
    healed = threading.Event()

    def stutter() -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            while not healed.wait(0.005):
                process.suspend()
                time.sleep(0.1)
                process.resume()

    threading.Thread(target=stutter, daemon=True).start()
    yield node
    healed.set()


def _unplug(harm: str, mend: str, aim: Aim) -> Iterator[str | None]:
    site, node = aim.site, aim.node()["name"]
    assert isinstance(site, Slurm)
    if node in site.unplugged:
        raise NoTarget
    site.unplugged.add(node)
    site.cluster.do(harm, node)
    yield node
    site.cluster.do(mend, node)
    site.unplugged.remove(node)


def _fill_disk(aim: Aim) -> Iterator[None]:
    """Again and again, like a neighbour that takes whatever the run frees."""
    filler, healed = aim.site.disk / "filler", threading.Event()
    if filler.exists() or aim.site.is_stalled or not aim.site.disk.is_mount():
        raise NoTarget

    def fill() -> None:
        with filler.open("ab", buffering=0) as file:
            try:
                while file.write(bytes(1 << 20)):
                    pass
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise

    def keep_full() -> None:
        while not healed.wait(0.1):
            fill()

    fill()
    (neighbour := threading.Thread(target=keep_full, daemon=True)).start()
    yield None
    healed.set()
    neighbour.join()
    filler.unlink()


def _stall_disk(aim: Aim) -> Iterator[None]:
    """Every write to the run's directory blocks in the kernel, as when a file server is away."""
    site = aim.site
    if site.is_stalled or not site.disk.is_mount():
        raise NoTarget
    site.is_stalled = True
    subprocess.run(["fsfreeze", "--freeze", site.disk], check=True)
    yield None
    subprocess.run(["fsfreeze", "--unfreeze", site.disk], check=True)
    site.is_stalled = False


def _flap_ports(aim: Aim) -> Iterator[None]:
    """On two nodes or more at once, as when a switch reboots."""
    ports = aim.site.ports
    nodes = [node["name"] for node in aim.status["nodes"] if node["role"] != "excluded"]
    if len(nodes) < 2 or ports.down:
        raise NoTarget
    chosen = aim.dice.sample(nodes, aim.dice.randint(2, len(nodes)))
    for node in chosen:
        ports.take_down(node)
    yield None
    for node in chosen:
        ports.bring_up(node)


def _damage_checkpoint(aim: Aim) -> Iterator[None]:
    """The newest sound one. Never the only one, since the run then stops on purpose."""
    site, checkpoints = aim.site, aim.site.run.directory.checkpoints
    names = [(step, checkpoints.path(step).stat().st_ino) for step in checkpoints.steps()]
    sound = [name for name in names if name not in site.damaged]
    if len(sound) < 2 or aim.status["state"] == "finished":
        raise NoTarget
    site.damaged.add(sound[-1])
    folder = checkpoints.path(sound[-1][0])
    path = aim.choose([folder / "manifest.json", *sorted(folder.glob("*.safetensors"))])
    place = aim.dice.randrange(path.stat().st_size)
    match aim.choose(["flip", "truncate", "remove"]):
        case "flip":
            with path.open("r+b") as file:
                byte = os.pread(file.fileno(), 1, place)[0]
                os.pwrite(file.fileno(), bytes([byte ^ 1 << aim.dice.randrange(8)]), place)
        case "truncate":
            os.truncate(path, place)
        case "remove":
            path.unlink()
    yield None


@dataclass(frozen=True)
class Kind:
    cause: Callable[[Aim], Iterator[str | None]]
    seconds: tuple[float, float] = (0.0, 0.0)
    """The range of how long it lasts, for one that heals."""
    halts: bool = False
    """It ends the attempt, unless it hits a spare."""
    blames: bool = False
    """The node may be excluded for it."""
    needs: str = ""


CORRUPTION = "corrupt a device"
"""The one fault that comes from inside, through the run's settings. Its node may be blamed."""

KINDS = {
    "kill a rank": Kind(partial(_kill, _rank), halts=True, blames=True),
    "stop a rank": Kind(partial(_stop, _rank), halts=True, blames=True),
    "pause a rank": Kind(partial(_pause, _rank), _BRIEF),
    "slow a rank": Kind(_slow_rank, (4, 12), blames=True),
    "kill a torchrun or standby": Kind(partial(_kill, _helper), halts=True, blames=True),
    "kill an agent": Kind(partial(_kill, _agent), halts=True, blames=True),
    "stop an agent": Kind(partial(_stop, _agent), halts=True, blames=True),
    "pause an agent": Kind(partial(_pause, _agent), _BRIEF),
    "kill a node": Kind(partial(_unplug, "kill", "boot"), (5, 20), True, True, "slurm"),
    "kill the supervisor": Kind(partial(_kill, _supervisor), halts=True),
    "pause the supervisor": Kind(partial(_pause, _supervisor), (1, 4)),
    "cut a link": Kind(partial(_unplug, "cut", "mend"), (12, 25), True, True, "slurm"),
    "flap a link": Kind(partial(_unplug, "cut", "mend"), (0.2, 1.0), needs="slurm"),
    "fill the disk": Kind(_fill_disk, (1, 5), needs="mounts"),
    "damage a checkpoint": Kind(_damage_checkpoint),
    "stall the disk": Kind(_stall_disk, (5, 20), needs="mounts"),
    "flap ports on many nodes": Kind(_flap_ports, (2, 12)),
}
