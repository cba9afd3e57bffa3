import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from outlast.train.script.ddp import Buckets


class OutOfOrder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(4))

    def forward(self, x):
        x = self.layers[0](self.layers[2](x))
        return self.layers[1](checkpoint(self.layers[3], x, use_reentrant=False)).sum()


def buckets_of_a_step(wrapper):
    """Makes a step, and gives the parameters of each bucket in which it was reduced."""
    names = {parameter: name for name, parameter in wrapper.named_parameters()}
    wrapper(torch.ones(16)).backward()
    wrapper.zero_grad()
    buckets = wrapper.reducer._get_zeros_like_grad_buckets()
    return [[names[each] for each in bucket.parameters()] for bucket in buckets]


@pytest.mark.parametrize("restart_after", [1, 2, 3])
@pytest.mark.parametrize(
    "option",
    ["broadcast_buffers", "static_graph", "find_unused_parameters", "gradient_as_bucket_view"],
)
def test_a_restarted_ddp_has_the_buckets_that_it_would_have_had(group, option, restart_after):
    def start():
        wrapper = DistributedDataParallel(OutOfOrder(), bucket_cap_mb=0.002, **{option: True})
        return wrapper, Buckets(wrapper, lambda: None)

    wrapper, recorded = start()
    expected = []
    for _ in range(5):
        expected.append(buckets_of_a_step(wrapper))
        recorded.end_step()
    assert (expected[0] == expected[-1]) == (option == "find_unused_parameters")

    wrapper, restarted = start()
    restarted.play_back(recorded.order, restart_after)
    assert all(each.grad is None for each in wrapper.parameters())
    assert [buckets_of_a_step(wrapper) for _ in range(restart_after, 5)] == expected[restart_after:]
