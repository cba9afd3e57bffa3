"""The files through which `outlast tune` and the ranks of one trial talk."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from ..link.messages import Device
from ..settings import Settings
from ..settings.schema import Checkpoint, Profile
from ..system.files import look_again, names_in, write_atomically
from .candidates import with_changes
from .record import WARM_UP_STEPS, Outcome, TimedStep


def trial_settings(settings: Settings, work: Path, steps: int) -> Settings:
    """Gives settings that make `steps` timed steps at the full batch, and keep nothing of them.

    They start from the seed, since reading weights would take longer than the steps.
    """
    cache = settings.data.cache
    is_shared = cache is not None and not Path(cache).is_relative_to(settings.run.dir)
    values: dict[str, Any] = {
        "run.dir": str(work),
        "model.init_from": None,
        "data.cache": cache if is_shared else None,
        "data.validate_every_steps": 0,
        "optimizer.schedule_steps": settings.schedule_steps,
        # A run's last step is always saved, so a trial ends before it.
        "train.steps": WARM_UP_STEPS + steps + 1,
        "train.tokens": None,
        "train.batch_ramp": (),
        "numerics.norms_every_steps": 0,
        "numerics.replay_every_steps": 0,
    }
    nothing = {"checkpoint": Checkpoint(), "profile": Profile(), "faults": ()}
    return with_changes(settings, values).model_copy(update=nothing)


class Order(msgspec.Struct):
    """What every node is told of a trial."""

    settings: dict[str, Any]
    device: Device
    nodes: list[str]
    """In rank order. Empty if one machine runs all the ranks."""
    store: tuple[str, int] | None
    """Where rank 0 listens, if there are several nodes."""
    cores: dict[str, list[list[int]]]
    """Each local rank's cores, for the nodes on which ranks are bound."""
    modules: str | None
    """The folder with the frozen copies of the user's callbacks."""


class Progress(msgspec.Struct):
    """What rank 0 has seen so far. Every step ends in a collective, so it speaks for all."""

    indexing: bool = False
    steps: list[TimedStep] = []
    memory_bytes: int = 0
    peak_flops: float = 0.0
    done: bool = False


class Failure(msgspec.Struct):
    """Why a rank ended early."""

    outcome: Outcome
    problem: str
    time: float
    """Unix time, or 0 for a rank that a signal ended, whose peers then fail too."""


@dataclass(frozen=True)
class TrialFiles:
    """One trial's folder."""

    folder: Path

    def log(self, node: str) -> Path:
        return self.folder / f"{node}.log"

    def write_order(self, order: Order) -> None:
        self.write_progress(Progress())
        write_atomically(self.folder / "order.json", msgspec.json.encode(order), private=True)

    def order(self) -> Order:
        return msgspec.json.decode((self.folder / "order.json").read_bytes(), type=Order)

    def write_progress(self, progress: Progress) -> None:
        content = msgspec.json.encode(progress)
        write_atomically(self.folder / "progress.json", content, durable=False)

    def progress(self) -> Progress:
        look_again(self.folder)
        return msgspec.json.decode((self.folder / "progress.json").read_bytes(), type=Progress)

    def write_failure(self, rank: int, failure: Failure) -> None:
        write_atomically(self.folder / f"failure-{rank}.json", msgspec.json.encode(failure))

    def failure(self) -> Failure | None:
        """Gives the failure that best explains the others."""
        look_again(self.folder)
        names = [name for name in names_in(self.folder) if name.startswith("failure-")]
        found = [msgspec.json.decode((self.folder / n).read_bytes(), type=Failure) for n in names]
        return min(found, key=lambda one: (one.outcome == "died", one.time), default=None)
