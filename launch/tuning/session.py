"""One start of `outlast tune`: it finds the nodes, takes up the record, and runs the search."""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ...run.callbacks import check_callbacks
from ...run.directory import RunDirectory
from ...run.errors import UserError
from ...run.frozen import FrozenRun
from ...run.journal.state import RunState
from ...run.runtime.mounts import FORWARDED
from ...run.schedule.data import check_run_data
from ...run.settings import Settings
from ...run.system.files import is_there
from ...run.system.logs import log
from ...run.text import plural
from ...run.tuning.candidates import CHOICES, Candidates, with_changes
from ...run.tuning.record import Changes, Record, Trial, TuningFolder, digest, recorded_settings
from ...run.tuning.search import Search
from ...run.tuning.standings import Standing
from ...run.tuning.trial_files import trial_settings
from ..slurm.batch_script import run_setup
from ..slurm.images import check_image, fetch_image
from ..slurm.queue import JobRecord
from .nodes import LocalNodes, Nodes, SlurmNodes, allocation
from .probe import describe_machine
from .trials import TrialRunner

FROZEN = "OUTLAST_TUNING"
"""Names the frozen folder, in a job that `outlast tune --submit` has queued."""


@dataclass(frozen=True)
class Options:
    """How much a tuning tries."""

    layouts: int
    choices: tuple[str, ...]
    steps: int
    retry: bool
    """Whether the trials that failed are made again."""

    def __post_init__(self) -> None:
        if unknown := [name for name in self.choices if name not in CHOICES]:
            raise UserError(f"--choices {unknown[0]}: should be among {','.join(CHOICES)}, or none")

    @property
    def arguments(self) -> list[str]:
        choices, retry = ",".join(self.choices) or "none", ["--retry"] * self.retry
        return [
            f"--layouts={self.layouts}",
            f"--choices={choices}",
            f"--steps={self.steps}",
            *retry,
        ]


@dataclass(frozen=True)
class Tuned:
    """What a search has found."""

    record: Record
    standings: list[Standing]
    frozen: FrozenRun
    """Has the settings that were tuned."""


def tune(
    settings: Settings, folder: TuningFolder, options: Options, show: Callable[[Trial], None]
) -> Tuned:
    """Makes the trials that the folder's record lacks. `show` sees each as it ends."""
    job = allocation(settings)
    if job and FROZEN in os.environ:  # `submit` has claimed the folder, and may not yet have exited
        return _search(settings, folder, FrozenRun(Path(os.environ[FROZEN])), job, options, show)
    if job:
        run_setup(settings.slurm.setup)
        check_image(settings)
    check_callbacks(settings, (), in_job=job is not None)
    check_run_data(trial_settings(settings, folder.work, options.steps), RunState())
    folder.claim()
    (frozen := folder.next_start()).freeze(settings, ())
    try:
        return _search(settings, folder, frozen, job, options, show)
    finally:
        shutil.rmtree(frozen.code, ignore_errors=True)


def in_folder(settings: Settings, folder: TuningFolder) -> Settings:
    """Gives settings by which Slurm's jobs and containers see the tuning's folder as the run's."""
    return with_changes(settings, {"run.dir": str(folder.root)})


def _search(
    settings: Settings,
    folder: TuningFolder,
    frozen: FrozenRun,
    job: JobRecord | None,
    options: Options,
    show: Callable[[Trial], None],
) -> Tuned:
    nodes: Nodes = LocalNodes(settings, frozen)
    if job:
        nodes = SlurmNodes(fetch_image(in_folder(settings, folder), folder.root), frozen, job)
    probes = nodes.probe(folder.new_trial() if job else folder.root)
    machine, notice = describe_machine(settings, probes, simulated=nodes.is_local)
    if notice:
        log.info(notice)
    short = trial_settings(settings, folder.work, options.steps)
    data = check_run_data(short, RunState())
    folder.work.mkdir(exist_ok=True)
    data.record.with_checksums(short).write(RunDirectory(folder.work))

    conditions = _conditions(settings, frozen) | {"data": data.fingerprint}
    record = _resumed(folder, Record(recorded_settings(short), machine, conditions), options.retry)
    modules = frozen.modules if is_there(frozen.modules) else None
    runner = TrialRunner(short, machine.device, nodes, probes, modules)

    def time(changes: Changes) -> Trial:
        trial = runner.run(changes, folder.new_trial())
        if trial.outcome == "refused" and not changes:
            raise UserError(trial.problem)
        record.trials.append(trial)
        folder.write(record)
        show(trial)
        return trial

    search = Search(Candidates.on(machine, settings), record.trials, time)
    return Tuned(record, search.run(options.layouts, _open_choices(options)), frozen)


def _conditions(settings: Settings, frozen: FrozenRun) -> dict[str, str]:
    tuning = ("CUDA_DEVICE_MAX_CONNECTIONS", "OMP_NUM_THREADS")
    variables = sorted(v for v in os.environ.items() if FORWARDED.match(v[0]) or v[0] in tuning)
    slurm = settings.slurm
    return frozen.read_origin().software | {
        "environment variables": digest(variables),
        "slurm": digest((slurm.image, slurm.setup, slurm.chosen_partition)),
    }


def _open_choices(options: Options) -> list[str]:
    """Leaves out the norm kernels if the user's own variables would override the setting."""
    choices = [name for name in CHOICES if name in options.choices]
    fixed = [name for name in os.environ if name.startswith("NVTE_NORM_") and "CUDNN" in name]
    if fixed and "norm_kernels" in choices:
        log.warning(f"{fixed[0]} is set, so the norm kernels are not compared")
        choices.remove("norm_kernels")
    return choices


def _resumed(folder: TuningFolder, new: Record, retry: bool) -> Record:
    """Gives the folder's record if it was made under the same conditions, and else the new one."""
    if (old := folder.read()) is None:
        return new
    if differences := new.differences(old):
        kept = folder.set_record_aside()
        log.info(f"starting over, since these differ from {kept}: {', '.join(differences)}")
        return new
    timed = [trial for trial in old.trials if trial.outcome == "timed"]
    # Where nothing at all has run, the fault was hardly the candidates'.
    new.trials = timed if retry or not timed else old.trials
    log.info(f"resuming after {plural(len(new.trials), 'trial')}")
    return new
