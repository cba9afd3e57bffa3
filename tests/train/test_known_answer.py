import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from outlast.train.burn_in import burn
from outlast.train.known_answer import factors, is_the_answer, matmul_is_exact

CPU = torch.device("cpu")


class FlipOneBit(TorchDispatchMode):
    """A faulty device: the lowest bit of one element of this operation's result is wrong."""

    def __init__(self, operation):
        super().__init__()
        self.operation = operation

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if function.overloadpacket is self.operation and result.numel() > 1:
            result.view(-1).view(torch.int16)[12_345] ^= 1
        return result


def test_it_is_exact_and_leaves_the_random_state_alone():
    state = torch.get_rng_state()
    assert matmul_is_exact("cpu")
    assert torch.equal(torch.get_rng_state(), state)


def test_one_flipped_bit_is_caught():
    assert matmul_is_exact(CPU)
    with FlipOneBit(torch.ops.aten.mm):
        assert not matmul_is_exact(CPU)


@pytest.mark.parametrize("piece", [1, 48, 128, 200])
def test_a_kernel_that_splits_the_sum_and_adds_in_bf16_is_still_exact(piece):
    left, right = factors(CPU, tiles=1, pairs=3)
    assert is_the_answer(sum(map(torch.mm, left.split(piece, 1), right.split(piece))))


@pytest.mark.parametrize(("operation", "test"), [("mm", "matmul"), ("copy_", "memory")])
def test_the_burn_in_names_the_test_that_a_flipped_bit_broke(operation, test, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert burn(CPU, 0).wrong == ()
        with FlipOneBit(getattr(torch.ops.aten, operation)):
            assert burn(CPU, 0).wrong == (test,)
    finally:
        dist.destroy_process_group()
