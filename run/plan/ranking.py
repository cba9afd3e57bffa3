"""The layouts that fit, fastest first, for the same model, batch and nodes."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from math import gcd

from ..layout import Layout
from ..settings import Settings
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
    settings: Settings
    layout: Layout
    fit: Fit
    step_seconds: float | None

    @property
    def overrides(self) -> list[str]:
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
    timed = []
    for variant in _variants(settings):
        layout = Layout.of(variant, variant.ranks)
        time = step_time(variant, layout, card)
        timed.append((time.total if time else None, variant, layout))
    # Ties, rounding aside, go to the first: the simplest, with the micro-batch as set.
    timed.sort(key=lambda entry: round(entry[0] or 0, 9))
    best: dict[tuple[int, int, int], Candidate] = {}
    for seconds, variant, layout in timed:
        split = (layout.tensor, layout.pipeline, layout.context)
        if len(best) == count:
            break
        if split not in best and fits(variant, card) and not broken_rules(variant):
            best[split] = Candidate(variant, layout, fit(variant, card), seconds)
    return list(best.values())


def _variants(settings: Settings) -> Iterator[Settings]:
    model, train, ranks = settings.model, settings.train, settings.ranks
    contexts = sorted({*_CONTEXTS, settings.parallel.context})
    micro_batches = list(dict.fromkeys([train.micro_batch, *_MICRO_BATCHES]))
    if train.mask_documents and train.kernels != "torch" and train.device != "cpu":
        contexts = micro_batches = [1]  # all that Transformer Engine takes
    trains = [
        train.model_copy(update={"recompute": recompute, "micro_batch": micro_batch})
        for recompute, micro_batch in product(_RECOMPUTE, micro_batches)
    ]
    tensors, pipelines = _divisors(gcd(model.kv_heads, ranks)), _divisors(gcd(model.layers, ranks))
    for context, pipeline, tensor in product(contexts, pipelines, tensors):
        replicas, left_over = divmod(ranks, tensor * pipeline * context)
        if left_over:
            continue
        layers = model.layers // pipeline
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
