"""A run's length in tokens and the ramp of its batch, and the steps that they come to."""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from itertools import pairwise
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field

from .fields import Positive, Section

_POWERS = {"K": 3, "M": 6, "B": 9, "G": 9, "T": 12}


def _spelled_out(value: Any) -> Any:
    if isinstance(value, str) and (short := re.fullmatch(r"(\d{1,18}\.?\d*) ?([KMBGT])", value)):
        return Decimal(short[1]).scaleb(_POWERS[short[2]])
    if isinstance(value, bool) or (isinstance(value, str) and not value.isdecimal()):
        raise ValueError("should be a number of tokens, such as 15e12, 15T, 250B or 252M")
    return value


TokenCount = Annotated[int, Field(ge=1, le=10**18), BeforeValidator(_spelled_out)]


class RampStage(Section):
    """A smaller batch for the early part of a run."""

    global_batch: Positive
    """Sequences per step in this stage."""
    until_tokens: TokenCount
    """The stage ends with the step in which the run reaches this many tokens."""


def _check_order(stages: tuple[RampStage, ...]) -> tuple[RampStage, ...]:
    if any(one.until_tokens >= other.until_tokens for one, other in pairwise(stages)):
        raise ValueError("should have a larger until_tokens in each stage than in the one before")
    return stages


BatchRamp = Annotated[tuple[RampStage, ...], AfterValidator(_check_order)]


class BatchSize(NamedTuple):
    """The global batch of a range of steps."""

    first_step: int
    last_step: int
    sequences: int

    @property
    def steps(self) -> int:
        return self.last_step + 1 - self.first_step


def batch_sizes(
    ramp: Sequence[RampStage],
    global_batch: int,
    seq_len: int,
    *,
    steps: int,
    tokens: int | None,
    first_step: int = 1,
    tokens_before: int = 0,
) -> list[BatchSize]:
    """Gives the batches from `first_step` to the run's end, which is at `tokens` or else `steps`.

    If the run has ended by then, it gives one range with no steps.
    """
    sizes, step, done = [], first_step, tokens_before
    stages = [(stage.global_batch, stage.until_tokens) for stage in ramp]
    for batch, until in [*stages, (global_batch, None)]:
        per_step = batch * seq_len
        count = -((done - tokens) // per_step) if tokens else steps + 1 - step
        if until:
            count = min(count, -((done - until) // per_step))
        if count > 0:
            sizes.append(BatchSize(step, step + count - 1, batch))
            step, done = step + count, done + count * per_step
    return sizes or [BatchSize(step, step - 1, global_batch)]


def superseded(changes: Mapping[str, Any], prefix: str = "") -> set[str]:
    """Gives the key that these changes displace: a length is in `steps` or in `tokens`.

    So whichever was given last holds, as for any other setting.
    """
    both = {f"{prefix}steps", f"{prefix}tokens"}
    given = {key for key in both if changes.get(key) is not None}
    return both - given if given else set()
