"""Curves against the step. W&B cannot take a point back, so none is sent while it may be undone."""

from collections.abc import Iterator

from ...run.journal import events as ev

Values = dict[str, float]

# A user's script may never report a checkpoint, and its curves should not wait for ever.
_MOST_HELD_FOR_A_SCRIPT = 1000


class Curves:
    """Releases a step once a checkpoint on disk covers it.

    A rewind, or a damaged checkpoint, can still undo released steps. If they then come out the
    same, nothing is sent. If not, the curves go on as a new branch, under names of their own.
    """

    def __init__(self) -> None:
        self._held: dict[int, Values] = {}
        self._held_validation: dict[int, Values] = {}
        self._sent: dict[int, int] = {}
        """For each step, a hash of what would tell another course from this one."""
        self._last_validated = -1
        self._head = self._safe = 0
        self._branch = 1
        self._script = False

    def rows(self, event: ev.AnyEvent, step_figures: Values) -> Iterator[Values]:
        safe_before = min(self._safe, self._head)
        match event:
            case ev.Step():
                self._head, self._held[event.step] = event.step, step_figures
                if self._script and event.step - self._safe > 2 * _MOST_HELD_FOR_A_SCRIPT:
                    self._safe = event.step - _MOST_HELD_FOR_A_SCRIPT
                if min(self._safe, self._head) == safe_before:
                    return
            case ev.Evaluated():
                self._held_validation[event.step] = event.losses
            case ev.Started():
                self._script = bool(event.script)
            case ev.Restored():
                self._head = event.step
                self._safe = event.step if event.source == "disk" else min(self._safe, event.step)
            case ev.Rewound() | ev.Forked():
                self._head = self._safe = event.step
                for held in (self._held, self._held_validation):
                    for step in [step for step in held if step > event.step]:
                        del held[step]
            case ev.Incident(cause="numerics") if event.step is not None:
                self._head = min(self._head, event.step - 1)
            case ev.Saved():
                self._safe = max(self._safe, event.step)
            case ev.Ended() if event.state == "finished" or self._script:
                self._safe = self._head
            case _:
                return
        yield from self._release(min(self._safe, self._head))

    def _release(self, through: int) -> Iterator[Values]:
        for step in sorted(step for step in self._held if step <= through):
            figures = self._held.pop(step)
            schedule = hash(tuple(map(figures.get, ("loss", "lr", "tokens"))))
            if step in self._sent:
                if self._sent[step] == schedule:
                    continue
                self._branch_at(step)
            self._sent[step] = schedule
            yield self._row("train", step, figures)
        for step in sorted(step for step in self._held_validation if step <= through):
            losses = self._held_validation.pop(step)
            if step > self._last_validated:
                self._last_validated = step
                yield self._row("validation", step, losses)

    def _branch_at(self, step: int) -> None:
        self._branch += 1
        self._sent = {n: schedule for n, schedule in self._sent.items() if n < step}
        self._last_validated = min(self._last_validated, step - 1)

    def _row(self, section: str, step: int, values: Values) -> Values:
        suffix = f"_branch{self._branch}" if self._branch > 1 else ""
        named = {f"{section}/{name}{suffix}": value for name, value in values.items()}
        return {"train/step": step, **named}
