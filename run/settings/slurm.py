"""The `slurm` section."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator

from .fields import PositiveAmount, Section

# Outlast sets these itself, or relies on their absence.
_RESERVED = ("--dependency", "--array", "--wrap", "--no-kill", "--wait", "--clusters")


def _one_line(text: str) -> str:
    if not text or not text.isprintable():
        raise ValueError("should be one line of text")
    return text


def _option(text: str) -> str:
    if not re.fullmatch(r"--[a-z][a-z0-9-]*(=.*)?", text):
        raise ValueError("should be one long option, such as --constraint=h100")
    if (name := text.partition("=")[0]) in _RESERVED:
        raise ValueError(f"should not be {name}, which Outlast decides")
    return text


def _time(value: object) -> object:
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}|UNLIMITED", str(value)):
        raise ValueError("should be minutes, or a time such as 4:00:00 or 2-00:00:00")
    return value


Line = Annotated[str, AfterValidator(_one_line)]
Time = Annotated[str, BeforeValidator(_time)]


class Slurm(Section):
    """What a run asks Slurm for, and how it behaves inside a job."""

    enabled: bool = True
    """Inside an allocation, `outlast run` uses its nodes. If false, it simulates nodes on one."""
    account: Line | None = None
    """sbatch's `--account`."""
    partition: Line | None = None
    """sbatch's `--partition`."""
    qos: Line | None = None
    """sbatch's `--qos`."""
    time: Time | None = None
    """Each job's time limit. Unless set, the partition's default."""
    time_min: Time | None = None
    """A shorter limit that will do if the job then starts sooner."""
    exclusive: bool = True
    """Asks for whole nodes, with all their cores and memory."""
    mail: Line | None = None
    """Who gets Slurm's mail when a job fails."""
    options: tuple[Annotated[Line, AfterValidator(_option)], ...] = ()
    """Further options for sbatch, such as `--constraint=h100`."""
    setup: tuple[str, ...] = ()
    """Shell commands that each job runs first, such as `module load cuda`."""
    python: Line | None = None
    """The Python that jobs start, where the nodes cannot run the one that submits them."""
    architecture: Literal["x86_64", "aarch64"] | None = None
    """The nodes' processor, for which the image is fetched. Unless set, Slurm is asked."""
    image: Line | None = None
    """A container image for the agents and ranks."""
    runtime: Literal["auto", "pyxis", "apptainer"] = "auto"
    """What runs the image. `auto`: Apptainer for a `.sif` file, and otherwise Pyxis."""
    mounts: tuple[Line, ...] = ()
    """Further folders for the container, each as PATH or as OUTSIDE:INSIDE."""
    gpu: Line = "h100"
    """The card that `submit` checks the memory against, as in `outlast plan`; or `unknown`."""
    save_seconds: PositiveAmount = 300.0
    """Time left for saving before the time limit (at most half of it), or when a script stops."""
    full_size_seconds: PositiveAmount = 120.0
    """With block topology or quotas, how long a job waits for its nodes before asking for fewer."""
    queue_ahead: bool = False
    """Keeps the next job in the queue from the start of each job."""
    replenish: bool = True
    """Replaces used spares with one-node jobs, and gives excluded nodes back to Slurm."""
    poll_seconds: PositiveAmount = 60.0
    """How often Slurm is asked about the time limit, preemption and drained nodes."""

    def option(self, name: str) -> str | None:
        """Gives the value that `options` has for one of sbatch's, such as `--segment`."""
        given = dict(each.partition("=")[::2] for each in self.options)
        return given.get(name)

    @property
    def chosen_partition(self) -> str | None:
        return self.option("--partition") or self.partition
