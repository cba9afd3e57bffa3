"""Where everything lies in a run's directory."""

from dataclasses import dataclass
from pathlib import Path

from .checkpoint.folder import CheckpointFolder
from .errors import UserError
from .settings import Settings, load_settings
from .settings.stored import SETTINGS


@dataclass(frozen=True)
class RunDirectory:
    root: Path

    @classmethod
    def of(cls, settings: Settings) -> "RunDirectory":
        return cls(Path(settings.run.dir))

    @classmethod
    def existing(cls, path: str | Path) -> "RunDirectory":
        run = cls(Path(path).expanduser().absolute())
        if not run.journal.is_dir():
            raise UserError(f"{path} is not a run's directory: it has no journal")
        return run

    def read_settings(self) -> Settings:
        """The settings that the run last started with, for the folder in which it lies now."""
        return load_settings(str(self.settings))

    @property
    def settings(self) -> Path:
        return self.root / SETTINGS

    @property
    def journal(self) -> Path:
        return self.root / "journal"

    @property
    def checkpoints(self) -> CheckpointFolder:
        return CheckpointFolder(self.root / "checkpoints")

    @property
    def requests(self) -> Path:
        return self.root / "requests"

    @property
    def stop_request(self) -> Path:
        return self.requests / "stop"

    @property
    def cache(self) -> Path:
        """What can be made again, but should survive restarts: the data's indexes."""
        return self.root / "cache"

    @property
    def profiles(self) -> Path:
        return self.root / "profiles"

    def evidence(self, attempt: int) -> Path:
        """Stacks and flight-recorder dumps from the incident that ended this attempt."""
        return self.root / "incidents" / f"attempt-{attempt}"

    def milestone_log(self, step: int) -> Path:
        return self.root / "logs" / f"milestone-{step}.log"

    def node_log(self, node: str) -> Path:
        return self.root / "logs" / f"{node}.log"

    def rank_log(self, attempt: int, rank: int) -> Path:
        return self.root / "logs" / f"attempt-{attempt}" / f"rank-{rank}.log"
