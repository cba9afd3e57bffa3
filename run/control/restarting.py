"""Checks a restart's new code and settings against the run, for the command and the supervisor."""

from dataclasses import replace
from typing import Any

from ..errors import UserError
from ..frozen import FrozenRun
from ..journal.events import Restarted
from ..journal.state import RunState
from ..schedule import check_schedule
from ..schedule.values import OPERATIONAL, dotted
from ..settings import Settings
from ..text import plural

USE_SUBMIT = "`outlast submit` gives it to the run's next job."

# The keys, or their first parts, that the ranks read, or that the supervisor reads at each use.
# None holds a command, so their values may go in the journal.
_RESTARTABLE = (
    "train.",
    "parallel.",
    "optimizer.schedule_steps",
    *OPERATIONAL,
    "numerics.norms_every_steps",
    "recovery.fork_ranks",
    "slurm.gpu",
    "faults",
)
_SETTLED_AT_START = ("train.device",)
_MEMORY = "checkpoint.memory_every_steps"


def plan_restart(running: FrozenRun, new: FrozenRun, state: RunState, ranks: int) -> Restarted:
    """Gives the event that would make `new` the run's version, or raises UserError.

    `running` is what the ranks run now, and `ranks` is how many there are. It writes nothing.
    """
    before, origin = running.read_origin(), new.read_origin()
    if origin.replaces != running.number:
        raise UserError("the run's code has been replaced since this was asked. Ask again.")
    if origin.interface != before.interface:
        raise UserError(
            "the new code has other messages, settings or snapshots than the running supervisor "
            f"and agents understand. {USE_SUBMIT}"
        )
    values = changed_values(running.read_settings(), new.read_settings(), state, ranks)
    return Restarted(new.number, state.step, values, origin.software)


def changed_values(
    before: Settings, after: Settings, state: RunState, ranks: int
) -> dict[str, Any]:
    """Gives the dotted settings that differ, or raises UserError if a restart cannot change one."""
    assert state.started
    # A run that is live will have made a step by the time that it restarts.
    trained = replace(state, furthest_step=max(state.furthest_step, 1))
    check_schedule(trained, after, state.started.data, state.started.script)
    old = dotted(before)
    values = {key: value for key, value in dotted(after).items() if value != old.get(key)}
    if fixed := [k for k in values if not k.startswith(_RESTARTABLE) or k in _SETTLED_AT_START]:
        raise UserError(f"only a new job can change {', '.join(fixed)}. {USE_SUBMIT}")
    if _MEMORY in values:  # only the supervisor knows whether the nodes have room
        raise UserError(f"{_MEMORY} needs no restart: `outlast change` sets it")
    if state.workload.uses_recipe and ranks % (replica := after.parallel.replica_ranks):
        raise UserError(
            f"the run has {plural(ranks, 'rank')} now, which cannot hold replicas of {replica}. "
            "Choose another layout, or wait until the run has grown."
        )
    return values
