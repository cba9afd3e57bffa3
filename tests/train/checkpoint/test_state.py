"""All that the trainer keeps from step to step is in a snapshot, and comes back from it."""

from support.one_rank import one_rank, text  # isort: skip

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from outlast.run.checkpoint.folder import CheckpointFolder
from outlast.run.checkpoint.snapshot import Snapshot, seal
from outlast.run.checkpoint.stored import CheckpointReader
from outlast.run.errors import UserError
from outlast.train.checkpoint.attached import ModelBuffers
from outlast.train.checkpoint.capture import Capture
from outlast.train.checkpoint.state import ShardedState
from support.persistent import differing, persistent_tensors
from support.staging import OneSlot


class Keeper:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = {key: state[key] for key in self.state}


def count_passes(layer, *_):
    layer.passes += 1


@contextmanager
def started(tmp_path, *overrides, **tracked):
    """A rank whose model has a buffer that each forward pass changes."""
    with one_rank(f"run.dir={tmp_path}", *overrides) as rank:
        layer = rank.trainer.chunks[0].decoder.layers[1]
        layer.register_buffer("passes", torch.zeros((), dtype=torch.int64))
        layer.register_forward_hook(count_passes)
        rank.trainer.optimizer.chained_optimizers[0].optimizer.state.clear()
        rank.state = ShardedState(rank.trainer, rank.settings.model)
        rank.state.track(tracked)
        rank.batch = rank.batches.any_samples(text, range(4))
        rank.trainer.evaluate(rank.batch)  # as warming up does
        rank.slot = OneSlot(tmp_path / "slot", rank.state)
        rank.state.restore(None, rank.slot)
        assert layer.passes == 0
        yield rank


def step(rank):
    rank.trainer.compute_gradients(rank.batch)
    rank.trainer.update(0.01)
    for ddp_chunk in rank.trainer.ddp_chunks:
        ddp_chunk.start_param_sync(force_sync=True)


def committed(folder, *snapshots):
    checkpoints = CheckpointFolder(folder)
    for rank, content in enumerate(snapshots):
        seal(content)
        checkpoints.write_shard(1, 1, rank, content)
    checkpoints.commit(1, 1)
    return CheckpointReader(checkpoints.open(1), checkpoints.open(1).verify())


@pytest.mark.parametrize(
    "overrides",
    [["model.tied_embeddings=true"], ["train.precision=bf16", "model.qk_norm=true"]],
    ids=["fp32, tied", "bf16, QK-norm"],
)
def test_no_persistent_tensor_is_left_out_of_a_snapshot(tmp_path, overrides):
    with started(tmp_path, *overrides, Keeper=(keeper := Keeper(seen=torch.ones(2)))) as rank:
        initial = persistent_tensors(rank.trainer)
        step(rank)
        saved = persistent_tensors(rank.trainer)
        constant = saved.keys() - differing(initial, saved)
        assert not constant, "what a step does not change would pass without being restored"

        def next_forward_pass():
            rank.trainer.evaluate(rank.batch)
            keeper.state["seen"] += 1

        content = rank.slot.stage(meanwhile=next_forward_pass)
        reader = committed(tmp_path / "checkpoints", content)
        for load in (rank.state.load_own, lambda _: rank.state.load_resharded(reader)):
            step(rank)
            keeper.state["seen"] += 1
            load(Snapshot(content))
            rank.state.resume(1)
            assert differing(saved, persistent_tensors(rank.trainer)) == []
            assert keeper.state["seen"].tolist() == [1, 1]


def test_a_callback_that_is_added_starts_afresh_and_one_that_is_removed_is_named(tmp_path):
    with started(tmp_path, Stays=Keeper(n=5), Goes=Keeper(n=6)) as rank:
        snapshot = Snapshot(rank.slot.stage())
    with started(tmp_path, New=(new := Keeper(n=0)), Stays=(stays := Keeper(n=0))) as rank:
        assert rank.state.restore(snapshot, rank.slot)[1] == "memory"
        assert (new.state, stays.state) == ({"n": 0}, {"n": 5})
        removed, added = rank.slot.notices
        assert removed.startswith("Goes is no longer") and added.startswith("New has no state")
        stays.state["later_field"] = 0
        with pytest.raises(UserError, match=r"Stays cannot load .* step 1 .*later_field"):
            rank.state.restore(snapshot, rank.slot)


def test_the_parts_are_those_that_the_optimizer_keeps(tmp_path):
    with one_rank() as rank:
        adams = Snapshot(OneSlot(tmp_path / "slot", rank.state).stage())
        (outer,) = rank.trainer.optimizer.chained_optimizers
        for master in outer.optimizer.state:
            outer.optimizer.state[master] = {"momentum": torch.full_like(master, 3)}
        state = ShardedState(rank.trainer, rank.settings.model)
        snapshot = Snapshot(OneSlot(tmp_path / "slot", state).stage())
        assert snapshot.header.index.parts == ("master", "momentum")
        assert (snapshot.part("momentum") == 3).all()
        with pytest.raises(UserError, match="another optimizer: it holds master, exp_avg, exp"):
            state.load_own(adams)


def test_a_buffer_changes_its_tensor_parallel_size_only_if_all_ranks_agree(tmp_path):
    def module(value):
        made = torch.nn.Module()
        made.register_buffer("bias", torch.tensor([value]))
        made.register_buffer("scratch", torch.tensor([value]), persistent=False)
        return made

    def saved(*values):
        contents = []
        for rank, value in enumerate(values):
            captured = Capture(ModelBuffers([module(value)], rank, 2).capture())
            state = SimpleNamespace(capture=lambda captured=captured: captured)
            contents.append(OneSlot(tmp_path / "slot", state, rank, 2).stage())
        return committed(tmp_path, *contents)

    ModelBuffers([target := module(0)], 0, 1).load_resharded(saved(7, 7), 2)
    assert (target.bias, target.scratch) == (7, 0)
    ModelBuffers([target], 1, 2).load_resharded(saved(8, 9), 2)
    assert target.bias == 9
    with pytest.raises(UserError, match=r"bias differs .* needs parallel\.tensor=2"):
        ModelBuffers([target], 0, 1).load_resharded(saved(8, 9), 2)
