"""Starts the user's job for each milestone, and holds the checkpoint until that job has ended.

The hold is a file that is committed with the checkpoint, so the next supervisor takes it over.
"""

import asyncio
import contextlib
import os
import re
import signal
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from ...run.checkpoint.folder import HOLD, SPOILED
from ...run.control.scoring import ATTEMPT_VARIABLE
from ...run.directory import RunDirectory
from ...run.errors import UserError
from ...run.journal.reading import read_state
from ...run.system.files import is_there, write_atomically
from ...run.system.processes import ProcessId
from ..slurm.commands import SlurmBusy, call, clean_environment
from ..slurm.queue import ENDED_STATES, job_states
from ..waiting import in_thread
from .services import Services

_POLL_SECONDS = 0.2
# Time for an sbatch to get through before the allocation ends, and takes the command with it.
_DETACH_SECONDS = 30.0
# The status goes to a file, since the command may outlive this supervisor.
_WRAPPER = 'status=$1; shift; "$@"; echo $? >"$status.partial"; mv "$status.partial" "$status"'
_SUBMITTED = re.compile(r"^Submitted batch job (\d+)", re.MULTILINE)
_PARSABLE = re.compile(r"^(\d+)(?:;\S+)?$", re.MULTILINE)


class Milestones:
    """Runs `checkpoint.milestone_command` for each held checkpoint, and then ends the hold."""

    def __init__(
        self, services: Services, rewind_waits: Callable[[], bool], *, in_job: bool
    ) -> None:
        """No job starts while `rewind_waits`, since the rewind would have to wait for it.

        `in_job` says that the supervisor runs in a scheduler's job, whose end ends the commands.
        """
        self._services = services
        self._rewind_waits = rewind_waits
        self._in_job = in_job
        self._checkpoints = services.run.checkpoints
        self._command = services.settings.checkpoint.milestone_command
        self._followed: dict[int, asyncio.Task[None]] = {}
        self._running: set[int] = set()
        """The steps whose commands have yet to end. The Slurm jobs they submit may go on."""

    def follow(self, step: int) -> None:
        """Starts or takes over the job for a committed step. One that is not held needs none."""
        if earlier := self._followed.pop(step, None):  # made again, after a rewind
            earlier.cancel()
        task = self._followed[step] = asyncio.create_task(self._follow(step))
        task.add_done_callback(lambda _: self._forget(step, task))
        self._running.add(step)

    async def detach(self) -> None:
        """Stops following the jobs, which go on without the run where they can."""
        services = self._services
        timeout = _DETACH_SECONDS if self._in_job else 5 * _POLL_SECONDS
        await services.changes.until(lambda: not self._running, timeout)
        for step, task in self._followed.items():
            task.cancel()
            if step in self._running and self._in_job:
                services.warn(
                    f"the command for step {step} ends with this job, and the next runs it again. "
                    "Have checkpoint.milestone_command submit a job of its own"
                )

    def cancel(self) -> None:
        """Stops following the jobs at once. The next start takes them up again."""
        for task in self._followed.values():
            task.cancel()

    async def withdraw_spoiled(self) -> None:
        """Ends the jobs of the checkpoints that a rollback has set aside. It can be repeated."""
        services, rewound = self._services, self._services.state.rewound
        if not rewound or rewound.spoiled_after is None or services.state.attempt > rewound.attempt:
            return
        for step, task in self._followed.items():
            if step > rewound.step:
                task.cancel()
        pattern = f"attempt-{rewound.attempt}/step-*/{SPOILED}"
        for mark in await in_thread(lambda: sorted(self._checkpoints.rewound.glob(pattern))):
            step = int(mark.parent.name.split("-")[1])
            try:
                if await in_thread(self._end_job, step, mark):
                    services.warn(f"the job for step {step} is void, and runs again with that step")
            except (OSError, ValueError, UserError) as error:
                services.warn(f"the job for the spoiled step {step} cannot be ended: {error}")

    def _end_job(self, step: int, mark: Path) -> bool:
        """Ends the command and what it has submitted, and says why in its log, if it has one."""
        hold, log = mark.with_name(HOLD), self._services.run.milestone_log(step)
        if not is_there(log):
            return False
        if is_there(hold) and (held := hold.read_bytes()):
            if (process := msgspec.json.decode(held, type=ProcessId)).is_alive():
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGTERM)
            if jobs := _submitted(log, self._command):
                call("scancel", *jobs)
        # The log goes with the checkpoint, since the job will run again and write its own.
        mark.with_name(log.name).touch(0o600)
        mark.with_name(log.name).write_bytes(log.read_bytes() + b"outlast: " + mark.read_bytes())
        log.unlink()
        return True

    def _forget(self, step: int, task: asyncio.Task[None]) -> None:
        if self._followed.get(step) is task:
            del self._followed[step]
            self._running.discard(step)
            self._services.changes.notify_all()

    async def _follow(self, step: int) -> None:
        services, hold = self._services, self._checkpoints.hold_path(step)
        try:
            if not await self._is_due(step, hold):
                return
            problem = await self._run_job(step, hold) if self._command else None
            await in_thread(hold.unlink, True)
        except (OSError, ValueError, UserError) as error:
            services.warn(f"the job for step {step} cannot be followed: {error}")
        else:
            log = services.run.milestone_log(step)
            if problem:
                services.warn(f"the job for step {step} failed: {problem}. See {log}")
            elif self._command:
                services.inform(f"the job for step {step} has ended")

    async def _is_due(self, step: int, hold: Path) -> bool:
        """Whether the step has a job to follow or to start. None starts while a rewind waits."""
        if await in_thread(self._was_cut_off, step):
            await in_thread(hold.write_bytes, b"")
        while self._may_be_undone(step) and not await in_thread(self._checkpoints.holder, step):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        return await in_thread(self._checkpoints.is_held, step)

    def _may_be_undone(self, step: int) -> bool:
        return self._rewind_waits() or self._services.state.is_in_doubt(step)

    def _was_cut_off(self, step: int) -> bool:
        """Whether an earlier supervisor's command died before it could leave its status."""
        held, log = self._checkpoints.holder(step), self._services.run.milestone_log(step)
        if not held or msgspec.json.decode(held, type=ProcessId).is_alive():
            return False
        return not is_there(log.with_suffix(".status"))

    async def _run_job(self, step: int, hold: Path) -> str | None:
        """Runs or rejoins the command, waits for what it submits, and gives any failure."""
        log = self._services.run.milestone_log(step)
        status = log.with_suffix(".status")
        held = await in_thread(hold.read_bytes)
        if held:
            child, process = None, msgspec.json.decode(held, type=ProcessId)
        else:
            child, process = await in_thread(self._start, step, hold, log, status)

        def is_running() -> bool:
            return child.poll() is None if child else bool(process.is_alive())

        while is_running():  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        self._running.discard(step)
        self._services.changes.notify_all()
        if not await in_thread(is_there, status):
            return "its command was killed"
        if (code := (await in_thread(status.read_text)).strip()) != "0":
            return f"its command ended with status {code}"
        jobs = await in_thread(_submitted, log, self._command)
        endings = [await self._await_job(job) for job in jobs]
        return next(filter(None, endings), None)

    def _start(
        self, step: int, hold: Path, log: Path, status: Path
    ) -> tuple[subprocess.Popen[bytes], ProcessId]:
        log.parent.mkdir(exist_ok=True)
        status.unlink(missing_ok=True)
        arguments = [*self._command, str(self._services.run.root), str(step), str(hold.parent)]
        log.touch(0o600)  # a command that fails often repeats its arguments
        with log.open("wb") as output:
            child = subprocess.Popen(
                ["sh", "-c", _WRAPPER, "milestone", status, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=clean_environment() | {ATTEMPT_VARIABLE: str(self._services.state.attempt)},
                start_new_session=True,
            )
        process = ProcessId.of(child.pid)
        write_atomically(hold, msgspec.json.encode(process))
        return child, process

    async def _await_job(self, job: str) -> str | None:
        while True:
            try:
                tasks = await in_thread(job_states, job)
            except SlurmBusy:
                tasks = ["PENDING"]
            if ENDED_STATES.issuperset(tasks):
                failed = sorted(set(tasks) - {"COMPLETED"})
                return f"job {job} ended as {failed[0]}" if failed else None
            await asyncio.sleep(self._services.settings.slurm.poll_seconds)


def release_ended_holds(run: RunDirectory, command: Sequence[str], after: int) -> None:
    """Ends the holds beyond step `after` whose jobs are over, for a run that has no supervisor.

    A command on another host counts as over only once it has left its status, or the run's job
    has ended and taken the command with it.
    """
    checkpoints, started = run.checkpoints, read_state(run.journal).started
    for step in (step for step in checkpoints.steps() if step > after):
        if held := checkpoints.holder(step):
            log = run.milestone_log(step)
            alive = msgspec.json.decode(held, type=ProcessId).is_alive()
            if alive is None:
                alive = not (is_there(log.with_suffix(".status")) or (started and started.job))
            jobs = _submitted(log, command) if is_there(log) else []
            if not alive and all(ENDED_STATES.issuperset(job_states(job)) for job in jobs):
                checkpoints.hold_path(step).unlink(missing_ok=True)


def _submitted(log: Path, command: Sequence[str]) -> list[str]:
    """Gives the ids of the Slurm jobs that the command's log says it has submitted."""
    with log.open(errors="replace") as file:
        said = file.read(1_000_000)
    is_sbatch = any(Path(program).name == "sbatch" for program in command[:1])
    return _SUBMITTED.findall(said) or (_PARSABLE.findall(said) if is_sbatch else [])
