import math
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from outlast.run.errors import UserError
from outlast.train.metrics import Metrics
from outlast.train.step import StepCost, StepFlags, all_reduce_step

RANKS = [
    (1.0, StepFlags(), StepCost(0.5, 0.0, 3 * 2**30)),
    (2.0, StepFlags(stop=True), StepCost(0.0, 2.0, 70 * 2**30)),
    (4.0, StepFlags(), StepCost(0.25, 1.0, 2**30)),
]
COMBINE = {"mean": lambda values: sum(values) / len(values), "sum": sum, "max": max, "min": min}


@pytest.fixture
def step(monkeypatch):
    """Makes a step on a thread for each rank. It takes what each is to record."""
    store, own, sent = dist.HashStore(), threading.local(), [None] * len(RANKS)
    metrics = [Metrics(store, 8, torch.device("cpu")) for _ in RANKS]
    barrier = threading.Barrier(len(RANKS))

    def all_reduce(tensor):
        own.collectives += 1
        sent[own.rank] = tensor.clone()
        barrier.wait()
        tensor.copy_(sum(sent))

    def as_rank(rank, records):
        own.rank, own.collectives = rank, 0
        loss, flags, cost = RANKS[rank]
        try:
            for record in records:
                metrics[rank].record(*record)
            result = all_reduce_step(torch.tensor(loss).double(), flags, cost, metrics[rank])
        except UserError as error:
            barrier.abort()
            return error
        except threading.BrokenBarrierError:
            return None
        assert own.collectives == 1
        return result

    def step(*records):
        with ThreadPoolExecutor(len(RANKS)) as threads:
            results = list(threads.map(as_rank, range(len(RANKS)), records))
        for error in filter(lambda each: isinstance(each, UserError), results):
            raise error
        assert len(set(map(repr, results))) == 1, "every rank has the same result"
        return results[0]

    monkeypatch.setattr(dist, "get_world_size", lambda: len(RANKS))
    monkeypatch.setattr(dist, "get_rank", lambda: own.rank)
    monkeypatch.setattr(dist, "all_reduce", all_reduce)
    return step


def test_one_sum_gives_every_rank_the_worst_of_each_figure(step):
    assert step([], [], []) == (7.0, StepFlags(stop=True), StepCost(0.5, 2.0, 70 * 2**30), {})


@pytest.mark.parametrize("seed", range(3))
def test_ranks_may_record_any_names_in_any_order_on_any_steps(step, seed):
    chance = random.Random(seed)
    names = {f"{reduce} {n}": reduce for reduce in COMBINE for n in range(2)}
    for _ in range(20):
        records, given = [[] for _ in RANKS], {}
        for _ in range(chance.randrange(12)):
            name = chance.choice(list(names))
            values = [chance.randint(-9, 5) for _ in range(chance.randint(1, 3))]
            kind = chance.choice([torch.bfloat16, torch.int64, torch.float32])
            value = torch.tensor(values, dtype=kind) if values[1:] else values[0]
            chance.choice(records).append((name, value, names[name]))
            given.setdefault(name, []).extend(values)
        expected = {name: COMBINE[names[name]](values) for name, values in given.items()}
        assert step(*records) == (*step([], [], [])[:3], expected)


def test_a_nan_spoils_only_its_own_metric_and_step(step):
    spoilt = [("a", math.nan, "max"), ("a", 1.0, "max"), ("b", torch.tensor(math.nan), "mean")]
    loss, _, cost, metrics = step(spoilt, [("a", 2.0, "max"), ("c", 3.0, "min")], [])
    assert (loss, cost.save_seconds, metrics["c"]) == (7.0, 2.0, 3.0)
    assert math.isnan(metrics["a"]) and math.isnan(metrics["b"])
    assert step([("a", 1.0, "max")], [("b", torch.ones(0), "mean")], [])[3] == {"a": 1.0}


@pytest.mark.parametrize(
    ("first", "second", "problem"),
    [
        ([("a", 1, "sum")], [("a", 1, "max")], "'a' is recorded both as"),
        ([("a", 1, "median")], [], "should be mean, sum, max or min"),
        ([("a", "1", "sum")], [], "a number or a tensor, not a str"),
        ([("a\n", 1, "sum")], [], "printable text"),
        ([(str(n), 1, "sum") for n in range(8)], [("a", 1, "sum")], "more than the 8 allowed"),
    ],
)
def test_a_bad_metric_is_refused(step, first, second, problem):
    with pytest.raises(UserError, match=problem):
        step(first, second, [])


def test_a_mask_leaves_padding_out(step):
    values, mask = torch.tensor([[1.0, math.nan], [-99, 5]]), torch.tensor([[1, 0], [0, 1]]) > 0
    masked = [(reduce, values, reduce, mask) for reduce in COMBINE]
    metrics = step(masked, [("mean", torch.tensor(6.0), "mean", mask)], [])[3]
    assert metrics == {"mean": 4, "sum": 6, "max": 5, "min": 1}
