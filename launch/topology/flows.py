"""Estimates the bytes per step between each two nodes, by their positions in rank order."""

from collections import Counter
from collections.abc import Iterator

from ...run.model.layout import Layout
from ...run.plan.stage import Stage, stages
from ...run.plan.traffic import Kind, bytes_sent
from ...run.settings import Settings

Flows = Counter[tuple[int, int]]
"""Bytes in both directions together, by pair of positions with the lower first."""


def node_flows(settings: Settings, count: int) -> dict[Kind, Flows]:
    """Gives the flows between `count` nodes for each kind of parallelism.

    Collectives are taken to be rings in rank order, so a rank sends only to the next of each group.
    """
    per_node = settings.cluster.ranks_per_node
    layout = Layout.of(settings, count * per_node)
    per_stage = layout.ranks // layout.pipeline
    flows: dict[Kind, Flows] = {}
    for stage in stages(settings, layout):
        for kind, stride, span, sent in _sends(stage):
            between = flows.setdefault(kind, Counter())
            for rank in range(stage.index * per_stage, (stage.index + 1) * per_stage):
                peer = rank - rank % span + (rank + stride) % span
                here, there = rank // per_node, peer // per_node
                if here != there and sent:
                    between[min(here, there), max(here, there)] += sent
    return flows


def _sends(stage: Stage) -> Iterator[tuple[Kind, int, int, int]]:
    """Yields what each of a stage's ranks sends, as (kind, stride, span, bytes).

    The receiver is `stride` ranks further on, wrapping within `span` ranks.
    """
    layout = stage.layout
    sent = bytes_sent(stage)
    per_stage = layout.ranks // layout.pipeline
    rings: dict[Kind, tuple[int, int]] = {
        "tensor": (1, layout.tensor),
        "context": (layout.tensor, layout.tensor * layout.context),
        "data": (layout.tensor, per_stage),
    }
    for kind, (stride, span) in rings.items():
        if kind in sent:
            yield kind, stride, span, sent[kind]
    if layout.pipeline > 1:
        # Each virtual stage sends once each way, but for the model's two ends. What remains
        # is a tied weight's gradient, which goes round to the other end.
        once = layout.micro_batches * stage.residual_bytes
        inward = layout.virtual_stages * once
        onward = sent["pipeline"] - inward if stage.last else inward
        yield "pipeline", per_stage, layout.ranks, onward
        yield "pipeline", -per_stage, layout.ranks, sent["pipeline"] - onward
