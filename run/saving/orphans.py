"""Waits for the agents of a supervisor that died, which write their snapshots as they go."""

import contextlib
import time
from collections.abc import Callable, Collection

from ..checkpoint.folder import CheckpointFolder
from ..system.files import names_in
from ..system.processes import ProcessId

_STUCK_SECONDS = 120.0
_KILL_SECONDS = 60.0
_POLL_SECONDS = 0.05
_MEASURE_SECONDS = 1.0


def await_orphans(
    checkpoints: CheckpointFolder,
    agents: Collection[ProcessId],
    give_up: Callable[[], bool] = lambda: False,
) -> None:
    """Waits for those of the agents that are on this machine, while their saves keep growing.

    If they write nothing for two minutes they are killed, since they would keep their GPUs for
    good.
    """
    most = 0
    grew_at = time.monotonic()
    measure_at = 0.0
    while not give_up() and any(agent.is_alive() for agent in agents):
        if time.monotonic() >= measure_at:
            measure_at = time.monotonic() + _MEASURE_SECONDS
            if (written := _pending_bytes(checkpoints)) > most:
                most, grew_at = written, time.monotonic()
        if time.monotonic() - grew_at > _STUCK_SECONDS:
            for agent in agents:
                agent.kill(_KILL_SECONDS)
            return
        time.sleep(_POLL_SECONDS)


def _pending_bytes(checkpoints: CheckpointFolder) -> int:
    total = 0
    for folder in (checkpoints.pending_path(*save) for save in checkpoints.pending()):
        for name in names_in(folder):
            with contextlib.suppress(FileNotFoundError):  # it has just been renamed
                total += (folder / name).stat().st_size
    return total
