"""A step's breakdown as W&B's curves, each beside the plan's."""

from ...run.journal import events as ev
from ...run.journal.parts import COMPUTE, OWN_WORK, Part
from ..ledger.breakdowns import Breakdowns
from ..summary.breakdown import Setup
from .curves import Values


class BreakdownCurves:
    """Turns each `Breakdown` into one row. The plan is worked out once per attempt and batch."""

    def __init__(self) -> None:
        self._planned_for: tuple[int, int] | None = None
        self._predicted: dict[Part, float] = {}

    def values(self, event: ev.Breakdown, breakdowns: Breakdowns) -> Values:
        if self._planned_for != (event.attempt, event.tokens):
            self._planned_for = event.attempt, event.tokens
            setup = Setup.of(breakdowns, event)
            self._predicted = (setup.predicted() if setup else None) or {}
        values = {f"breakdown/{part}": seconds for part, seconds in event.parts.items()}
        values |= {f"breakdown/plan_{part}": x for part, x in self._predicted.items() if x}
        values["breakdown/unaccounted"] = event.seconds - sum(event.parts.values())
        if len(event.by_stage) > 1:
            for number, stage in enumerate(event.by_stage):
                work = sum(stage.get(part, 0.0) for part in COMPUTE)
                values[f"slowest/stage_{number}_compute"] = work
        for part, slow in event.slowest.items():
            own = slow.seconds if part in OWN_WORK else event.transfer.get(part, 0.0)
            values[f"slowest/{part}_rank"] = slow.rank
            values[f"slowest/{part}_excess"] = max(own - slow.usual, 0.0)
        return values
