import random

import pytest
import torch

from outlast.train.script.replicas import ReplicaFinder, share_out


@pytest.mark.parametrize("seed", range(20))
def test_every_row_has_one_owner_and_none_has_much_more_than_its_part(seed):
    draw = random.Random(seed)
    members = draw.choice([1, 2, 3, 8, 1000])
    shapes = [(draw.randint(1, 300), draw.randint(1, 40)) for _ in range(draw.randint(1, 12))]
    tensors = {str(index): torch.zeros(shape) for index, shape in enumerate(shapes)}
    shares, elements = list(share_out(tensors, members)), [0] * members
    for name, member, rows in shares:
        elements[member] += tensors[name][rows].add_(1).numel()
    assert all(each.eq(1).all() for each in tensors.values())
    assert max(elements) <= sum(elements) / members + 40
    assert len({share[:2] for share in shares}) == len(shares) < members + len(tensors)


class Other:
    """A second rank, which is first asked what it would say."""

    def __init__(self, tensors):
        self.said = []
        ReplicaFinder().find(tensors, self)
        self.number, self.digests = self.said

    def all_have(self, number):
        self.said.append(number)
        return number == getattr(self, "number", None)

    def gather(self, mine):
        self.said.append(mine)
        return [mine, getattr(self, "digests", mine)]


def replicas(mine, theirs):
    return ReplicaFinder().find(mine, Other(theirs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("here", "there"), [(5, 6), (5, 5 + 1024), (5000, 5001)])
def test_tensors_that_differ_only_in_where_a_value_lies_are_no_replicas(dtype, here, there):
    def state(at):
        marked = torch.zeros(5010, dtype=dtype).index_fill_(0, torch.tensor(at), 1)
        return {"marked": marked, "same": torch.ones(64, 64).t()}

    assert replicas(state(here), state(there)) == ["same"]


def test_replicas_that_drift_apart_and_a_tensor_of_one_rank_alone_are_kept_by_each():
    weight = torch.arange(4096.0)
    mine = {"drifts": weight, "same": weight, "only here": weight}
    assert replicas(mine, {"drifts": weight + 1, "same": weight}) == ["same"]
