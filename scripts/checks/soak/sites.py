"""Where a run takes place, and how the soak finds that run's processes and no others."""

import contextlib
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

from outlast.launch import history
from outlast.report.status import read_status
from outlast.run.journal import events as ev
from support.cluster import SCRIPT, Cluster
from support.runs import OUTLAST, Run

from .ports import Ports

Status = dict[str, Any]
_DISK_BYTES = 96_000_000


class Missed(Exception):
    """The run has fallen short of the bar."""


def hide_mounts() -> bool:
    """So that the small disks go with this process, however it ends. False without the right."""
    try:
        os.unshare(os.CLONE_NEWNS)
    except PermissionError:
        return False
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    return True


@contextlib.contextmanager
def small_disk(folder: Path) -> Iterator[None]:
    """A real file system in a file, since a tmpfs cannot be frozen."""
    with tempfile.NamedTemporaryFile(prefix="outlast-soak-disk-") as image:
        image.truncate(_DISK_BYTES)
        subprocess.run(["mkfs.ext4", "-q", "-m0", "-O^has_journal", image.name], check=True)
        subprocess.run(["mount", "-oloop,nobarrier", image.name, folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


class Site:
    def __init__(self, folder: Path, settings: list[str], nodes: Sequence[str]) -> None:
        self.folder, self.disk, self.settings = folder, folder / "disk", settings
        self.disk.mkdir(parents=True)
        self.run = Run(self.disk / "run")
        self.script: list[str] = []
        """The command of the user's own script, if the run has one."""
        self.ports = Ports(folder / "ports", nodes)
        self.is_stalled = False
        self.reruns = 0
        self.damaged: set[tuple[int, int]] = set()
        """Checkpoints, by step and inode."""

    def status(self) -> Status:
        """What `outlast status --json` prints, without an interpreter's start for each look."""
        status = read_status(self.run.directory).as_json()
        return status | {"step": status["step"] or 0}  # a script's is unknown until it reports one

    def process(self, node: str | None, pid: int | None) -> psutil.Process:
        """Among those that carry the run's mark. Each node of the cluster has its own pids."""
        for process in self.run.processes():
            with contextlib.suppress(psutil.Error, OSError):
                facts = Path(f"/proc/{process.pid}/status").read_text()
                own_pid = int(re.findall(r"NSpid:.*\t(\d+)", facts)[0])
                if own_pid == pid and process.environ().get("SLURMD_NODENAME", node) == node:
                    return process
        raise psutil.NoSuchProcess(pid or 0)

    def home(self) -> str | None:
        """The node that the supervisor runs on."""
        return None

    def excluded_for_good(self) -> list[str]:
        return []

    def running(self) -> contextlib.AbstractContextManager[float]:
        """Gives the time at which the command was given."""
        raise NotImplementedError

    def is_over(self) -> bool:
        """Whether nothing is left that would carry the run on."""
        raise NotImplementedError


class Local(Site):
    def __init__(self, folder: Path, settings: list[str]) -> None:
        super().__init__(folder, settings, ["node0", "node1", "node2"])

    def _start(self) -> None:
        self.run.start(
            "toy", *self.settings, script=self.script, environment=self.ports.environment
        )

    @contextlib.contextmanager
    def running(self) -> Iterator[float]:
        with self.run:
            asked = time.time()
            self._start()
            yield asked

    def is_over(self) -> bool:
        """Where Slurm would start the next job, this runs the same command again."""
        if (code := self.run.process.poll()) is None:
            return False
        status = self.status()
        if code == -9 or (status["state"] == "failed" and "the run needs" in status["reason"]):
            self.reruns += 1
            (self.folder / f"output-{self.reruns}.txt").write_text(self.run.output)
            self._start()
            return False
        return True


class Slurm(Site):
    def __init__(self, folder: Path, settings: list[str], nodes: int) -> None:
        super().__init__(folder, settings, [f"n{number + 1}" for number in range(nodes)])
        self.cluster = Cluster(folder, nodes, "SlurmdTimeout=40\nKillWait=10")
        self.unplugged: set[str] = set()

    @contextlib.contextmanager
    def running(self) -> Iterator[float]:
        self.cluster.do("start")
        try:
            asked = time.time()
            submit = [OUTLAST, "submit", "toy", f"run.dir={self.run.path}", "wandb.mode=disabled"]
            submit += [*self.settings, *(["--", *self.script] if self.script else [])]
            environment = self.cluster.environment | self.ports.environment
            self.run.spawn([SCRIPT, "root", *submit], environment)
            if self.run.process.wait():
                raise Missed(f"submit failed: {self.run.output}")
            yield asked
        finally:
            subprocess.run(["cp", "-r", self.folder / "cluster/log", self.folder / "slurm-logs"])
            self.cluster.do("stop")

    def is_over(self) -> bool:
        return not self.cluster.login("squeue", "--noheader")

    def home(self) -> str | None:
        return self.run.events(ev.Started)[-1].supervisor.host

    def excluded_for_good(self) -> list[str]:
        records, _ = history.read_records(self.cluster.history)
        return history.excluded_nodes(records, max((each.time for each in records), default=0))
