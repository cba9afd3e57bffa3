"""What `outlast run` prints while it trains and when it ends. No fault here stops a run."""

from collections.abc import Callable

from ..run.directory import RunDirectory
from ..run.journal.events import AnyEvent, Notice
from ..run.progress import ProgressPrinter, Shares
from ..run.system.logs import log, log_report
from .ledger import Ledger, read_ledger
from .script_output import ScriptOutput
from .summary.figures import recovery_fields
from .summary.text import drill_failure, summary_text
from .summary.wording import describe_recovery


class LiveReport:
    """Prints a progress line for each event, and a summary at the end.

    An exception in the ledger costs one warning. Its figures may be wrong from then on, so they are
    no longer shown.
    """

    def __init__(self, run: RunDirectory) -> None:
        self._ledger: Ledger | None = Ledger()
        self._printer = ProgressPrinter(self._shares)
        self._script_output = ScriptOutput(run)
        self._ledger = self._with_ledger(lambda _: read_ledger(run))

    def observe(self, event: AnyEvent) -> None:
        warning = self._with_ledger(lambda ledger: _apply(ledger, event))
        self._printer.show(event)
        self._script_output.observe(event)
        if warning:
            self._printer.show(Notice("warning", warning))

    def close(self) -> None:
        """Waits until the progress lines are printed."""
        self._printer.close()
        self._script_output.close()

    def conclude(self) -> str | None:
        """Prints the summary. Gives why the run has failed as a drill, if it has."""
        failure = self._with_ledger(drill_failure)
        if text := self._with_ledger(summary_text):
            log_report(text)
        return failure

    def _shares(self) -> Shares:
        return self._with_ledger(lambda ledger: Shares(ledger.ettr, ledger.goodput)) or Shares()

    def _with_ledger[T](self, use: Callable[[Ledger], T]) -> T | None:
        if self._ledger is None:
            return None
        try:
            return use(self._ledger)
        except Exception as error:
            self._ledger = None
            log.warning(f"training is not affected, but its figures are not shown: {error!r}")
            return None


def _apply(ledger: Ledger, event: AnyEvent) -> str | None:
    """Applies the event, and gives a warning if it repeats a step with another loss."""
    losses = ledger.recovered_losses
    mismatches = losses.mismatches
    ledger.apply(event)
    if losses.mismatches == mismatches:
        return None
    recovery = recovery_fields(losses.recoveries[-1])
    return f"the recovered losses differ in {describe_recovery(recovery)}"
