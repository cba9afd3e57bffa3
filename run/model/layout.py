"""How a number of ranks shares the model and the batch."""

import math
from dataclasses import dataclass, replace
from functools import cache

from ..settings import Settings


@dataclass(frozen=True)
class Layout:
    """The size of each kind of parallelism, for a given number of ranks."""

    tensor: int
    pipeline: int
    context: int
    virtual_stages: int
    data: int
    micro_batches: int
    """Per replica and step. After a shrink, the last ones may be padding with no weight."""

    @classmethod
    def of(cls, settings: Settings, ranks: int) -> "Layout":
        """Gives the layout on this many ranks. Data parallelism takes those that are left over."""
        parallel, train = settings.parallel, settings.train
        sizes = parallel.tensor, parallel.pipeline, parallel.context, parallel.virtual_stages
        layout = cls(*sizes, data=ranks // parallel.replica_ranks, micro_batches=1)
        return layout.for_batch(train.global_batch, train.micro_batch)

    def for_batch(self, samples: int, micro_batch: int) -> "Layout":
        """Gives the same layout, with enough micro-batches for a global batch of `samples`."""
        return replace(self, micro_batches=math.ceil(samples / (self.data * micro_batch)))

    @property
    def ranks(self) -> int:
        return self.tensor * self.pipeline * self.context * self.data

    @property
    def interleave_group(self) -> int:
        """How many micro-batches pass through one virtual stage in a row.

        It is the smallest number that Megatron accepts, which refuses a last group that is shorter
        than the pipeline.
        """
        for group in range(self.pipeline, self.micro_batches):
            if not 0 < self.micro_batches % group < self.pipeline:
                return group
        return max(self.micro_batches, self.pipeline)

    def chunk_layers(self, layers: int) -> tuple[int, ...]:
        """Gives the layers of each model chunk, in order. The stages take chunks round-robin."""
        return _split(layers, self.pipeline, self.virtual_stages)

    def stage_chunks(self, layers: int, stage: int) -> tuple[int, ...]:
        """Gives the layers of each of one stage's chunks."""
        return self.chunk_layers(layers)[stage :: self.pipeline]

    def __str__(self) -> str:
        sizes = {"TP": self.tensor, "PP": self.pipeline, "CP": self.context}
        parts = [f"{name} {size}" for name, size in sizes.items() if size > 1]
        if self.virtual_stages > 1:
            parts.append(f"{self.virtual_stages} virtual stages")
        return ", ".join([*parts, f"DP {self.data}"])


def slowdown(settings: Settings, ranks: int, samples: int | None = None) -> float:
    """Estimates how many times longer a step takes on these ranks than at full size.

    A shrunken run keeps its batch, so each replica has more micro-batches. `samples` is the batch,
    if a change has replaced that of the settings.
    """
    train = settings.train
    shrunken, full = (
        Layout.of(settings, size).for_batch(samples or train.global_batch, train.micro_batch)
        for size in (ranks, settings.ranks)
    )
    return shrunken.micro_batches / full.micro_batches


@cache
def _split(layers: int, pipeline: int, virtual_stages: int) -> tuple[int, ...]:
    """Divides the layers so that chunks differ by one layer at most, and so do stages.

    The last chunk is the first to be shortened, as it also computes the output layer. Then come the
    earliest ones, whose stages have the embedding and the most activations in flight.
    """
    count = pipeline * virtual_stages
    longest = math.ceil(layers / count)
    chunks = [longest] * count
    for number in range(longest * count - layers):
        # Each round shortens one chunk of every stage, beginning with the last stage.
        rounds_done, place = divmod(number, pipeline)
        if place == 0:
            chunks[-1 - rounds_done * pipeline] -= 1
        else:
            chunks[rounds_done * pipeline + place - 1] -= 1
    return tuple(chunks)
