"""Gives a live run new code and settings: freezes and checks them, before anything is asked of it.

`outlast restart` then asks for them to replace the ranks', and `outlast submit` for the next job.
"""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ..run.callbacks import check_callbacks
from ..run.control.restarting import changed_values, plan_restart
from ..run.directory import RunDirectory
from ..run.errors import UserError
from ..run.frozen import FrozenRun, Origin
from ..run.journal.pulse import read_pulse
from ..run.journal.reading import read_state
from ..run.journal.state import RunState
from ..run.pretrained.resolving import resolve_settings
from ..run.schedule.data import check_run_data
from ..run.schedule.in_force import settings_in_force
from ..run.schedule.values import dotted
from ..run.settings import Settings
from ..run.settings.kernels import check_kernels, ranks_have
from ..run.settings.stored import SETTINGS
from ..run.system.commands import run_command
from ..run.system.logs import log
from ..run.user_code.copies import copied_files
from ..run.workload import Workload
from .scheduler import Exclusions
from .slurm.preflight import check_gpu
from .slurm.queue import find_job
from .slurm.submission import Submission
from .slurm.submitting import freeze_submission

_IMPORT_SECONDS = 600.0
# Later jobs run all of the new code, so what keeps them going must import too.
_IMPORT_LAUNCH = (
    "import outlast.cli.main, outlast.launch.supervisor.main, outlast.launch.agent.agent, "
    "outlast.launch.slurm.scheduler, outlast.report.live"
)
_IMPORT_TRAINING = "from outlast.train.entry.imports import import_training; import_training('cpu')"


def freeze_restart(run: RunDirectory, overrides: Sequence[str]) -> FrozenRun:
    """Freezes the present code with the run's settings and these overrides, or raises UserError."""
    if not _is_live(run):
        raise UserError(
            f"{run.root} is not running. `outlast run` and `outlast submit` resume it with the "
            "present code."
        )
    state = read_state(run.journal)
    running = _running_folder(run, state)
    before, old = running.read_origin(), running.read_settings()
    settings = resolve_settings(str(running.folder / SETTINGS), overrides)
    ranks = len(state.active) * old.cluster.ranks_per_node
    changed_values(old, settings, state, ranks)
    _refuse_if_adjusted(settings, state, overrides)
    in_job = bool(state.started and state.started.job)
    check_callbacks(settings, before.script, in_job=in_job)
    if state.workload.uses_recipe:
        check_run_data(settings, state)
        if in_job:
            check_kernels(settings)
            check_gpu(settings)

    new = Submission.next_of(run) if in_job else FrozenRun.next_of(run)
    with _working_in(before.working_folder):  # a script's path starts there, and so do later jobs
        if new.script_text(before.script) and not Path(before.script[0]).is_file():
            raise UserError(f"the run's script, {Path(before.script[0]).absolute()}, is gone")
        origin = Origin.here(before.script)
        origin.python, origin.replaces = before.python, running.number
        new.freeze(settings, before.script, origin)
    with _removed_on_error(new):
        plan_restart(running, new, state, ranks)
        _check_code(new, before.script, _IMPORT_LAUNCH)
    if state.staged and state.staged > running.number:
        staged = FrozenRun.numbered(run, state.staged).folder
        log.warning(f"if it works, the next job runs this and not {staged}: submit that again")
    return new


def has_batch_job(run: RunDirectory) -> bool:
    """Whether the run is live in a job that another can follow."""
    started = read_state(run.journal).started if _is_live(run) else None
    job = find_job(started.job) if started and started.job else None
    return job is not None and job.is_batch


def freeze_next_job(settings: Settings, script: Sequence[str], exclude: Exclusions) -> Submission:
    """Freezes a submission for a live run's next job, or raises UserError if that could not run."""
    run = RunDirectory.of(settings)
    _running_folder(run, read_state(run.journal))
    new = freeze_submission(settings, script)
    imports, slurm = _IMPORT_LAUNCH, settings.slurm
    runs_as_here = not (slurm.image or slurm.setup or slurm.python)
    if Workload.of(script).uses_recipe and runs_as_here and ranks_have(settings, "torch"):
        imports += f"; {_IMPORT_TRAINING}"
    with _removed_on_error(new):
        new.refuse_if_sbatch_would(exclude)
        _check_code(new, script, imports)
    return new


def _is_live(run: RunDirectory) -> bool:
    pulse = read_pulse(run.journal)
    return pulse is not None and pulse.is_live()


def _running_folder(run: RunDirectory, state: RunState) -> FrozenRun:
    """Gives what a live run's ranks have, or raises UserError if this user cannot replace it."""
    if run.owner() != os.geteuid():
        raise UserError(f"{run.root} is another user's, and only its owner can give it new code")
    if not state.active:
        raise UserError(f"{run.root} has yet to start its ranks. Ask again once it has.")
    if state.submission is None:
        raise UserError(
            f"{run.root} is supervised by an earlier Outlast, which cannot take new code. "
            "Stop it with `outlast stop`, and start it again."
        )
    return FrozenRun.numbered(run, state.submission)


def _refuse_if_adjusted(settings: Settings, state: RunState, overrides: Sequence[str]) -> None:
    """Refuses a value that would have no effect, since an earlier `outlast change` outranks it."""
    alone = replace(state, restarted=None)  # these settings have the earlier restarts' values
    asked, in_force = dotted(settings), dotted(settings_in_force(settings, alone))
    for key in (override.partition("=")[0].strip() for override in overrides):
        if asked.get(key) != in_force.get(key):
            raise UserError(f"{key} was set by `outlast change`. Use that to set it back.")


def _check_code(frozen: FrozenRun, script: Sequence[str], imports: str) -> None:
    """Raises UserError unless every file compiles, and `imports` runs with the frozen code."""
    code = frozen.code / "outlast"
    files = {str(file.relative_to(code)): file for file in code.rglob("*.py")}
    if text := frozen.script_text(script):
        files[script[0]] = text
    if frozen.modules.exists():
        files |= copied_files(frozen.modules)
    for name, file in files.items():
        try:
            compile(file.read_bytes(), name, "exec", dont_inherit=True)
        except SyntaxError as error:
            where = f"{name}, line {error.lineno}"
            raise UserError(f"the new code does not compile: {where}: {error.msg}") from None
    path = os.pathsep.join(filter(None, [".", os.environ.get("PYTHONPATH")]))
    with contextlib.chdir(frozen.code):  # whose own path may hold a colon
        command = [sys.executable, "-B", "-c", imports]
        result = run_command(command, _IMPORT_SECONDS, {"PYTHONPATH": path})
    if result.status != 0:
        raise UserError(f"the new code does not import: {result.last_output}")


@contextlib.contextmanager
def _working_in(folder: str) -> Iterator[None]:
    if not Path(folder).is_dir():
        raise UserError(f"the run was started in {folder}, which is not there")
    with contextlib.chdir(folder):
        yield


@contextlib.contextmanager
def _removed_on_error(frozen: FrozenRun) -> Iterator[None]:
    try:
        yield
    except BaseException:
        frozen.remove()
        raise
