"""A tuning's folder, and the record of its trials that lets it resume."""

import hashlib
import itertools
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any, Literal

import msgspec

from ..errors import UserError
from ..frozen import FrozenRun
from ..link.messages import Device
from ..schedule.values import flatten
from ..settings import Settings
from ..system.files import is_there, names_in, write_atomically
from ..system.processes import ProcessId
from ..system.small_files import read_stored

WARM_UP_STEPS = 3
"""Steps that are not timed, since they compile, tune kernels and fill the allocator."""
_IF_DAMAGED = "Delete it, or tune in another folder."

Changes = dict[str, int | bool | str]
"""Settings by dotted key. The present settings have none."""
Outcome = Literal["timed", "out_of_memory", "died", "hung", "refused"]


class Machine(msgspec.Struct, frozen=True):
    """The hardware and the libraries that the ranks have. Which nodes they are is no part of it."""

    device: Device
    name: str
    """The GPU's or the processor's. Different ones are joined with ` + `."""
    memory_bytes: int
    """Of the smallest GPU, or 0."""
    cores: int
    simulated: bool
    """Whether one machine stood for all the nodes."""
    software: dict[str, str]


class TimedStep(msgspec.Struct):
    """One step of a trial."""

    seconds: float
    loss: float | None
    grad_norm: float | None


class Trial(msgspec.Struct):
    """One start of a candidate's ranks, and what came of it."""

    changes: Changes
    outcome: Outcome
    steps: list[TimedStep]
    logs: str
    problem: str = ""
    memory_bytes: int = 0
    peak_flops: float = 0.0
    """Of one rank."""

    @property
    def timed_seconds(self) -> list[float]:
        return [step.seconds for step in self.steps[WARM_UP_STEPS:]]

    @property
    def seconds(self) -> float:
        return median(self.timed_seconds)


class Record(msgspec.Struct):
    """The content of record.json. Its trials hold only under all that its other fields say."""

    settings: dict[str, Any]
    """The sections that a trial depends on."""
    machine: Machine
    conditions: dict[str, str]
    """The rest that a trial depends on, such as hashes of the code, the data and the variables."""
    trials: list[Trial] = []
    version: Literal[1] = 1

    def differences(self, other: "Record") -> list[str]:
        """Names what the two were made under that is not the same."""
        mine, theirs = self._made_under(), other._made_under()
        return [name for name in mine | theirs if mine.get(name) != theirs.get(name)]

    def _made_under(self) -> dict[str, Any]:
        machine = msgspec.structs.asdict(self.machine)
        software = machine.pop("software")
        return {**dict(flatten(self.settings)), "hardware": machine, **software, **self.conditions}


def recorded_settings(settings: Settings) -> dict[str, Any]:
    """Gives what a record keeps of the settings. None of it holds a command."""
    whole: dict[str, Any] = dict.fromkeys(("model", "data", "train", "optimizer", "parallel"), True)
    parts = {"run": {"seed"}, "cluster": {"nodes", "ranks_per_node"}}
    return settings.model_dump(mode="json", include=whole | parts)


def digest(value: object) -> str:
    """Stands in a record for a value that is long, or may hold a token."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class TuningFolder:
    """The paths of a tuning's files. It lies outside the run's own folder."""

    root: Path

    @classmethod
    def of(cls, settings: Settings, output: Path | None) -> "TuningFolder":
        """Gives `output`, or else the folder beside the run's. Refuses one that has other files."""
        run = Path(settings.run.dir)
        folder = cls(output or Path(f"{run}-tune"))
        if folder.root.resolve().is_relative_to(run.resolve()):
            raise UserError(f"--output {output} is in the run's folder. Choose one outside it.")
        if names_in(folder.root) and not is_there(folder._owner):
            raise UserError(f"{folder.root} has files that are not a tuning's. Try --output DIR.")
        return folder

    @property
    def record(self) -> Path:
        return self.root / "record.json"

    @property
    def fastest(self) -> Path:
        return self.root / "fastest.yaml"

    @property
    def starts(self) -> Path:
        """The settings and code of each start of the command, and the logs of its Slurm jobs."""
        return self.root / "starts"

    @property
    def work(self) -> Path:
        """The trials' `run.dir`, which gets only the data's record and caches."""
        return self.root / "work"

    @property
    def _owner(self) -> Path:
        return self.root / "owner.json"

    def next_start(self) -> FrozenRun:
        return FrozenRun(_next_number(self.starts))

    def new_trial(self) -> Path:
        """Makes the folder for one start of ranks."""
        folder = _next_number(self.root / "trials")
        folder.mkdir(parents=True)
        return folder

    def claim(self) -> None:
        """Makes the folder this process's, unless another on this host is still tuning in it."""
        owner = read_stored(self._owner, ProcessId, _IF_DAMAGED)
        if owner and owner != ProcessId.current() and owner.is_alive():
            raise UserError(f"process {owner.pid} is already tuning in {self.root}")
        self.root.mkdir(parents=True, exist_ok=True)
        write_atomically(self._owner, msgspec.json.encode(ProcessId.current()))

    def read(self) -> Record | None:
        return read_record(self.record)

    def write(self, record: Record) -> None:
        write_atomically(self.record, msgspec.json.encode(record))

    def set_record_aside(self) -> Path:
        """Keeps the record under another name, and gives that. Its choice no longer holds."""
        names = (self.root / f"record-{number}.json" for number in itertools.count(1))
        self.fastest.unlink(missing_ok=True)
        return self.record.rename(next(name for name in names if not is_there(name)))


def read_record(path: Path) -> Record | None:
    return read_stored(path, Record, _IF_DAMAGED)


def _next_number(parent: Path) -> Path:
    taken = [int(name) for name in names_in(parent) if name.isdecimal()]
    return parent / f"{max(taken, default=0) + 1:04d}"
