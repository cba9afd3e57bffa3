"""Starts job steps with srun, and follows their tasks."""

import contextlib
import itertools
import os
import re
import signal
import subprocess
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...run.settings import Settings
from ..scheduler import StartReport
from ..topology.hostlist import HostlistError, compress, expand
from . import commands
from .queue import JobRecord

NODE = "{node}"
NO_GPUS = "--gres=none"

_TASK_ENDED = re.compile(r"srun: error: (\S+): tasks? [\d,-]+: ")
_NOT_BEGUN = re.compile(r"srun: error: Unable to (?:confirm allocation|create step).*")
_ABORTED = re.compile(
    r"srun: error: .*(?:[Aa]borting, .* node|Cannot communicate with node|Task launch .* failed"
    r" on node .*(?:[Cc]ommunication|[Cc]onnection|timed out|[Zz]ero [Bb]ytes))"
)
_FOLLOW_SECONDS = 1.0
_END_SECONDS = 5.0


def gpus_of_a_node(settings: Settings) -> int:
    """Counts the GPUs that Slurm has given this job on this node, unless it trains on CPUs."""
    return 0 if settings.train.device == "cpu" else int(os.environ.get("SLURM_GPUS_ON_NODE", 0))


def gpu_options(settings: Settings, job: JobRecord) -> list[str]:
    """Gives srun's options for a step that needs each node's GPUs.

    A step inherits its job's request, which is right only if that was for each node. A total would
    be spread over the step's own nodes or tasks, and what --exclusive brought is not inherited.
    """
    if job.asks_for_gpus_by_node:
        return []
    count = gpus_of_a_node(settings)
    ranks = settings.cluster.ranks_per_node
    if job.asks_for_gpus and settings.train.device != "cpu":
        count = min(count or ranks, ranks)  # other nodes may have been given fewer than this one
    if count:
        return [f"--gres=gpu:{count}"]
    return [NO_GPUS] if job.asks_for_gpus else []


def logged_by_node(output: Path, errors: Path | None = None) -> list[str]:
    """Gives a prefix for a task's command, which appends its output to a file for its node.

    The paths hold `NODE` where the node's name goes. srun's own %N is the host's name up to Slurm
    25.05, which may not be the node's.
    """
    script = 'exec >>"$1$SLURMD_NODENAME$2" 2>>"$3$SLURMD_NODENAME$4"; shift 4; exec "$@"'
    halves = (str(path).rpartition(NODE)[::2] for path in (output, errors or output))
    return ["/bin/sh", "-c", script, "sh", *itertools.chain(*halves)]


class JobStep:
    """An srun with one task on each of some nodes, which can outlive any of them.

    It starts at once. A thread reads which tasks have ended from what srun prints.
    """

    def __init__(
        self,
        job: str,
        nodes: Sequence[str],
        arguments: Sequence[str],
        environment: Mapping[str, str],
        log: Path,
    ) -> None:
        """`log` takes what srun itself prints. With a pipe, srun would die with the supervisor."""
        self._command = [
            *("srun", f"--jobid={job}", f"--nodelist={compress(nodes)}", f"--nodes={len(nodes)}"),
            *(f"--ntasks={len(nodes)}", "--ntasks-per-node=1", "--overlap"),
            *("--no-kill", "--kill-on-bad-exit=0", "--wait=0"),
            *("--cpu-bind=none", "--mpi=none", "--export=ALL", "--input=none"),
            *("--open-mode=append", *arguments),
        ]
        # Or, where a site sets OOMKillStep, one rank out of memory would end every node's task.
        self._environment = {**environment, "SLURM_OOM_KILL_STEP": "0"}
        self._log = log
        self._nodes = nodes
        self._exited: set[str] = set()
        self._no_retry = threading.Event()
        self._srun = self._start()
        self._follower = threading.Thread(target=self._run_until_done, daemon=True)
        self._follower.start()

    @property
    def running(self) -> bool:
        return self._follower.is_alive()

    def has_exited(self, node: str) -> bool:
        return node in self._exited or not self.running

    def report(self) -> StartReport:
        """Reads from srun's log whether it aborted the step, and the first error that it gave."""
        text = self._log.read_text(errors="replace")
        lines = [line for line in text.splitlines() if line.strip() and not _TASK_ENDED.match(line)]
        return StartReport(bool(_ABORTED.search(text)), lines[0] if lines else "")

    def wait(self, seconds: float) -> None:
        self._follower.join(seconds)

    def detach(self) -> None:
        """Ends srun alone. The tasks go on unwatched, until they exit or the job ends.

        Whatever its options, srun kills every task when it finds that one node has lost its part
        of the step, as a node that reboots has.
        """
        self._no_retry.set()
        # Stopped first, since srun's helper kills the step if it sees srun die.
        for number in (signal.SIGSTOP, signal.SIGKILL):
            self._signal_srun_and_helper(number)

    def end(self) -> None:
        """Ends srun and its tasks.

        On SIGTERM srun has its tasks killed, but then waits for dead nodes too, so it is killed.
        """
        self._no_retry.set()
        self._srun.terminate()
        self.wait(_END_SECONDS)
        self._signal_srun_and_helper(signal.SIGKILL)  # the helper can outlive it

    def _signal_srun_and_helper(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._srun.pid, number)

    def _start(self) -> subprocess.Popen[bytes]:
        with self._log.open("wb") as file:
            return subprocess.Popen(
                self._command,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,  # Ctrl-C is for the supervisor alone
            )

    def _run_until_done(self) -> None:
        """Follows srun, and starts it again for as long as a busy controller refuses the step."""
        with contextlib.suppress(OSError):
            for pause in commands.BACKOFF:
                self._follow()
                errors = _NOT_BEGUN.findall(self._log.read_text(errors="replace"))
                if not any(map(commands.means_busy, errors)) or self._no_retry.wait(pause):
                    break
                self._srun = self._start()
        self._srun.wait()

    def _follow(self) -> None:
        """Notes the nodes whose tasks end, until srun exits."""
        with self._log.open(errors="replace") as file:
            while self._srun.poll() is None:
                lines = file.read()
                if _ABORTED.search(lines):  # all at once, so that none seems to fail by itself
                    self._exited.update(self._nodes)
                with contextlib.suppress(HostlistError):
                    for nodes in _TASK_ENDED.findall(lines):
                        self._exited.update(expand(nodes))
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._srun.wait(_FOLLOW_SECONDS)
