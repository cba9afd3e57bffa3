"""Opens the checkpoint that a user names: in a run, or in a folder that was copied from one."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ..checkpoint.folder import CheckpointFolder
from ..checkpoint.snapshot import Damaged
from ..checkpoint.stored import CheckpointReader, StoredCheckpoint, is_checkpoint
from ..directory import RunDirectory
from ..errors import UserError
from ..journal.reading import read_state
from ..pretrained.checkpoints import run_around
from ..schedule import TrainingSchedule
from ..settings import Settings
from ..system.files import is_there
from ..system.logs import log
from .description import read_schedule
from .readers import reading
from .spoiled import why_spoiled

Warn = Callable[[str], None]


@dataclass(frozen=True)
class OpenedCheckpoint:
    """A checkpoint that has been verified, and what is known of its training."""

    weights: CheckpointReader
    schedule: TrainingSchedule
    run: RunDirectory | None
    """The run that it lies in, if any."""

    @property
    def folder(self) -> Path:
        return self.weights.checkpoint.folder

    @property
    def step(self) -> int:
        return self.weights.checkpoint.manifest.step

    @property
    def settings(self) -> Settings:
        """Those that held at its step. Outside a run, `run.dir` is the checkpoint's folder."""
        return self.schedule.at(self.step)


@contextmanager
def open_checkpoint(
    path: str | Path, step: int | None = None, warn: Warn = log.warning
) -> Iterator[OpenedCheckpoint]:
    """Opens the checkpoint of `step`, or else the newest sound one. Raises UserError.

    `path` is a run, a checkpoint, or a folder of checkpoints. While the checkpoint is open, neither
    retention nor a rewind removes it.
    """
    with verified_checkpoint(path, step, warn) as weights:
        folder = weights.checkpoint.folder
        yield OpenedCheckpoint(weights, schedule_of(folder), run_of(folder))


def run_of(checkpoint: Path) -> RunDirectory | None:
    """Gives the run in whose `checkpoints` this folder lies."""
    return RunDirectory(root) if (root := run_around(checkpoint)) else None


def schedule_of(checkpoint: Path) -> TrainingSchedule:
    """Gives the schedule of the checkpoint's run, or else the one that it carries itself."""
    if (run := run_of(checkpoint)) is None:
        return read_schedule(checkpoint)
    state = read_state(run.journal)
    if not state.workload.uses_recipe:
        raise UserError(f"{run.root} supervises a script, whose model Outlast does not know")
    return TrainingSchedule.of(run.read_settings(), state)


@contextmanager
def verified_checkpoint(
    path: str | Path, step: int | None, warn: Warn
) -> Iterator[CheckpointReader]:
    """Does what `open_checkpoint` does, but reads no settings."""
    with ExitStack() as holds:
        reader = _first_sound(Path(path).expanduser().absolute(), step, warn, holds)
        try:
            yield reader
        except Damaged as error:
            hint = ""
            if run := run_of(reader.checkpoint.folder):
                hint = f" A live run leaves it in place for those who may write to {run.requests}."
            raise UserError(
                f"the checkpoint of step {reader.checkpoint.manifest.step} changed while it was "
                f"read: {error}.{hint}"
            ) from None


def _first_sound(path: Path, step: int | None, warn: Warn, holds: ExitStack) -> CheckpointReader:
    found = find_checkpoints(path, [] if step is None else [step])
    for candidate in reversed(found) if step is None else [step]:
        if run := run_of(found[candidate]):
            holds.enter_context(reading(run, candidate))
        if problem := why_spoiled(found[candidate]):
            if step is not None or found[candidate] == path:
                raise UserError(problem)
            warn(problem)
            continue
        try:
            checkpoint = StoredCheckpoint(found[candidate], candidate)
            return CheckpointReader(checkpoint, checkpoint.verify())
        except Damaged as error:
            problem = f"the checkpoint of step {candidate} is damaged: {error}"
            if step is not None or found[candidate] == path:
                raise UserError(problem) from None
            warn(problem)
    raise UserError(f"{path} has no sound checkpoint")


def find_checkpoints(path: str | Path, needed: Iterable[int] = ()) -> dict[int, Path]:
    """Gives the folders that a path stands for, by step, oldest first. It verifies none.

    Raises UserError if there are none, or if one of the `needed` steps is not among them.
    """
    found = _checkpoints_at(path := Path(path).expanduser().absolute())
    for step in needed:
        if step not in found:
            kept = ", ".join(map(str, found))
            raise UserError(f"{path} has no checkpoint of step {step}. It has {kept}.")
    return found


def is_a_scripts(found: dict[int, Path]) -> bool:
    """Whether these checkpoints hold a script's state, which unlike a model's has no flat parts."""
    for folder in reversed(found.values()):
        with suppress(Damaged):
            return not StoredCheckpoint(folder).snapshot(0).header.index.parts
    return False


def _checkpoints_at(path: Path) -> dict[int, Path]:
    if is_checkpoint(path):
        try:
            return {StoredCheckpoint(path).manifest.step: path}
        except Damaged as error:
            raise UserError(f"the checkpoint in {path} is damaged: {error}") from None
    run = RunDirectory(path)
    is_run = is_there(run.journal) or is_there(run.checkpoints.folder)
    checkpoints = run.checkpoints if is_run else CheckpointFolder(path)
    if steps := checkpoints.steps():
        return {step: checkpoints.path(step) for step in steps}
    if is_run:
        raise UserError(f"{path} has no checkpoint yet")
    raise UserError(f"{path} is not a run's directory: it has no journal. Nor is it a checkpoint.")
