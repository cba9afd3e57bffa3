"""A job step with one task on each of some nodes, which can outlive any of them."""

import contextlib
import os
import re
import signal
import subprocess
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...run.settings import Settings
from ..topology.hostlist import HostlistError, compress, expand
from . import commands
from .queue import JobRecord

_TASK_ENDED = re.compile(r"srun: error: (\S+): tasks? [\d,-]+: ")
_NOT_BEGUN = re.compile(r"srun: error: Unable to (?:confirm allocation|create step).*")
_FOLLOW_SECONDS = 1.0
_END_SECONDS = 5.0


def gpus_of_a_node(settings: Settings) -> int:
    """As Slurm has given them to this job."""
    return 0 if settings.train.device == "cpu" else int(os.environ.get("SLURM_GPUS_ON_NODE", 0))


def gpu_options(settings: Settings, job: JobRecord) -> list[str]:
    """A step inherits the GPUs that its job asked for, but not those that --exclusive brought."""
    count = gpus_of_a_node(settings)
    return [f"--gres=gpu:{count}"] if count and not job.asks_for_gpus else []


class Step:
    def __init__(
        self,
        job: str,
        nodes: Sequence[str],
        arguments: Sequence[str],
        environment: Mapping[str, str],
        log: Path,
    ) -> None:
        """`log` takes srun's own words. With a pipe, srun would die with the supervisor."""
        self._command = [
            *("srun", f"--jobid={job}", f"--nodelist={compress(nodes)}", f"--nodes={len(nodes)}"),
            *(f"--ntasks={len(nodes)}", "--ntasks-per-node=1", "--overlap"),
            *("--no-kill", "--kill-on-bad-exit=0", "--wait=0"),
            *("--cpu-bind=none", "--mpi=none", "--export=ALL", "--input=none"),
            *("--open-mode=append", *arguments),
        ]
        self._environment, self._log = environment, log
        self._exited: set[str] = set()
        self._unwanted = threading.Event()
        self._srun = self._start()
        self._follower = threading.Thread(target=self._see_through, daemon=True)
        self._follower.start()

    @property
    def running(self) -> bool:
        return self._follower.is_alive()

    def has_exited(self, node: str) -> bool:
        return node in self._exited or not self.running

    def wait(self, seconds: float) -> None:
        self._follower.join(seconds)

    def detach(self) -> None:
        """Ends srun alone. The tasks go on unwatched, until they exit or the job ends.

        Whatever its options, srun kills every task when it finds that one node has lost its part
        of the step, as a node that reboots has.
        """
        self._unwanted.set()
        # Stopped first, since srun's helper kills the step if it sees srun die.
        for number in (signal.SIGSTOP, signal.SIGKILL):
            self._signal_srun_and_helper(number)

    def end(self) -> None:
        """On SIGTERM srun has its tasks killed, and then waits for dead nodes too."""
        self._unwanted.set()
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

    def _see_through(self) -> None:
        with contextlib.suppress(OSError):
            for pause in commands.pauses_without_end():
                self._follow()
                complaints = _NOT_BEGUN.findall(self._log.read_text(errors="replace"))
                if not any(map(commands.means_busy, complaints)) or self._unwanted.wait(pause):
                    break
                self._srun = self._start()
        self._srun.wait()

    def _follow(self) -> None:
        with self._log.open(errors="replace") as file:
            while self._srun.poll() is None:
                with contextlib.suppress(HostlistError):
                    for nodes in _TASK_ENDED.findall(file.read()):
                        self._exited.update(expand(nodes))
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._srun.wait(_FOLLOW_SECONDS)
