"""Checks a run before it is queued, so that it fails now and not after a night in the queue."""

import re
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ...run.callbacks import check_callbacks
from ...run.control.opening import is_finished, refuse_if_foreign, refuse_to_lose_work
from ...run.directory import RunDirectory
from ...run.errors import UserError
from ...run.journal.reading import read_state
from ...run.journal.writing import refuse_if_live
from ...run.plan.cards import CARDS, check_card
from ...run.plan.fit import fit
from ...run.plan.saving import checkpoint_bytes, checkpoints_kept
from ...run.schedule import check_schedule
from ...run.schedule.data import check_run_data
from ...run.settings import Settings
from ...run.settings.kernels import HOW_TO_INSTALL, check_kernels, needs_engine, ranks_have
from ...run.text import size
from ...run.workload import Workload
from .images import check_image


@dataclass
class Preflight:
    """What the checks have found. They all run, so that a user can mend everything at once."""

    warnings: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """Each of these would make the job fail."""

    def raise_problems(self) -> None:
        if self.problems:
            raise UserError("\n".join(self.problems))


def check_job(settings: Settings, script: Sequence[str], *, is_live: bool = False) -> Preflight:
    """Checks the run's folder, data, image, size, GPU memory and disk. It needs no Slurm.

    `is_live` says that the job is to follow one that the run is training in.
    """
    run = RunDirectory.of(settings)
    workload = Workload.of(script)
    checks: list[Callable[[], list[str] | None]] = [
        lambda: _check_run(settings, script, run, is_live),
        lambda: check_callbacks(settings, script, in_job=True),
        lambda: check_image(settings),
        lambda: _check_node_count(settings),
    ]
    if workload.uses_recipe:
        checks += [lambda: check_kernels(settings), lambda: check_gpu(settings)]
    if workload.has_snapshots:
        checks.append(lambda: _check_disk(settings, run))
    found = Preflight()
    for check in checks:
        try:
            found.warnings += check() or []
        except UserError as error:
            found.problems.append(str(error))
        except OSError as error:
            found.problems.append(f"run.dir={run.root}: {error.strerror} ({error.filename})")
    return found


def check_submission(
    settings: Settings, script: Sequence[str], *, is_live: bool = False
) -> Preflight:
    """Does `check_job`, and also checks that the ranks will have the packages that they need."""
    found = check_job(settings, script, is_live=is_live)
    needed = ["torch"]
    if needs_engine(settings) and Workload.of(script).uses_recipe:
        needed.append("transformer_engine")
    if missing := [package for package in needed if not ranks_have(settings, package)]:
        cure = f" {HOW_TO_INSTALL}" if "transformer_engine" in missing else ""
        text = (
            f"the ranks would run with {sys.executable}, which has no {' and no '.join(missing)} "
            f"here. Set slurm.image, or submit from a full installation.{cure}"
        )
        if settings.slurm.setup:  # which may load a module that provides it
            found.warnings.append(text)
        else:
            found.problems.append(text)
    return found


def _check_run(
    settings: Settings, script: Sequence[str], run: RunDirectory, is_live: bool
) -> list[str]:
    """Refuses a run that could not start or resume. Gives what would change, and data warnings."""
    if not settings.slurm.enabled:
        raise UserError("slurm.enabled=false: a job would use only one of its nodes")
    if not is_live:
        refuse_if_live(run.journal)
    refuse_if_foreign(run)
    past = read_state(run.journal)
    refuse_to_lose_work(run, past, settings, script)
    data = check_run_data(settings, past) if Workload.of(script).uses_recipe else None
    changes = check_schedule(past, settings, data.fingerprint if data else "", script)
    if is_finished(past, settings, script):
        raise UserError(f"{run.root} is finished. Raise train.steps, or choose another run.dir.")
    return [*changes, *data.warnings] if data else changes


def _check_node_count(settings: Settings) -> None:
    least = settings.cluster.fewest_nodes
    for option in settings.slurm.options:
        if (asked := re.match(r"--nodes=(\d+)\b", option)) and int(asked[1]) < least:
            raise UserError(f"slurm.options has {option}, and the run needs {least} nodes")


def check_gpu(settings: Settings) -> None:
    """Refuses settings that the card in `slurm.gpu` cannot run, or has too little memory for."""
    name = settings.slurm.gpu
    if name == "unknown" or settings.train.device == "cpu":
        return
    if name not in CARDS:
        raise UserError(f"slurm.gpu={name}: should be one of {', '.join(CARDS)}, or unknown")
    check_card(settings, CARDS[name])
    room = fit(settings, CARDS[name])
    if not room.fits:
        raise UserError(
            f"on {room.worst_nodes} nodes, a GPU needs an estimated "
            f"{size(room.worst_bytes + room.reserve_bytes)}, and slurm.gpu={name} has "
            f"{size(room.capacity_bytes)}. `outlast plan` lists layouts that fit, and "
            "slurm.gpu=unknown skips this check."
        )


def _check_disk(settings: Settings, run: RunDirectory) -> list[str]:
    """Refuses a disk that the next checkpoints would fill, and warns of one that the run would."""
    existing = next(folder for folder in (run.root, *run.root.parents) if folder.exists())
    free = shutil.disk_usage(existing).free
    each = checkpoint_bytes(settings)
    # The oldest goes only once a new one is complete.
    held = len(run.checkpoints.steps())
    soon = max(settings.checkpoint.keep + 1 - held, 1) * each
    in_the_end = (checkpoints_kept(settings) + 1 - held) * each
    if soon > free:
        raise UserError(
            f"checkpoints of {size(each)} need {size(soon)} more, and {existing} has {size(free)} "
            "free. Lower checkpoint.keep, or choose another run.dir."
        )
    if in_the_end > free:
        return [f"with its milestones the run needs {size(in_the_end)}, and {size(free)} is free"]
    return []
