"""Each step's settings and samples, as a function of the first settings and the journal's edits.

Nothing here depends on what has been run, so a recovery meets each change at the same step.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from ..journal.events import Changed, Skipped
from ..journal.state import RunState
from ..settings import Settings
from ..settings.length import superseded
from .learning_rate import learning_rate
from .values import CHANGEABLE, CONTEXT, context_of, dotted, with_values


@dataclass(frozen=True)
class Span:
    """A range of steps that share their settings. It lasts until the next span begins."""

    first_step: int
    settings: Settings
    """They have its steps' batch in place of a ramp, and the step at which the run would end."""
    trained_before: int
    """The samples that were trained on before it, not counting skipped ones."""
    tokens_before: int
    given: Settings
    """The settings as the user has given and changed them."""
    dropped: frozenset[str]
    """The identities of the shards that are no longer read."""


class TrainingSchedule:
    """Gives the settings and the samples of any step.

    A run reads one endless stream of samples, in order. A `Changed` edit begins a span with other
    settings, as does each stage of the batch's ramp. A `Skipped` edit leaves a gap in the stream.

    A fork's `base` has the sequence length, RoPE and batch that it trains with. An edit at step 1
    gives the source's steps theirs, so ask `at` about the past.
    """

    def __init__(self, base: Settings, edits: Sequence[Changed | Skipped] = ()) -> None:
        self.base = base
        self.edits = list(edits)
        self.spans = self._first_spans = _spans_from(1, base, 0, 0, frozenset())
        self._skipped: list[range] = []
        values: dict[int, dict[str, Any]] = {}
        dropped: dict[int, list[str]] = {}
        # In the journal's order, since a skip means the samples that its steps had at the time.
        for edit in edits:
            if isinstance(edit, Skipped):
                self._skip(edit)
            else:
                # Setting a key back to the value that it had before this step cancels the change.
                held = dotted(self.given_at(edit.step - 1) if edit.step > 1 else base)
                merged = values.get(edit.step, {}) | edit.values
                for key in superseded(edit.values, "train."):
                    merged.pop(key, None)
                values[edit.step] = {
                    key: value
                    for key, value in merged.items()
                    if key not in held or held[key] != value
                }
                dropped[edit.step] = [*dropped.get(edit.step, []), *edit.dropped]
                self._lay_out(values, dropped)

    @classmethod
    def of(cls, settings: Settings, state: RunState) -> "TrainingSchedule":
        return cls(settings, state.edits)

    def edited(self, edit: Changed | Skipped) -> "TrainingSchedule":
        """Gives the schedule with one more edit. This one stays as it is."""
        return TrainingSchedule(self.base, [*self.edits, edit])

    @property
    def last_step(self) -> int:
        return self.spans[-1].settings.train.steps

    def at(self, step: int) -> Settings:
        """Gives the settings that hold at this step."""
        return self._span(step).settings

    def given_at(self, step: int) -> Settings:
        """Gives the settings that a change at this step would start from."""
        return self._span(step).given

    def dropped_at(self, step: int) -> frozenset[str]:
        return self._span(step).dropped

    def learning_rate(self, step: int) -> float:
        return learning_rate(self.at(step), step, self.tokens)

    @property
    def step_tokens(self) -> list[tuple[int, int]]:
        """The tokens per step, each with the step from which it holds."""
        by_size = groupby(self.spans, lambda span: span.settings.tokens_per_step)
        return [(next(spans).first_step, tokens) for tokens, spans in by_size]

    def changes_at(self, step: int) -> bool:
        return step > 1 and self._span(step).first_step == step

    def trained(self, steps: int) -> int:
        """Counts the samples in the first `steps` steps."""
        span = self._span(steps + 1)
        return (
            span.trained_before + (steps + 1 - span.first_step) * span.settings.train.global_batch
        )

    def tokens(self, steps: int) -> int:
        """Counts the tokens in the first `steps` steps."""
        span = self._span(steps + 1)
        samples = self.trained(steps) - span.trained_before
        return span.tokens_before + samples * span.settings.train.seq_len

    def samples(self, step: int) -> list[int]:
        """Gives the positions of the step's batch in the run's stream of samples."""
        return list(map(self._in_stream, range(self.trained(step - 1), self.trained(step))))

    def position(self, steps: int) -> int:
        """Gives how far the first `steps` steps read the stream, skipped samples included."""
        return self._in_stream(self.trained(steps) - 1) + 1

    @property
    def blends(self) -> list[Span]:
        """The spans with which another blend of sources, sequence length or RoPE begins.

        One also begins where a shard is dropped.
        """
        return [
            next(spans)
            for _, spans in groupby(
                self.spans,
                lambda span: (span.settings.data.paths, context_of(span.settings), span.dropped),
            )
        ]

    def _span(self, step: int) -> Span:
        following = bisect_right(self.spans, max(step, 1), key=lambda span: span.first_step)
        return self.spans[following - 1]

    def _lay_out(self, values: dict[int, dict[str, Any]], dropped: dict[int, list[str]]) -> None:
        """Rebuilds the spans from the values that change, and the shards that go, at each step."""
        self.spans = self._first_spans
        for step in sorted(values):
            if step > self.last_step + 1:  # the run has been cut short before it
                break
            before = self._span(step)
            given = with_values(before.given, values[step], (*CHANGEABLE, *CONTEXT))
            gone = before.dropped.union(dropped[step])
            if (given, gone) != (before.given, before.dropped):
                later = _spans_from(
                    step, given, self.trained(step - 1), self.tokens(step - 1), gone
                )
                self.spans = [*(each for each in self.spans if each.first_step < step), *later]

    def _skip(self, skipped: Skipped) -> None:
        start = self._in_stream(self.trained(skipped.first_step - 1))
        stop = self.position(skipped.last_step)
        others = [gap for gap in self._skipped if not start <= gap.start < stop]
        self._skipped = sorted([*others, range(start, stop)], key=lambda gap: gap.start)

    def _in_stream(self, number: int) -> int:
        """Gives the stream position of the sample that is trained on after `number` others."""
        for gap in self._skipped:
            if gap.start <= number:
                number += len(gap)
        return number


def _spans_from(
    step: int, given: Settings, trained: int, tokens: int, dropped: frozenset[str]
) -> list[Span]:
    """Gives a span for each batch that these settings have from this step on."""
    train = given.train
    if not (train.tokens or train.batch_ramp):
        return [Span(step, given, trained, tokens, given, dropped)]
    spans, sizes = [], train.batch_sizes(step, tokens)
    for size in sizes:
        own = {"global_batch": size.sequences, "batch_ramp": (), "steps": sizes[-1].last_step}
        settings = given.model_copy(update={"train": train.model_copy(update=own)})
        spans.append(Span(size.first_step, settings, trained, tokens, given, dropped))
        trained += size.steps * size.sequences
        tokens += size.steps * settings.tokens_per_step
    return spans
