"""Observes a run. It only reads, in a time that does not grow with the journal."""

import time
from pathlib import Path

from ...run.directory import RunDirectory
from ...run.errors import UserError
from ...run.journal.reading import read_state
from ...run.system.timeouts import TimedOut, TimeLimit
from ..status import HasJob, read_status
from .pace import last_steps, measure_pace
from .rules import RunObservation

_TIMEOUT_SECONDS = 120.0


class Poller:
    """Reads a run's folder with a time limit, since stalled storage is itself worth an alert."""

    def __init__(self, root: Path, has_job: HasJob, stretch_seconds: float) -> None:
        self._root = root
        self._has_job = has_job
        self._stretch_seconds = stretch_seconds
        self._with_time_limit = TimeLimit("its storage", _TIMEOUT_SECONDS)

    def poll(self) -> RunObservation:
        """Gives the run as it is now. Its state is `unreadable` if the folder cannot be read."""
        try:
            return self._with_time_limit(self._read_with_retry)
        except (UserError, OSError, TimedOut) as error:
            return RunObservation(time.time(), "unreadable", reason=str(error) or repr(error))

    def _read_with_retry(self) -> RunObservation:
        try:
            return self._read()
        except (UserError, OSError):  # NFS fails a read of a file that was just replaced
            return self._read()

    def _read(self) -> RunObservation:
        run = RunDirectory.existing(self._root)
        status = read_status(run, self._has_job)
        state = read_state(run.journal)
        steps = last_steps(run.journal)
        settings = state.started.settings if state.started else {}
        setup = f"{settings.get('cluster', {}).get('nodes')} {list(state.workload.command)}"
        return RunObservation(
            now=time.time(),
            state=status.state,
            step=status.step,
            reason=status.reason,
            job=status.job,
            since=status.since,
            last_step_at=steps[-1].t if steps else 0.0,
            reports_steps=state.reports_steps,
            stopped_as_asked=status.stopped_as_asked,
            ending_repeated=state.started is not None and not state.started.trains,
            may_have_job=status.job is not None and status.in_queue is not False,
            pace=measure_pace(steps, self._stretch_seconds, setup),
            slowdown_evidence=tuple(state.slowdown.evidence) if state.slowdown else (),
        )
