"""Where everything lies in a run's directory."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .checkpoint.folder import CheckpointFolder
from .errors import UserError
from .pretrained.copies import load_stored_settings
from .settings import Settings
from .settings.stored import BATCH_SCRIPT, SETTINGS
from .system.files import is_folder, is_there, names_in


@dataclass(frozen=True)
class RunDirectory:
    """The paths of a run's files. Whoever needs one asks here, so the layout has one owner."""

    root: Path

    @classmethod
    def of(cls, settings: Settings) -> "RunDirectory":
        return cls(Path(settings.run.dir))

    @classmethod
    def existing(cls, path: str | Path) -> "RunDirectory":
        """Gives the run at a path that a user named, or raises UserError if there is none."""
        run = cls(Path(path).expanduser().absolute())
        if not is_folder(run.journal):
            why = "it has no journal" if is_there(run.root) else "it does not exist"
            raise UserError(f"{path} is not a run's directory: {why}.{_suggest_run(Path(path))}")
        return run

    def read_settings(self) -> Settings:
        """Loads the settings that the run last started with, for where it lies now."""
        return load_stored_settings(self.settings)

    def owner(self) -> int:
        """Gives the id of the user whose run it is, who alone writes its journal."""
        return self.journal.stat().st_uid

    @property
    def settings(self) -> Path:
        return self.root / SETTINGS

    @property
    def journal(self) -> Path:
        return self.root / "journal"

    @property
    def checkpoints(self) -> CheckpointFolder:
        return CheckpointFolder.of_run(self.root)

    @property
    def requests(self) -> Path:
        return self.root / "requests"

    @property
    def stop_request(self) -> Path:
        return self.requests / "stop"

    @property
    def jobs(self) -> Path:
        """The frozen code and settings, and the logs and records of the Slurm jobs that ran it."""
        return self.root / "jobs"

    @property
    def submitted_job(self) -> Path:
        """Names the job that was last queued for this run."""
        return self.root / "submitted.json"

    def submissions(self) -> list[Path]:
        """Lists those of the `frozen` folders that a Slurm job can run."""
        return [folder for folder in self.frozen() if is_there(folder / BATCH_SCRIPT)]

    def frozen(self) -> list[Path]:
        """Lists the folders of frozen code and settings, oldest first."""
        return [self.jobs / name for name in names_in(self.jobs) if name.isdecimal()]

    @property
    def indexes(self) -> Path:
        """The data's indexes, unless `data.cache` names another folder."""
        return self.cache / "indexes"

    @property
    def cache(self) -> Path:
        """The folder for what can be made again but should survive restarts, such as indexes."""
        return self.root / "cache"

    @property
    def profiles(self) -> Path:
        return self.root / "profiles"

    def trace(self, step: int, rank: int) -> Path:
        return self.profiles / f"step-{step}-rank-{rank}.json.gz"

    def stack_dump(self, request: str) -> Path:
        """Gives the file for the stacks that the request of this name asked for."""
        return self.root / "stacks" / request

    def evidence(self, attempt: int) -> Path:
        """Gives the folder for the stacks and dumps of the incident that ended this attempt."""
        return self.root / "incidents" / f"attempt-{attempt}"

    def milestone_log(self, step: int) -> Path:
        return self.root / "logs" / f"milestone-{step}.log"

    def node_log(self, node: str) -> Path:
        return self.root / "logs" / f"{node}.log"

    def rank_log(self, attempt: int, rank: int) -> Path:
        return self.root / "logs" / f"attempt-{attempt}" / f"rank-{rank}.log"


def _suggest_run(given: Path) -> str:
    """Names the default folder of a recipe, settings file or script that was given in its place."""
    default = RunDirectory(Path("runs", given.stem))
    with suppress(OSError):
        if len(given.parts) == 1 and is_folder(default.journal):
            return f" Did you mean {default.root}?"
    return ""
