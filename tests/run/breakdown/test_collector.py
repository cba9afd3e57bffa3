"""Which steps are measured, and how the ranks' times become the journal's summaries."""

import msgspec
import numpy as np
import pytest

from outlast.run.breakdown.collector import BreakdownCollector
from outlast.run.breakdown.sampling import is_measured, period
from outlast.run.breakdown.summary import MeasuredStep, groups, summarize
from outlast.run.journal import events as ev
from outlast.run.journal.parts import PARTS
from outlast.run.link.messages import StepParts
from outlast.run.model.layout import Layout

PAIR = Layout(tensor=1, pipeline=1, context=1, virtual_stages=1, data=2, micro_batches=4)
ALL = Layout(tensor=2, pipeline=2, context=2, virtual_stages=1, data=2, micro_batches=4)
FLEET = Layout(tensor=4, pipeline=8, context=1, virtual_stages=2, data=512, micro_batches=16)


def collecting(layout=PAIR):
    written = []
    return BreakdownCollector(1, lambda: layout, written.append), written


def tell(collector, step, ranks=(0, 1), seconds=1.0, tokens=10):
    for rank in ranks:
        parts = tuple(seconds if part == "forward" else 0.0 for part in PARTS)
        collector.hear(rank, StepParts(step, seconds, parts, tokens))


def test_groups_follow_megatrons_order_of_ranks():
    assert groups(ALL, "tensor_parallel")[:2].tolist() == [[0, 1], [2, 3]]
    assert groups(ALL, "context_parallel")[:3].tolist() == [[0, 2], [1, 3], [4, 6]]
    assert groups(ALL, "data_parallel")[1:3].tolist() == [[1, 3, 5, 7], [8, 10, 12, 14]]
    assert groups(ALL, "pipeline_parallel")[:2].tolist() == [[0, 8], [1, 9]]


def test_a_rank_is_compared_within_its_stage_and_a_group_by_its_shortest_wait():
    parts = np.zeros((16, len(PARTS)), np.float32)
    forward, waits = (parts[:, PARTS.index(name)] for name in ("forward", "tensor_parallel"))
    forward[:8], forward[8:], waits[:] = 1, 5, 0.25
    forward[2], waits[3] = 3, 2.25  # rank 3 only waits for its slow partner
    waits[12:14] = 1, 1.25  # these two have a slow link
    event = summarize(1, ALL, [MeasuredStep(7, 6.0, parts)])
    assert event.slowest["forward"] == ev.Slowest(2, 3, 1)
    assert event.slowest["tensor_parallel"] == ev.Slowest(13, 1.25, 0.25)
    assert event.transfer == {"tensor_parallel": 1}
    assert (event.stages["forward"], event.slowest_stage) == ([1.25, 5], 1)


@pytest.mark.parametrize(
    ("other", "slow", "named"),
    [
        ("data_parallel", [9, 11, 13, 15], 13),
        ("context_parallel", [12, 14], 12),
        ("pipeline_parallel", [5, 13], 13),
        ("data_parallel", [13], None),  # it only waits for a late member
        ("data_parallel", [1, 3, 5, 7], None),  # another fault, elsewhere
        ("data_parallel", slice(8, 16), None),
    ],
)
def test_a_slow_link_is_the_ranks_in_which_two_slow_groups_meet(other, slow, named):
    parts = np.full((16, len(PARTS)), 0.25, np.float32)
    parts[12:14, PARTS.index("tensor_parallel")] = 2
    parts[slow, PARTS.index(other)] = 1
    event = summarize(1, ALL, [MeasuredStep(7, 6.0, parts)])
    assert event.slow_links.get("tensor_parallel") == named


def test_only_steps_that_every_rank_has_told_of_count():
    collector, written = collecting()
    tell(collector, 2, ranks=[0])
    tell(collector, 3, ranks=[1])
    tell(collector, 4, ranks=[1], seconds=2)
    tell(collector, 3, ranks=[0])
    collector.ignore_through(4)  # the job was suspended
    tell(collector, 4, seconds=3600)
    collector.flush()
    collector.flush()
    assert [step.step for step in collector.recent] == [3]
    assert [(each.step, each.steps, each.seconds) for each in written] == [(3, 1, 1)]


def test_steps_with_different_batches_are_not_mixed():
    collector, written = collecting()
    for step, tokens in enumerate([10, 10, 20], 2):
        tell(collector, step, tokens=tokens)
    collector.flush()
    assert [(each.steps, each.tokens) for each in written] == [(2, 10), (1, 20)]


def test_summaries_come_soon_and_then_every_five_minutes():
    collector, written = collecting()
    for step in range(1, 3600):
        tell(collector, step)
    assert [each.steps for each in written] == [5, 10, 20, 40, 80, 160, *[300] * 10]


def test_a_summary_of_16384_ranks_is_a_short_line():
    parts = np.random.default_rng(0).random((FLEET.ranks, len(PARTS)), np.float32)
    line = msgspec.json.encode(summarize(1, FLEET, [MeasuredStep(7, 6.0, parts)]))
    assert len(line) < 2000
    assert len(msgspec.json.decode(line, type=ev.AnyEvent).by_stage) == 8


@pytest.mark.parametrize("stages", [{"forward": [1, 2], "backward": [1]}, {"forward": []}])
def test_a_line_with_ragged_stages_is_damaged(stages):
    fields = {"event": "breakdown", "attempt": 1, "step": 2, "steps": 1, "seconds": 1}
    with pytest.raises(msgspec.ValidationError):
        msgspec.convert(fields | {"stages": stages}, ev.AnyEvent)


def test_larger_runs_measure_fewer_steps_but_always_their_second_and_third():
    assert period(PAIR, 4, "cpu") == 1
    assert 1 < period(ALL, 60, "cuda") < period(ALL, 60, "cuda", is_watched=False)
    assert period(FLEET, 64, "cuda") == 67
    assert [n for n in range(67, 300) if is_measured(n, 67, 67)] == [68, 69, 134, 201, 268]
