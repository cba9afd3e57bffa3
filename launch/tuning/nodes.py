"""Where trials run: on this machine, or on the nodes of the Slurm job that this process is in."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import msgspec

from ...run.errors import UserError
from ...run.frozen import FrozenRun
from ...run.settings import Settings
from ...run.system.files import look_again, names_in
from ...run.system.logs import log
from ...run.text import plural
from ...run.tuning.trial_files import TrialFiles
from ..agent.processes import python_path
from ..slurm.commands import clean_environment
from ..slurm.images import python_command
from ..slurm.queue import JobRecord, find_job
from ..slurm.site import node_lines
from ..slurm.steps import NO_GPUS, NODE, JobStep, gpu_options, logged_by_node
from ..topology.discovery import discover_topology
from ..topology.hostlist import compress
from ..topology.placement import place
from .probe import NodeProbe, probe_node

_RANKS = ("-m", "outlast.train.tuning")
# Below the ports that the kernel hands out to outgoing connections.
_PORTS = range(20_000, 30_000)
_ANSWER_SECONDS = 120.0


class AllocationLost(Exception):
    """The job is ending, or has lost a node, which says nothing about any candidate."""


class Step(Protocol):
    """One process on each node."""

    @property
    def running(self) -> bool: ...

    def has_exited(self, node: str) -> bool: ...

    def wait(self, seconds: float) -> None: ...

    def end(self) -> None: ...


class Nodes(Protocol):
    """Starts a trial's processes."""

    names: list[str]
    is_local: bool

    def probe(self, folder: Path) -> dict[str, NodeProbe]:
        """Describes each node. It may keep files in the folder."""

    def arrange(self, settings: Settings, trial: int) -> tuple[list[str], tuple[str, int] | None]:
        """Gives an `Order`'s nodes and store."""

    def start(self, files: TrialFiles) -> Step: ...

    def check(self, folder: Path) -> None:
        """Raises `AllocationLost` unless all the nodes are still to be had. It may keep files."""


def _code_environment(frozen: FrozenRun) -> dict[str, str]:
    # A torch.py or outlast/ in the working folder must not shadow the real ones.
    return {"PYTHONPATH": python_path(frozen.code), "PYTHONSAFEPATH": "1"}


class LocalNodes:
    """Implements `Nodes` with one process, which forks the ranks of all the simulated nodes."""

    is_local = True

    def __init__(self, settings: Settings, frozen: FrozenRun) -> None:
        self.names = [""]
        self._ranks = settings.ranks
        loopback = {f"{library}_SOCKET_IFNAME": "lo" for library in ("GLOO", "NCCL")}
        self._environment = {**os.environ, **_code_environment(frozen), **loopback}

    def probe(self, folder: Path) -> dict[str, NodeProbe]:
        return {"": probe_node(self._ranks)}

    def arrange(self, settings: Settings, trial: int) -> tuple[list[str], None]:
        return [], None

    def start(self, files: TrialFiles) -> Step:
        with files.log("ranks").open("ab") as output:
            process = subprocess.Popen(
                [sys.executable, *_RANKS, files.folder],
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # so that Ctrl-C does not pass for a candidate's death
            )
        return _LocalStep(process)

    def check(self, folder: Path) -> None:
        """Does nothing, since this machine cannot be taken away."""


class _LocalStep:
    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self._process = process

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def has_exited(self, node: str) -> bool:
        return not self.running

    def wait(self, seconds: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)

    def end(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


class SlurmNodes:
    """Implements `Nodes` with one job step for each trial, in the run's image if it has one."""

    is_local = False

    def __init__(self, settings: Settings, frozen: FrozenRun, job: JobRecord) -> None:
        """`settings.run.dir` is the tuning's folder, which the containers mount."""
        self._settings = settings
        self._job = job["JobID"]
        self._topology, notice = discover_topology(job.nodes, {})
        if notice and len(job.nodes) > 1:
            log.info(notice)
        self.names = place(settings, self._topology, job.nodes, settings.cluster.nodes).active
        options, self._python = python_command(settings, (), frozen.code)
        self._options = [*options, "--job-name=tune", *gpu_options(settings, job)]
        self._environment = clean_environment() | _code_environment(frozen)
        self._addresses = dict(node_lines("o", f"--nodes={compress(self.names)}") or ())

    def probe(self, folder: Path) -> dict[str, NodeProbe]:
        output = logged_by_node(folder / f"{NODE}.json", folder / f"{NODE}.log")
        ranks = str(self._settings.cluster.ranks_per_node)
        step = self._step(folder, output, ["-m", "outlast.launch.tuning.probe", ranks])
        try:
            step.wait(self._settings.watchdog.startup_seconds)
        finally:
            step.end()
        return {node: _read_probe(folder, node) for node in self.names}

    def arrange(self, settings: Settings, trial: int) -> tuple[list[str], tuple[str, int] | None]:
        """Places the nodes as a run in this layout would."""
        nodes = place(settings, self._topology, self.names, len(self.names)).active
        port = _PORTS[(101 * int(self._job) + trial) % len(_PORTS)]
        return nodes, (self._addresses.get(nodes[0], nodes[0]), port) if len(nodes) > 1 else None

    def start(self, files: TrialFiles) -> Step:
        output = logged_by_node(files.log(NODE))
        return self._step(files.folder, output, [*_RANKS, str(files.folder)])

    def check(self, folder: Path) -> None:
        job = find_job(self._job)
        if job is None or job.has_ended or job["State"] == "COMPLETING" or job["PreemptTime"]:
            raise AllocationLost(f"job {self._job} is ending")
        if lost := set(self.names) - set(job.nodes):
            raise AllocationLost(f"job {self._job} has lost {compress(sorted(lost))}")
        # Slurm takes minutes to miss a node, in which every candidate would fail on it.
        if silent := self._silent_nodes(folder / "answers"):
            raise AllocationLost(f"{compress(silent)} did not answer after a trial failed")

    def _silent_nodes(self, folder: Path) -> list[str]:
        """Gives the nodes that cannot start a task, or write to the folder."""
        folder.mkdir()
        command = ["--job-name=tune", NO_GPUS, *logged_by_node(folder / NODE), "true"]
        step = JobStep(self._job, self.names, command, self._environment, folder / "srun.log")
        try:
            step.wait(_ANSWER_SECONDS)
        finally:
            step.end()
        look_again(folder)
        return sorted(set(self.names) - set(names_in(folder)))

    def _step(self, folder: Path, output: Sequence[str], arguments: Sequence[str]) -> JobStep:
        command = [*self._options, *output, *self._python, *arguments]
        return JobStep(self._job, self.names, command, self._environment, folder / "srun.log")


def _read_probe(folder: Path, node: str) -> NodeProbe:
    try:  # a container may greet first
        last_line = (folder / f"{node}.json").read_bytes().strip().rpartition(b"\n")[2]
        return msgspec.json.decode(last_line, type=NodeProbe)
    except (OSError, msgspec.MsgspecError):
        raise UserError(f"Outlast could not be started on {node}. See {folder}.") from None


def allocation(settings: Settings) -> JobRecord | None:
    """Gives the job whose nodes the trials use, or None if this machine stands for them all."""
    if "SLURM_JOB_ID" not in os.environ or not settings.slurm.enabled:
        return None
    job = find_job(os.environ["SLURM_JOB_ID"])
    count, wanted = len(job.nodes) if job else 0, settings.cluster.nodes
    if count < wanted:
        raise UserError(
            f"job {os.environ['SLURM_JOB_ID']} has {plural(count, 'node')}, and cluster.nodes is "
            f"{wanted}. Try `outlast tune --submit`, or slurm.enabled=false to simulate them here."
        )
    return job
