"""Finds the layouts that fit, fastest first, for the same model, batch and nodes."""

from collections.abc import Iterator
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import product
from math import ceil, gcd

from ..model.layout import Layout
from ..settings import Settings
from ..settings.kernels import broken_kernel_rules, expected_kernels
from ..settings.rules import broken_rules
from .cards import Card
from .fit import Fit, fit, fits
from .speed import step_time

_CONTEXTS = (1, 2, 4, 8)
_MICRO_BATCHES = (1, 2, 4, 8, 16)
_RECOMPUTE = ("none", "selective", "full")
# Each chunk ends in a transfer that the next must hide, which the step's estimate takes on trust.
MIN_CHUNK_LAYERS = 2


@dataclass(frozen=True)
class Candidate:
    """A layout that fits, with the settings that give it and its estimated step time."""

    settings: Settings
    layout: Layout
    fit: Fit
    step_seconds: float | None

    @property
    def overrides(self) -> list[str]:
        """The `key=value` arguments that select it."""
        layout, train = self.layout, self.settings.train
        return [
            f"parallel.tensor={layout.tensor}",
            f"parallel.pipeline={layout.pipeline}",
            f"parallel.virtual_stages={layout.virtual_stages}",
            f"parallel.context={layout.context}",
            f"train.micro_batch={train.micro_batch}",
            f"train.recompute={train.recompute}",
        ]


def rank_layouts(settings: Settings, card: Card, count: int) -> list[Candidate]:
    """Gives each split into tensor, pipeline and context ranks once, at its best."""
    queue: list[tuple[float, int, int, Settings, float | None]] = []

    def offer(number: int, variant: Settings) -> None:
        time = step_time(variant, Layout.of(variant, variant.ranks), card)
        seconds = time.total if time else None
        level = _RECOMPUTE.index(variant.train.recompute)
        # Ties, rounding aside, go to the first: the simplest, with the micro-batch as set.
        heappush(queue, (round(seconds or 0, 9), level, number, variant, seconds))

    for number, variant in enumerate(_variants(settings)):
        offer(number, variant)
    best: dict[tuple[int, int, int], Candidate] = {}
    while queue and len(best) < count:
        _, level, number, variant, seconds = heappop(queue)
        layout = Layout.of(variant, variant.ranks)
        if (split := (layout.tensor, layout.pipeline, layout.context)) in best:
            continue
        if fits(variant, card):
            if _is_allowed(variant):
                best[split] = Candidate(variant, layout, fit(variant, card), seconds)
        elif level + 1 < len(_RECOMPUTE):  # it only costs time, so it is tried only for room
            train = variant.train.model_copy(update={"recompute": _RECOMPUTE[level + 1]})
            offer(number, variant.model_copy(update={"train": train}))
    return list(best.values())


def _is_allowed(settings: Settings) -> bool:
    return not (broken_rules(settings) or broken_kernel_rules(settings, expected_kernels(settings)))


def _variants(settings: Settings) -> Iterator[Settings]:
    """Gives the settings of each layout and micro-batch that divide the ranks and the batch."""
    model, train, ranks = settings.model, settings.train, settings.ranks
    contexts = sorted({*_CONTEXTS, settings.parallel.context})
    micro_batches = list(dict.fromkeys([train.micro_batch, *_MICRO_BATCHES]))
    if train.mask_documents and expected_kernels(settings) == "transformer_engine":
        micro_batches = [1]  # all that Transformer Engine takes
    trains = [
        train.model_copy(update={"recompute": "none", "micro_batch": micro_batch})
        for micro_batch in micro_batches
    ]
    tensors = _divisors(gcd(model.kv_heads, ranks))
    pipelines = [size for size in range(1, model.layers + 1) if ranks % size == 0]
    for context, pipeline, tensor in product(contexts, pipelines, tensors):
        replicas, left_over = divmod(ranks, tensor * pipeline * context)
        if left_over:
            continue
        layers = ceil(model.layers / pipeline)  # of the longest stage
        for chunks in _divisors(layers if pipeline > 1 else 1):
            if chunks > 1 and layers // chunks < MIN_CHUNK_LAYERS:
                continue
            sizes = {"tensor": tensor, "pipeline": pipeline, "context": context}
            parallel = settings.parallel.model_copy(update=sizes | {"virtual_stages": chunks})
            for variant in trains:
                if train.global_batch % (replicas * variant.micro_batch) == 0:
                    yield settings.model_copy(update={"parallel": parallel, "train": variant})


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
