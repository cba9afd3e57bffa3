"""Where a run stands now: what `outlast status` prints, and what `outlast watch` decides by.

It all comes from `RunState`, and none from the ledger, so its cost does not grow with the run.
"""

from .reading import HasJob, ask_why_jobs_wait, read_status, with_waiting_jobs
from .schema import RUNNING, RunStatus, State
from .text import headline, status_text

__all__ = [
    "RUNNING",
    "HasJob",
    "RunStatus",
    "State",
    "ask_why_jobs_wait",
    "headline",
    "read_status",
    "status_text",
    "with_waiting_jobs",
]
