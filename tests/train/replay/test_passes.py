"""What a check computes, in one CPU rank."""

from support.one_rank import one_rank, text  # isort: skip

import gc
import itertools

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state

from outlast.run.settings.schema import Fault
from outlast.train.callbacks.corrupt import corrupt_device
from outlast.train.model.torch_layers import Attention
from outlast.train.replay.fingerprint import Fingerprint
from outlast.train.replay.isolation import without_traffic
from outlast.train.replay.passes import Replayer
from outlast.train.replay.questions import loaded_kernels


def fingerprint(*tensors):
    taken = Fingerprint()
    for tensor in tensors:
        taken.add(tensor)
    return taken.value()


def test_a_fingerprint_sees_each_bit_and_each_pair_of_them():
    data = torch.randint(256, (11,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    flips = [(), *((bit,) for bit in range(88)), *itertools.combinations(range(88), 2)]
    seen = set()
    for bits in flips:
        flipped = data.clone()
        for bit in bits:
            flipped[bit // 8] ^= 1 << bit % 8
        seen.add(fingerprint(flipped))
    assert len(seen) == len(flips)


def test_a_fingerprint_sees_order_and_signs_but_not_where_a_tensor_lies():
    data = torch.randn(2**23 + 2**18 + 3, generator=torch.Generator().manual_seed(0))
    rows, words, low_bit = data.clone(), data.clone(), data.clone()
    rows[: 2**18] = data[: 2**18].roll(2**17)
    words[:4] = data[:4].roll(2)
    low_bit.view(torch.int32)[2**23 + 5] ^= 1
    assert len(set(map(fingerprint, [data, rows, words, low_bit, -data]))) == 5
    assert fingerprint(data[:8], data[8:16]) != fingerprint(data[8:16], data[:8])
    assert fingerprint(data[1:9]) == fingerprint(data[1:9].clone())


def answers(replayer, batch):
    return replayer.real_weights(batch[0]), replayer.fixed_weights(batch[0])


@pytest.fixture
def hooks_of_all_modules():
    yield
    torch.nn.modules.module._global_forward_hooks.clear()


@pytest.mark.parametrize("error", ["bit", "small"])
@pytest.mark.parametrize(
    "options",
    [
        "train.precision=fp32",
        "train.precision=bf16 train.recompute=full model.tied_embeddings=true",
    ],
)
def test_answers_repeat_and_only_a_fault_changes_the_fixed_one(
    options, error, hooks_of_all_modules
):
    with one_rank(*options.split()) as rank:
        trainer, batch = rank.trainer, rank.batches.any_samples(text, range(16))
        replayer, users_hook = Replayer(trainer), []
        trainer.chunks[0].decoder.layers[0].register_forward_hook(lambda *_: users_hook.append(1))
        generators = rank.state.rng()
        real, fixed = answers(replayer, batch)
        assert answers(replayer, batch) == (real, fixed)
        assert not users_hook
        assert all(torch.equal(state, generators[name]) for name, state in rank.state.rng().items())

        trainer.compute_gradients(batch)
        trainer.update(0.01)
        later = answers(replayer, batch)
        assert later[0] != real and later[1] == fixed
        corrupt_device(Fault(kind="corrupt", step=1, rank=0, error=error), trainer, ("node0", 0))
        assert not set(answers(replayer, batch)) & set(later)


@pytest.mark.parametrize("recompute", ["none", "selective"])
def test_what_a_gpu_adds_in_no_fixed_order_is_left_out(recompute, monkeypatch):
    """Noise stands in for the atomics of attention's and the embedding's backward passes."""
    dice = torch.Generator()

    def noisy(tensor):
        tensor = tensor.clone()
        if tensor.requires_grad:
            tensor.register_hook(lambda own: own * (1 + torch.rand((), generator=dice) / 1000))
        return tensor

    attend, embed = Attention.forward, torch.nn.functional.embedding
    monkeypatch.setattr(
        Attention, "forward", lambda self, *q, **k: attend(self, *map(noisy, q[:3]), *q[3:], **k)
    )
    monkeypatch.setattr(torch.nn.functional, "embedding", lambda at, own: embed(at, noisy(own)))
    with one_rank(f"train.recompute={recompute}") as rank:
        replayer, batch = Replayer(rank.trainer), rank.batches.any_samples(text, range(16))
        assert not set(answers(replayer, batch)) & set(answers(replayer, batch))
        replayer.is_whole = False
        assert answers(replayer, batch) == answers(replayer, batch)


def test_attentions_gradients_are_not_observed_on_their_way_to_other_context_ranks():
    with one_rank():
        context = parallel_state.get_context_parallel_group()
        tensor, seen = parallel_state.get_tensor_model_parallel_group(), []
        with without_traffic(seen.append):
            for value, group in enumerate((context, tensor)):
                dist.reduce_scatter_tensor(torch.empty(1), torch.tensor([value / 1]), group=group)
        assert list(map(float, seen)) == [1]


def test_checks_leave_no_tensor_for_the_garbage_collector_which_training_turns_off():
    def tensors():
        return sum(issubclass(type(each), torch.Tensor) for each in gc.get_objects())

    with one_rank("train.recompute=selective") as rank:
        replayer, batch = Replayer(rank.trainer), rank.batches.any_samples(text, range(16))
        replayer.is_whole = False
        answers(replayer, batch)
        gc.collect()
        gc.disable()
        try:
            before = tensors()
            answers(replayer, batch)
            assert tensors() == before
        finally:
            gc.enable()


def test_another_build_of_cublas_is_told_apart_wherever_it_is_loaded():
    def mapped(start, size, folder):
        return loaded_kernels(
            f"{start:x}-{start + size:x} r-xp 00000000 08:01 7   {folder}/libcublasLt.so.13\n"
            f"{start + size:x}-{2 * start:x} r-xp 00000000 08:01 8   {folder}/libc.so.6\n"
        )

    assert mapped(2**40, 4096, "/usr/lib") == mapped(2**41, 4096, "/my venv/lib")
    assert mapped(2**40, 4096, "/usr/lib") != mapped(2**40, 8192, "/usr/lib")
