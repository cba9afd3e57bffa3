"""One look at a run. It only reads, in a time that does not grow with the journal."""

import threading
import time
from concurrent.futures import Future
from pathlib import Path

from ...run.directory import RunDirectory
from ...run.errors import UserError
from ...run.journal.reading import read_state
from ..status import HasJob, read_status
from .pace import last_steps, measure_pace
from .rules import Observation

_PATIENCE_SECONDS = 120.0


class Poller:
    """Looks from a thread: stalled storage blocks its readers, and is a thing to be told of."""

    def __init__(self, root: Path, has_job: HasJob, stretch_seconds: float) -> None:
        self._root, self._has_job, self._stretch_seconds = root, has_job, stretch_seconds
        self._pending: Future[Observation] | None = None

    def look(self) -> Observation:
        if self._pending is None or self._pending.done():
            self._pending = Future()
            threading.Thread(target=self._answer, args=[self._pending], daemon=True).start()
        try:
            return self._pending.result(_PATIENCE_SECONDS)
        except (UserError, OSError) as error:  # a TimeoutError is an OSError
            problem = str(error) or f"its storage gave no answer within {_PATIENCE_SECONDS:g} s"
            return Observation(time.time(), "unreadable", reason=problem)

    def _answer(self, answer: Future[Observation]) -> None:
        try:
            try:
                answer.set_result(self._read())
            except (UserError, OSError):  # NFS fails a read of a file that was just replaced
                answer.set_result(self._read())
        except Exception as error:
            answer.set_exception(error)

    def _read(self) -> Observation:
        run = RunDirectory.existing(self._root)
        status = read_status(run, self._has_job)
        state, steps = read_state(run.journal), last_steps(run.journal)
        started = state.started
        settings = started.settings if started else {}
        setup = f"{settings.get('cluster', {}).get('nodes')} {started.script if started else []}"
        return Observation(
            now=time.time(),
            state=status.state,
            step=status.step,
            reason=status.reason,
            job=status.job,
            since=status.since,
            last_step_at=steps[-1].t if steps else 0.0,
            reports_steps=state.known_step is not None,
            ending_repeated=started is not None and not started.trains,
            may_have_job=status.job is not None and status.in_queue is not False,
            pace=measure_pace(steps, self._stretch_seconds, setup),
        )
