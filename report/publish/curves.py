"""The curves against the step.

W&B cannot take a point back, so none is sent while a rollback may undo it.
"""

import math
from collections.abc import Iterator

from ...run.journal import events as ev
from ...run.journal.state import RunState

Values = dict[str, float]

# A user's script may never report a checkpoint, and its curves should not wait for ever.
_MOST_HELD_UNSAVED = 1000


class Curves:
    """Holds back each step's figures, and releases them once a checkpoint on disk covers it.

    In a run that checks for silent corruption, a check must cover that checkpoint too.

    A rewind, or a damaged checkpoint, can still undo released steps. If they then come out the
    same, nothing is sent. If not, the curves go on as a new branch, under names of their own.
    """

    def __init__(self) -> None:
        self._held: dict[int, tuple[Values, Values]] = {}
        """Each step's figures, and its recorded metrics."""
        self._held_validation: dict[int, Values] = {}
        self._held_scores: dict[int, Values] = {}
        self._sent: dict[int, int] = {}
        """For each step that was released, a hash of its loss, learning rate and tokens."""
        self._last_validated = -1
        self._safe = 0
        """The last step that a failure can no longer undo."""
        self._saved: set[int] = set()
        """The checkpoints that a failed check might go back to."""
        self._released = 0
        self._branch = 1

    def rows(self, event: ev.AnyEvent, run: RunState, step_figures: Values) -> Iterator[Values]:
        """Gives the points that the event releases. `run` is the state after it."""
        may_never_save = not run.workload.has_snapshots
        match event:
            case ev.Step():
                metrics = {name: math.nan if x is None else x for name, x in event.metrics.items()}
                self._held[event.step] = step_figures, metrics
                if may_never_save and event.step - self._safe > 2 * _MOST_HELD_UNSAVED:
                    self._safe = event.step - _MOST_HELD_UNSAVED
            case ev.Evaluated():
                self._held_validation[event.step] = event.losses
            case ev.Scored():
                self._held_scores.setdefault(event.step, {}).update(event.scores)
            case ev.Restored():
                self._safe = event.step if event.source == "disk" else min(self._safe, event.step)
            case ev.Rewound() | ev.Forked():
                self._safe = event.step
                for held in (self._held, self._held_validation, self._held_scores):
                    for step in [step for step in held if step > event.step]:
                        del held[step]
            case ev.Saved():
                self._safe = max(self._safe, event.step)
            case ev.Ended() if event.state == "finished" or may_never_save:
                self._safe = run.step
        through = min(self._safe, run.step)
        if isinstance(event, ev.Step):
            through = min(through, self._released) if self._awaits_checks(run) else through
        else:
            through = self._checked_up_to(through, event, run)
        # Most steps release nothing, and should not cost a search of all that are held.
        if through != self._released or not isinstance(event, ev.Step):
            self._released = through
            yield from self._release(through)

    @staticmethod
    def _awaits_checks(run: RunState) -> bool:
        return run.coverage.settled_step is not None and run.state != "finished"

    def _checked_up_to(self, safe: int, event: ev.AnyEvent, run: RunState) -> int:
        """Gives the newest checkpoint up to `safe` that no failed check is likely to undo."""
        if isinstance(event, ev.Rewound):
            self._saved = {step for step in self._saved if step < event.step}
        self._saved |= {safe, event.step} if isinstance(event, ev.Saved) else {safe}
        limit = min(safe, run.coverage.settled_step or 0) if self._awaits_checks(run) else safe
        through = max((step for step in self._saved if step <= limit), default=0)
        self._saved = {step for step in self._saved if step >= through}
        return through

    def _release(self, through: int) -> Iterator[Values]:
        for step in sorted(step for step in self._held if step <= through):
            figures, metrics = self._held.pop(step)
            digest = hash(tuple(map(figures.get, ("loss", "lr", "tokens"))))
            if step in self._sent:
                if self._sent[step] == digest:
                    continue
                self._branch_at(step)
            self._sent[step] = digest
            yield self._row("train", step, figures) | self._row("metrics", step, metrics)
        for step in sorted(step for step in self._held_validation if step <= through):
            losses = self._held_validation.pop(step)
            if step > self._last_validated:
                self._last_validated = step
                yield self._row("validation", step, losses)
        for step in sorted(step for step in self._held_scores if step <= through):
            yield self._row("scores", step, self._held_scores.pop(step))

    def _branch_at(self, step: int) -> None:
        self._branch += 1
        self._sent = {n: digest for n, digest in self._sent.items() if n < step}
        self._last_validated = min(self._last_validated, step - 1)

    def _row(self, section: str, step: int, values: Values) -> Values:
        suffix = f"_branch{self._branch}" if self._branch > 1 else ""
        named = {f"{section}/{name}{suffix}": value for name, value in values.items()}
        return {"train/step": step, **named}
