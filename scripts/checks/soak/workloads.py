"""What the soak's runs train. Each is compared with an undisturbed run of the same workload."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from support.runs import TINY, Run

_SCRIPT = Path(__file__).with_name("users_script.py")


@dataclass(frozen=True)
class Workload:
    name: str
    training: tuple[str, ...] = ()
    """The settings that the undisturbed run has too."""
    cluster: tuple[str, ...] = ("cluster.spares=1",)
    is_script: bool = False

    @property
    def settings(self) -> list[str]:
        return [*TINY, "train.device=cpu", *self.training]

    @property
    def may_shrink(self) -> bool:
        return any("min_nodes" in each for each in self.cluster)

    def command(self, run: Run, ends: Sequence[int]) -> list[str]:
        """What follows `--`, for a run whose state is wanted at these steps."""
        return list(map(str, [_SCRIPT, run.path, *ends])) if self.is_script else []

    def state(self, run: Run, step: int) -> object:
        """The weights and moments after that step."""
        return (run.path / f"step-{step}").read_bytes() if self.is_script else run.state(step)


WORKLOADS = (
    Workload("pipeline", ("parallel.pipeline=2",)),
    # One node and two give the same bits if a step has just two gradients to add, and if their
    # norm, which is summed in another order, does not scale them.
    Workload("resizing", ("train.micro_batch=4", "optimizer.clip=0"), ("cluster.min_nodes=1",)),
    Workload("script", is_script=True),
    Workload("data parallel"),
)
