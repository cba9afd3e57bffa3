import torch
import torch.distributed as dist

from outlast.train.step import StepCost, StepFlags, all_reduce_step

RANKS = [
    (1.0, StepFlags(), StepCost(0.5, 0.0, 3 * 2**30)),
    (2.0, StepFlags(stop=True), StepCost(0.0, 2.0, 70 * 2**30)),
    (4.0, StepFlags(), StepCost(0.25, 1.0, 2**30)),
]


def test_one_sum_gives_every_rank_the_worst_of_each_figure(monkeypatch):
    def reduce_as(rank, all_reduce):
        monkeypatch.setattr(dist, "get_rank", lambda: rank)
        monkeypatch.setattr(dist, "all_reduce", all_reduce)
        loss, flags, cost = RANKS[rank]
        return all_reduce_step(torch.tensor(loss), flags, cost)

    monkeypatch.setattr(dist, "get_world_size", lambda: len(RANKS))
    sent = []
    for rank in range(len(RANKS)):
        reduce_as(rank, lambda tensor: sent.append(tensor.clone()))
    assert len(sent) == len(RANKS), "one collective for each rank"
    for rank in range(len(RANKS)):
        result = reduce_as(rank, lambda tensor: tensor.copy_(sum(sent)))
        assert result == (7.0, StepFlags(stop=True), StepCost(0.5, 2.0, 70 * 2**30))
