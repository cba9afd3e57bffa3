"""Sentinels: small processes on a few nodes, which move a run on if its supervisor dies.

With --no-kill, Slurm leaves a job running for good when its batch host dies. The agents cannot end
it, since containers lack Slurm's commands, and thousands of them would all try at once. So a
sentinel waits until the agents have flushed their snapshots to disk, hands the run over to the next
job, and cancels this one.

The supervisor's `SentinelPool` starts each as `python -m outlast.launch.slurm.sentinel HOST PORT`.
"""

import asyncio
import contextlib
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal

from ...run.directory import RunDirectory
from ...run.errors import CannotList, UserError
from ...run.journal.events import Ended
from ...run.journal.pulse import read_pulse
from ...run.journal.reading import epochs, read_state
from ...run.journal.state import RunState
from ...run.schedule.data import data_problem
from ...run.schedule.in_force import settings_in_force
from ...run.settings import Settings
from ...run.system.backoff import Backoff
from ...run.system.files import is_there
from ...run.system.logs import configure_logging, log
from .. import history
from ..channel import HANDSHAKE_SECONDS, Address, Channel, allow_many_connections
from ..policy.blame import is_own_loss
from ..protocol import SECRET
from ..scheduler import Exclusions, JobCancelled
from ..waiting import in_thread
from .batch_script import SUBMISSION
from .commands import SlurmBusy, retry_forever
from .ending import EndingJob, end_chain
from .job import SlurmJob
from .site import excluded_by_history, history_folder
from .spare_jobs import cancel_spare_jobs
from .steps import JobStep
from .submission import Submission

# One on the batch host, and three elsewhere.
_SENTINELS = 4
# A node whose sentinel keeps dying is tried ever more rarely.
_RESTART_BACKOFF = Backoff(first=2.0, longest=1800.0)
_PROBE_SECONDS = 1.0
_ASK_SLURM_SECONDS = 10.0
_LAST_PROBES = 10

PortState = Literal["accepts", "refuses", "silent"]


class SentinelPool:
    """Keeps a few sentinels running, whichever of them or of their nodes die."""

    def __init__(
        self, nodes: Sequence[str], batch_host: str, start: Callable[[str], JobStep]
    ) -> None:
        """The batch host has a sentinel too, in case all the others die first."""
        self._nodes = nodes
        self._batch_host = batch_host
        self._start = start
        self._running: dict[str, JobStep] = {}
        self._deaths = dict.fromkeys(nodes, 0)
        self._retry_at = dict.fromkeys(nodes, 0.0)

    def give_up(self, node: str) -> None:
        """Stops counting on a lost node's sentinel, and starts no other there."""
        if node != self._batch_host:  # which is alive, whatever has become of its agent
            self._running.pop(node, None)
            self._retry_at[node] = math.inf

    async def fill(self) -> None:
        """Replaces the sentinels that are missing. The scheduler calls it every second."""
        now = time.monotonic()
        for node in [node for node, step in self._running.items() if step.has_exited(node)]:
            log.warning(f"the sentinel on {node} has died, and is replaced")
            del self._running[node]
            self._retry_at[node] = now + _RESTART_BACKOFF.pause(self._deaths[node])
            self._deaths[node] += 1
        if len(self._running) >= _SENTINELS:
            return
        for node in self._choose_nodes(now):
            step = await in_thread(self._start, node)  # it opens a log on shared storage
            if self._retry_at[node] <= now:  # unless it was given up meanwhile
                self._running[node] = step

    def _choose_nodes(self, now: float) -> list[str]:
        """Picks nodes for the missing sentinels: far apart, so that some outlive a rack."""
        usable = [node for node in self._nodes if self._retry_at[node] <= now]
        others = [node for node in usable if node != self._batch_host]
        last_and_middle = [others[-1], others[len(others) // 2]] if others else []
        free = [n for n in dict.fromkeys([*last_and_middle, *others]) if n not in self._running]
        free.sort(key=lambda node: self._deaths[node])
        missing = _SENTINELS - 1 - len(self._running.keys() - {self._batch_host})
        chosen = free[:missing]
        if self._batch_host in usable and self._batch_host not in self._running:
            chosen.append(self._batch_host)
        return chosen


class AgentLiveness:
    """Tells which agents are alive, and so may still be flushing, by probing their ports."""

    def __init__(self, agents: Mapping[str, Address], here: str, timeout: float) -> None:
        """An agent counts as dead once its node has been silent for `timeout` seconds."""
        self._agents = agents
        self._here = here
        self._timeout = timeout
        self._silent_since: dict[str, float] = {}

    def probe(self) -> dict[str, PortState]:
        """Probes every agent's port at once."""

        async def on_all() -> list[PortState]:
            return await asyncio.gather(*map(probe_port, self._agents.values()))

        allow_many_connections()
        return dict(zip(self._agents, asyncio.run(on_all()), strict=True))

    def living(self, answers: Mapping[str, PortState], now: float) -> set[str]:
        """Gives the nodes whose agents may be alive, by these answers and earlier ones."""
        silent = {node for node, answer in answers.items() if answer == "silent"}
        # If no other node answers, the fault may be this node's own network.
        trusted = silent if answers.keys() - silent - {self._here} else set()
        self._silent_since = {node: self._silent_since.get(node, now) for node in trusted}
        dead = {node for node, since in self._silent_since.items() if now - since > self._timeout}
        return {node for node, answer in answers.items() if answer != "refuses"} - dead


async def probe_port(address: Address) -> PortState:
    """Tries to connect, and gives what came of it.

    A host that is alive accepts or refuses, even if the listener is busy, frozen or dead.
    """
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection(*address), HANDSHAKE_SECONDS)
    except OSError as error:
        return "refuses" if isinstance(error, ConnectionRefusedError) else "silent"
    writer.close()
    return "accepts"


def stalled_step(state: RunState, first_step: int) -> int | None:
    """Gives the step at which a job began if it got no further, and the run reports steps."""
    return first_step if state.reports_steps and state.furthest_step == first_step else None


class Sentinel:
    """Watches one supervisor from another process, and does its last duties if it dies."""

    def __init__(
        self, settings: Settings, supervisor: Address, secret: bytes, sigterm: threading.Event
    ) -> None:
        """`sigterm` is set when Slurm warns that the job is ending."""
        self._settings = settings
        self._given = settings
        self._supervisor = supervisor
        self._secret = secret
        self._run = RunDirectory.of(settings)
        self._job = SlurmJob(settings)
        self._sigterm = sigterm
        self._batch_host = self._job.record["BatchHost"]
        self._epoch = max(epochs(self._run.journal))
        self._first_step = read_state(self._run.journal).furthest_step

    def watch(self) -> None:
        """Returns once the run has left this job, with or without the sentinel's help."""
        while True:
            self._await_silence()
            try:
                if self._recover():
                    return
            except (UserError, OSError) as error:  # no one else may be left to try
                log.warning(f"cannot move the run on yet, and will try again: {error}")
            time.sleep(_ASK_SLURM_SECONDS)

    def _await_silence(self) -> None:
        """Returns once the supervisor does not answer, and a second sign says that it is gone.

        That sign is a pulse that has stopped, or Slurm's dropping the batch host. Silence alone may
        be this node's own network, and a stopped pulse alone may be the storage.
        """
        answered_at = pulsed_at = asked_at = time.monotonic()
        last_pulse = None
        while True:
            time.sleep(_PROBE_SECONDS)
            if asyncio.run(self._supervisor_answers()):
                answered_at = pulsed_at = time.monotonic()
                continue
            timeout = self._read_node_seconds()
            with contextlib.suppress(SlurmBusy, OSError):
                if (pulse := read_pulse(self._run.journal, self._epoch)) != last_pulse:
                    last_pulse = pulse
                    pulsed_at = time.monotonic()
                if (pulse and pulse.ended) or time.monotonic() - pulsed_at > timeout:
                    return
                if time.monotonic() > max(answered_at + timeout, asked_at + _ASK_SLURM_SECONDS):
                    asked_at = time.monotonic()
                    if self._batch_host not in self._job.status().nodes:
                        return

    def _read_node_seconds(self) -> float:
        """Catches up with what `outlast change` has set, if the journal can be read."""
        with contextlib.suppress(OSError, UserError):
            self._settings = settings_in_force(self._given, read_state(self._run.journal))
        return self._settings.watchdog.node_seconds

    async def _supervisor_answers(self) -> bool:
        try:
            (await Channel.connect(self._supervisor, self._secret)).close()
        except OSError:
            return False
        return True

    def _recover(self) -> bool:
        """Moves the run on from a silent supervisor. Gives False if that has come back."""
        state = read_state(self._run.journal)
        if state.ended or max(epochs(self._run.journal)) != self._epoch:
            self._wait_for_job_end()
            return True
        log.warning(f"the supervisor on {self._batch_host} is gone")
        host_is_dead = self._batch_host_is_dead()
        status = self._job.status()
        if status.ending:  # Slurm may not leave this process the time to wait for the agents
            cancel_spare_jobs(self._run.jobs, of=self._job.id, only_waiting=True)
        if status.ending == "cancelled":
            self._job.end_run_here()
            return True
        agents = {node: address for node, address in state.addresses.items() if address}
        exclude = Exclusions()
        with contextlib.suppress(UserError, OSError):
            is_unexpected = host_is_dead and self._batch_host not in status.drained
            if is_unexpected and self._batch_host_died_alone(agents, state):
                self._record_death()
            exclude = excluded_by_history(self._settings)
        exclude = exclude.avoiding([self._batch_host] if host_is_dead else [])
        self._await_flushes(agents, agents.keys() - state.excluded - exclude.nodes)
        if asyncio.run(self._supervisor_answers()):  # it was only stalled, and still has its agents
            return False
        cancel_spare_jobs(self._run.jobs, of=self._job.id)
        if self._hand_over(exclude, state) != self._job.id:
            self._job.end()
        return True

    def _hand_over(self, exclude: Exclusions, state: RunState) -> str | None:
        """Gives the job that goes on with the run, or records why none does and gives None."""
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
            log.warning(
                f"job {successor} is queued, but will fail unless this is mended: {problem}"
            )
        else:
            log.info(f"the run goes on in job {successor}")
        return successor

    def _end_chain(self, ended: Ended) -> None:
        log.warning(f"the run ends here: {ended.reason}")
        end_chain(self._settings, EndingJob.current(supervisor_is_gone=True), ended)

    def _wait_for_job_end(self) -> None:
        """Ends a job that the run has left, if its batch host dies before it can end by itself."""
        for _ in range(_LAST_PROBES):
            if self._sigterm.wait(self._settings.watchdog.node_seconds):
                return
            if self._batch_host_is_dead():
                if not self._job.status().ending:  # if it was requeued, it is the run's next job
                    log.warning(
                        f"the run has left job {self._job.id}, and {self._batch_host} cannot end it"
                    )
                    self._job.end()
                return

    def _batch_host_is_dead(self) -> bool:
        return asyncio.run(probe_port(self._supervisor)) == "silent"

    def _batch_host_died_alone(self, agents: dict[str, Address], state: RunState) -> bool:
        """Whether so few other nodes are silent that the loss is the batch host's own.

        Slurm's controller has just answered, which shows that this node's own link works.
        """
        others = {
            node: agents[node] for node in agents.keys() - state.excluded - {self._batch_host}
        }
        answers = AgentLiveness(others, os.environ["SLURMD_NODENAME"], 0).probe()
        return is_own_loss(1 + list(answers.values()).count("silent"), witnesses=1)

    def _record_death(self) -> None:
        evidence = (f"it ran the supervisor of job {self._job.id}, and stopped answering",)
        source = str(self._run.root)
        record = history.NodeRecord(
            "exclude", self._batch_host, time.time(), "node_lost", evidence, source
        )
        history.write_record(history_folder(self._settings), record)

    def _await_flushes(self, agents: dict[str, Address], flushing: set[str]) -> None:
        """Waits for agents to write out the snapshots in memory, which the job's end would lose."""
        settings = self._settings
        deadline = time.monotonic() + settings.watchdog.node_seconds + settings.slurm.save_seconds
        liveness = AgentLiveness(
            agents, os.environ["SLURMD_NODENAME"], settings.watchdog.node_seconds
        )
        while flushing and time.monotonic() < deadline and not self._job.agents_done.exists():
            time.sleep(_PROBE_SECONDS)
            flushing = {
                node
                for node in flushing
                if not self._run.checkpoints.unreported_steps(node).exists()
            }
            if flushing:
                flushing &= liveness.living(liveness.probe(), time.monotonic())


def main(host: str, port: str) -> None:
    """Runs as a sentinel of the supervisor at this address."""
    sigterm = threading.Event()  # Slurm's warning, which the supervisor acts on
    signal.signal(signal.SIGTERM, lambda *_: sigterm.set())
    settings = Submission(Path(os.environ[SUBMISSION])).read_settings()
    secret = bytes.fromhex(os.environ.pop(SECRET))
    retry_forever(lambda: Sentinel(settings, (host, int(port)), secret, sigterm)).watch()


if __name__ == "__main__":
    configure_logging(times=True)
    main(*sys.argv[1:])
