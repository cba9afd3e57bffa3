"""The nodes of the `srun` step that runs this process, for a command that has one task on each."""

import os
from dataclasses import dataclass

from ...run.errors import UserError
from ..topology.hostlist import expand

# Below the ports that the kernel hands out to outgoing connections.
_PORTS = range(20_000, 30_000)


@dataclass(frozen=True)
class StepNodes:
    """This task's node among the step's, and where all of them can meet."""

    node: int
    nodes: int
    address: tuple[str, int]


def step_nodes() -> StepNodes | None:
    """Gives None unless `srun` has started this process on several nodes.

    A shell from `srun --pty` is in such a step too, but only one node runs what is typed there.
    """
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
    if tasks == 1 or "SLURM_PTY_PORT" in os.environ:
        return None
    hosts = expand(os.environ["SLURM_STEP_NODELIST"])
    if tasks != len(hosts):
        raise UserError(
            f"srun has started {tasks} tasks, and this command starts each node's ranks itself. "
            "Use `srun --ntasks-per-node=1`."
        )
    number = 101 * int(os.environ["SLURM_JOB_ID"]) + int(os.environ["SLURM_STEP_ID"])
    address = hosts[0], _PORTS[number % len(_PORTS)]
    return StepNodes(int(os.environ["SLURM_NODEID"]), len(hosts), address)
