"""The loss on a held-out set, as both the training loop and `outlast eval` measure it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch.distributed as dist
from torch import Tensor

from ..run.link.messages import Phase
from .data.batches import Batches, MicroBatch
from .data.held_out import PADDING, HeldOutReader


def held_out_loss(
    reader: HeldOutReader,
    batches: Batches,
    batch_size: int,
    summed_loss: Callable[[Sequence[MicroBatch]], Tensor],
    enter: Callable[[Phase], None] = lambda _: None,
) -> float:
    """Gives the mean loss per token. Every rank calls it, and gets the same result.

    `summed_loss` gives this rank's share of a batch's loss. `enter` hears of every batch, so that
    the watchdog sees progress however large the set is.
    """
    total = 0.0
    for first in range(0, reader.sequences, batch_size):
        enter("data")
        samples = range(first, min(first + batch_size, reader.sequences))
        batch = [_without_padding(micro) for micro in batches.any_samples(reader.sample, samples)]
        enter("evaluating")
        loss = summed_loss(batch)
        dist.all_reduce(loss)
        total += loss.item()
    return total / reader.tokens


def _without_padding(micro: MicroBatch) -> MicroBatch:
    """Gives padding no weight. It comes last, so causal attention hides it from all the text."""
    return replace(
        micro,
        tokens=micro.tokens.clamp(min=0),
        labels=micro.labels.clamp(min=0),
        weights=micro.weights * (micro.labels != PADDING).t(),
    )
