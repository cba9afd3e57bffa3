"""Starts the user's job for each milestone, and holds the checkpoint until that job has ended.

The hold is a file that is committed with the checkpoint, so the next supervisor takes it over.
"""

import asyncio
import re
import subprocess
from pathlib import Path

import msgspec

from ...run.errors import UserError
from ...run.files import write_atomically
from ...run.processes import ProcessId
from ..slurm.commands import Busy, clean_environment
from ..slurm.queue import ENDED_STATES, job_states
from ..waiting import in_thread
from .context import Context

_POLL_SECONDS = 0.2
# Time for an sbatch to get through before the allocation ends, and takes the command with it.
_PARTING_SECONDS = 30.0
# The status goes to a file, since the command may outlive this supervisor.
_WRAPPER = 'status=$1; shift; "$@"; echo $? >"$status.partial"; mv "$status.partial" "$status"'
_SUBMITTED = re.compile(r"^Submitted batch job (\d+)", re.MULTILINE)
_PARSABLE = re.compile(r"^(\d+)(?:;\S+)?$", re.MULTILINE)


class Milestones:
    def __init__(self, context: Context) -> None:
        self._context, self._shelf = context, context.run.shelf
        self._command = context.settings.checkpoint.milestone_command
        self._followed: dict[int, asyncio.Task[None]] = {}
        self._running: set[int] = set()

    def follow(self, step: int) -> None:
        """For any committed step. One that is not held needs nothing."""
        if earlier := self._followed.pop(step, None):  # made again, after a rewind
            earlier.cancel()
        task = self._followed[step] = asyncio.create_task(self._see_through(step))
        task.add_done_callback(lambda _: self._forget(step, task))
        self._running.add(step)

    async def part(self) -> None:
        """The jobs go on without the run, where they can."""
        context = self._context
        patience = _PARTING_SECONDS if context.scheduler.job else 5 * _POLL_SECONDS
        await context.changes.until(lambda: not self._running, patience)
        for step, task in self._followed.items():
            task.cancel()
            if step in self._running and context.scheduler.job:
                context.warn(
                    f"the command for step {step} ends with this job, and the next runs it again. "
                    "Have checkpoint.milestone_command submit a job of its own"
                )

    def _forget(self, step: int, task: asyncio.Task[None]) -> None:
        if self._followed.get(step) is task:
            del self._followed[step]
            self._running.discard(step)
            self._context.changes.announce()

    async def _see_through(self, step: int) -> None:
        context, hold = self._context, self._shelf.hold_path(step)
        try:
            if not await in_thread(hold.exists):
                return
            problem = await self._run_job(step, hold) if self._command else None
            await in_thread(hold.unlink, True)
        except (OSError, ValueError, UserError) as error:
            context.warn(f"the job for step {step} cannot be followed: {error}")
        else:
            log = context.run.milestone_log(step)
            if problem:
                context.warn(f"the job for step {step} failed: {problem}. See {log}")
            elif self._command:
                context.inform(f"the job for step {step} has ended")

    async def _run_job(self, step: int, hold: Path) -> str | None:
        log = self._context.run.milestone_log(step)
        status = log.with_suffix(".status")
        held = await in_thread(hold.read_bytes)
        process = msgspec.json.decode(held, type=ProcessId) if held else None
        child = None
        if process is None or not (process.is_alive() or await in_thread(status.exists)):
            child, process = await in_thread(self._start, step, hold, log, status)
        while child.poll() is None if child else process.is_alive():  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        self._running.discard(step)
        self._context.changes.announce()
        if not await in_thread(status.exists):
            return "its command was killed"
        if (code := (await in_thread(status.read_text)).strip()) != "0":
            return f"its command ended with status {code}"
        endings = [await self._await_job(job) for job in await in_thread(self._submitted, log)]
        return next(filter(None, endings), None)

    def _start(
        self, step: int, hold: Path, log: Path, status: Path
    ) -> tuple[subprocess.Popen[bytes], ProcessId]:
        log.parent.mkdir(exist_ok=True)
        status.unlink(missing_ok=True)
        arguments = [*self._command, str(self._context.run.root), str(step), str(hold.parent)]
        with log.open("wb") as output:
            child = subprocess.Popen(
                ["sh", "-c", _WRAPPER, "milestone", status, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=clean_environment(),
                start_new_session=True,
            )
        process = ProcessId.of(child.pid)
        write_atomically(hold, msgspec.json.encode(process))
        return child, process

    def _submitted(self, log: Path) -> list[str]:
        with log.open(errors="replace") as file:
            said = file.read(1_000_000)
        is_sbatch = Path(self._command[0]).name == "sbatch"
        return _SUBMITTED.findall(said) or (_PARSABLE.findall(said) if is_sbatch else [])

    async def _await_job(self, job: str) -> str | None:
        while True:
            try:
                tasks = await in_thread(job_states, job)
            except Busy:
                tasks = ["PENDING"]
            if ENDED_STATES.issuperset(tasks):
                failed = sorted(set(tasks) - {"COMPLETED"})
                return f"job {job} ended as {failed[0]}" if failed else None
            await asyncio.sleep(self._context.settings.slurm.poll_seconds)


async def pin_in_place_of(context: Context, lost: int, step: int) -> None:
    """The ranks will not come by a lost milestone again, so a later checkpoint stands in."""
    text = f"the milestone at step {lost} was lost before it reached the disk"
    context.warn(f"{text}. Step {step} is pinned in its place")
    await in_thread(context.run.shelf.pin, step, text)
