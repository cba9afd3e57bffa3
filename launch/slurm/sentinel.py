"""`python -m outlast.launch.slurm.sentinel HOST PORT`: moves the run on if its supervisor dies.

With --no-kill, Slurm leaves a job running for good when its batch host dies. The agents cannot
end it, since containers lack Slurm's commands, and thousands of them would all try at once.
"""

import asyncio
import contextlib
import os
import signal
import sys
import threading
import time
from pathlib import Path

from ...run.directory import RunDirectory
from ...run.errors import CannotList, UserError
from ...run.journal.events import Ended
from ...run.journal.pulse import read_pulse
from ...run.journal.reading import epochs, read_state
from ...run.journal.state import RunState
from ...run.schedule.data import data_problem
from ...run.settings import Settings
from ...run.system.files import is_there
from ...run.system.logs import configure_logging, log
from .. import history
from ..channel import Address, Channel
from ..policy.blame import is_own_loss
from ..protocol import SECRET
from ..scheduler import Exclusions, JobCancelled
from .batch_script import SUBMISSION
from .commands import SlurmBusy, retry_forever
from .ending import EndingJob, end_chain
from .flushes import Flushes, knock_at
from .job import SlurmJob
from .node_history import excluded_by_history, history_folder
from .submission import Submission

_PROBE_SECONDS = 1.0
_ASK_SLURM_SECONDS = 10.0
_LAST_LOOKS = 10


def stalled_step(state: RunState, first_step: int) -> int | None:
    """The step that a job never got past. A script may simply report no steps."""
    stepless = state.started and state.started.script and not state.furthest_step
    return first_step if state.furthest_step == first_step and not stepless else None


class Sentinel:
    def __init__(
        self, settings: Settings, supervisor: Address, secret: bytes, warned: threading.Event
    ) -> None:
        """`warned` is set by Slurm's SIGTERM."""
        self._settings, self._supervisor, self._secret = settings, supervisor, secret
        self._run, self._job, self._warned = RunDirectory.of(settings), SlurmJob(settings), warned
        self._home = self._job.record["BatchHost"]
        self._epoch = max(epochs(self._run.journal))
        self._first_step = read_state(self._run.journal).furthest_step

    def watch(self) -> None:
        while True:
            self._await_silence()
            try:
                if self._rescue():
                    return
            except (UserError, OSError) as error:  # no one else may be left to try
                log.info(f"will try again: {error}")
            time.sleep(_ASK_SLURM_SECONDS)

    def _await_silence(self) -> None:
        """Silence alone may be this node's own network, and a still pulse may be the storage."""
        patience = self._settings.watchdog.node_seconds
        answered_at = pulsed_at = asked_at = time.monotonic()
        last_pulse = None
        while True:
            time.sleep(_PROBE_SECONDS)
            if asyncio.run(self._answers()):
                answered_at = pulsed_at = time.monotonic()
                continue
            with contextlib.suppress(SlurmBusy, OSError):
                if (pulse := read_pulse(self._run.journal, self._epoch)) != last_pulse:
                    last_pulse, pulsed_at = pulse, time.monotonic()
                if (pulse and pulse.ended) or time.monotonic() - pulsed_at > patience:
                    return
                if time.monotonic() > max(answered_at + patience, asked_at + _ASK_SLURM_SECONDS):
                    asked_at = time.monotonic()
                    if self._home not in self._job.status().nodes:
                        return

    async def _answers(self) -> bool:
        try:
            (await Channel.connect(self._supervisor, self._secret)).close()
        except OSError:
            return False
        return True

    def _rescue(self) -> bool:
        """Gives whether its work is done."""
        state = read_state(self._run.journal)
        if state.ended or max(epochs(self._run.journal)) != self._epoch:
            self._stand_down()
            return True
        log.info(f"the supervisor on {self._home} is gone")
        home_is_dead = self._home_is_dead()
        if self._job.status().ending == "cancelled":
            self._job.end_run_here()
            return True
        agents = {node: address for node, address in state.addresses.items() if address}
        exclude = Exclusions()
        with contextlib.suppress(UserError, OSError):
            if home_is_dead and self._home_died_alone(agents, state):
                self._record_death()
            exclude = excluded_by_history(self._settings)
        exclude = exclude.avoiding([self._home] if home_is_dead else [])
        self._await_flushes(agents, agents.keys() - state.excluded - exclude.nodes)
        if asyncio.run(self._answers()):  # it was only stalled, and still has its agents
            return False
        if self._pass_on(exclude, state) != self._job.id:
            self._job.end()
        return True

    def _pass_on(self, exclude: Exclusions, state: RunState) -> str | None:
        died = f"the supervisor of job {self._job.id} died"
        if is_there(self._run.stop_request):
            self._job.end_run_here()
            self._end_chain(Ended.as_asked(f", after {died}"))
            return None
        try:
            successor = self._job.hand_over(exclude, stalled_step(state, self._first_step))
        except (SlurmBusy, CannotList):
            raise
        except JobCancelled as why:
            self._end_chain(Ended("stopped", f"{died}, and {why}"))
            return None
        except UserError as error:
            self._end_chain(Ended("failed", f"{died}, and no job can follow: {error}"))
            return None
        if problem := data_problem(self._settings, state):
            log.info(f"job {successor} is queued, but will fail unless this is mended: {problem}")
        else:
            log.info(f"the run goes on in job {successor}")
        return successor

    def _end_chain(self, ended: Ended) -> None:
        log.info(f"the run ends here: {ended.reason}")
        end_chain(self._settings, EndingJob.current(supervisor_is_gone=True), ended)

    def _stand_down(self) -> None:
        """The run has left this job, which now ends by itself unless its batch host has died."""
        for _ in range(_LAST_LOOKS):
            if self._warned.wait(self._settings.watchdog.node_seconds):
                return
            if self._home_is_dead():
                if not self._job.status().ending:  # if it was requeued, it is the run's next job
                    log.info(f"the run has left job {self._job.id}, and {self._home} cannot end it")
                    self._job.end()
                return

    def _home_is_dead(self) -> bool:
        return asyncio.run(knock_at(self._supervisor)) == "silent"

    def _home_died_alone(self, agents: dict[str, Address], state: RunState) -> bool:
        """Slurm's controller has just answered, which shows that this node's own link works."""
        others = {node: agents[node] for node in agents.keys() - state.excluded - {self._home}}
        answers = Flushes(others, os.environ["SLURMD_NODENAME"], 0).knock()
        return is_own_loss(1 + list(answers.values()).count("silent"), witnesses=1)

    def _record_death(self) -> None:
        evidence = (f"it ran the supervisor of job {self._job.id}, and stopped answering",)
        source = str(self._run.root)
        record = history.NodeRecord(
            "exclude", self._home, time.time(), "node_lost", evidence, source
        )
        history.write_record(history_folder(self._settings), record)

    def _await_flushes(self, agents: dict[str, Address], busy: set[str]) -> None:
        """The agents write out the snapshots in their memory, which the job's end would lose."""
        settings = self._settings
        deadline = time.monotonic() + settings.watchdog.node_seconds + settings.slurm.save_seconds
        flushes = Flushes(agents, os.environ["SLURMD_NODENAME"], settings.watchdog.node_seconds)
        while busy and time.monotonic() < deadline and not self._job.dismissal.exists():
            time.sleep(_PROBE_SECONDS)
            busy = {
                node for node in busy if not self._run.checkpoints.unreported_steps(node).exists()
            }
            if busy:
                busy &= flushes.living(flushes.knock(), time.monotonic())


if __name__ == "__main__":
    configure_logging(times=True)
    sigterm = threading.Event()  # Slurm's warning, which the supervisor acts on
    signal.signal(signal.SIGTERM, lambda *_: sigterm.set())
    host, port = sys.argv[1:]
    frozen = Submission(Path(os.environ[SUBMISSION])).read_settings()
    secret = bytes.fromhex(os.environ.pop(SECRET))
    retry_forever(lambda: Sentinel(frozen, (host, int(port)), secret, sigterm)).watch()
