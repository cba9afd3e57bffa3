"""Any state_dict() goes through a real slot, and comes back as it was."""

import collections
import enum
import json
import random
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from outlast.run.checkpoint.folder import CheckpointFolder
from outlast.run.checkpoint.snapshot import Snapshot, seal
from outlast.run.checkpoint.stored import CheckpointReader
from outlast.run.errors import UserError
from outlast.run.saving import host_memory
from outlast.train.checkpoint.capture import Capture, read_tensor, stored_tensor
from outlast.train.checkpoint.codec import NotStorable, decode, encode
from outlast.train.failures import KnownFailure
from support.staging import OneSlot


class Staged(OneSlot):
    def __init__(self, path, state, *place):
        self.state = state
        super().__init__(path, self, *place)

    def capture(self):
        tree, tensors = encode(self.state, lambda tensor: isinstance(tensor, DTensor))
        return Capture(tensors, tree)

    def round_trip(self):
        snapshot = Snapshot(self.stage())
        return decode(snapshot.values, lambda name: stored_tensor(snapshot, name))


@pytest.fixture
def slot(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    return lambda state, *place: Staged(tmp_path / "slot", state, *place)


def exact(value):
    """Gives something that is equal only for values of the same types, order and bits."""
    if isinstance(value, torch.Tensor):
        flat = torch.empty(value.numel(), dtype=value.dtype).copy_(value.flatten())
        return value.dtype, value.shape, flat.view(torch.uint8).tolist()
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        more = getattr(value, "__dict__", None), getattr(value, "default_factory", None)
        return type(value), [(exact(k), exact(v)) for k, v in value.items()], more
    if isinstance(value, list | tuple | collections.deque):
        return type(value), list(map(exact, value)), getattr(value, "maxlen", None)
    return type(value), value if isinstance(value, int | set | frozenset) else repr(value)


def trained():
    model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.BatchNorm1d(5))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 8])
    model(torch.randn(4, 3)).sum().backward()
    optimizer.step()
    return [each.state_dict() for each in (model, optimizer, scheduler)]


def test_every_kind_of_value_comes_back_exactly(slot):
    dtypes = [torch.bool, torch.int8, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2fnuz]
    dtypes += [torch.float64, torch.complex128, torch.uint16]
    state = {
        "plain": [None, True, 0, -(2**64), 7**9000, -0.0, 0.1, float("nan"), -float("inf"), 1j],
        "lists": [[1, 2**70], [1.0, float("inf")], [1, True], [], ((), [()])],
        "text": ["é\ud800\n", b"\xff\0", bytearray(b"a"), {"tensor": ["x", "cpu"]}],
        "keys": {1: torch.ones(1), "1": torch.zeros(1), (1, "a"): 2, None: 3, 0.5: 4},
        "containers": [
            collections.OrderedDict(b=1, a=2),
            collections.Counter("aab"),
            collections.deque([1.5], maxlen=3),
            collections.defaultdict(list, a=[1]),
            {1, "a"},
            frozenset([(1, 2)]),
        ],
        "numpy": [
            np.arange(6, dtype=">i2").reshape(2, 3).T,
            np.array(1.5),
            np.zeros((0, 2)),
            np.array(["ab", "c"]),
            np.array(["2024-01-01"], "datetime64[D]"),
            *(np.float64("nan"), np.float16(1), np.bool_(True), np.uint64(2**63), np.str_("a")),
        ],
        "torch": [torch.bfloat16, torch.device("cpu"), torch.Size([2, 3]), torch.empty(0, 3)],
        "tensors": [torch.arange(3.0).to(dtype) for dtype in dtypes],
        "views": [torch.rand(3, 4).T[1:], torch.tensor(2.0), torch.ones(1).expand(3)],
        "generators": [
            random.Random(1).getstate(),
            np.random.RandomState(1).get_state(),
            np.random.default_rng(1).bit_generator.state,
            torch.get_rng_state(),
        ],
        "trained": trained(),
    }
    assert exact(slot(state).round_trip()) == exact(state)


def test_a_snapshot_is_a_safetensors_file_with_plain_json_in_it(slot):
    state = {"odd": torch.ones(3, dtype=torch.int8), "wide": torch.arange(2), "x": float("nan")}
    loaded = safetensors.torch.load(bytes(slot(state).stage()))
    assert loaded["state.wide"].tolist() == [0, 1]
    assert json.loads(loaded["values"].numpy().tobytes(), parse_constant=pytest.fail)


def test_only_borrowed_tensors_change_with_the_state():
    state = {"weight": torch.zeros(1), "buffer": torch.zeros(1), "array": np.zeros(1), "list": [1]}
    tree, tensors = encode(state, lambda tensor: tensor is state["weight"])
    for name in ("weight", "buffer", "array", "list"):
        state[name][0] = 5
    decoded = decode(tree, tensors.__getitem__)
    assert [each[0] for each in decoded.values()] == [5, 0, 0, 1]


def cycle():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("value", "named"),
    [
        (print, "builtins.builtin_function_or_method"),
        (collections.namedtuple("Point", "x")(1), "Point"),
        (enum.IntEnum("Mode", "A").A, "Mode"),
        (collections.defaultdict(lambda: 1), "collections.defaultdict"),
        (np.array([None]), "numpy.ndarray of object"),
        (torch.eye(2).to_sparse(), "sparse"),
        (torch.empty(1, device="meta"), "meta"),
        ({torch.ones(1): 1}, "tensor as a key"),
        (cycle(), "holds itself"),
    ],
)
def test_anything_else_is_refused_at_the_start_by_its_path_and_type(slot, value, named):
    with pytest.raises(NotStorable, match=f"^loader/workers/1[/0]* is .*{named}"):
        slot({"loader": {"workers": [0, value]}})


def test_the_state_may_change_its_size_and_an_unchanged_one_keeps_its_header(slot):
    state = {"step": 9, "losses": [], "moments": {}}
    staged = slot(state)
    header = staged.stager.header
    state["step"] = 10
    assert staged.round_trip() == state and staged.stager.header is header
    for count in (1, 5000, 5001, 3, 200_000, 0):
        state["losses"] = [0.5] * (count // 10)
        state["moments"] = {index: torch.rand(count) for index in range(count % 4 + 1)}
        assert exact(staged.round_trip()) == exact(state)


def test_sharded_tensors_are_stored_by_their_owners_and_read_in_any_box(slot, tmp_path):
    whole, checkpoints = torch.arange(20.0).view(5, 4).bfloat16(), CheckpointFolder(tmp_path)
    for rank in range(8):  # two replicas of four shards, of which the last is empty
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=8)
        try:
            placements = [Replicate(), Shard(0)]
            mesh = init_device_mesh("cpu", (2, 4))
            sharded = distribute_tensor(whole, mesh, placements, src_data_rank=None)
            state = {"sharded": sharded} | ({"own": torch.tensor(rank)} if rank > 2 else {})
            seal(content := slot(state, rank, 8).stage())
        finally:
            dist.destroy_process_group()
        assert len(stored_tensor(Snapshot(content), "sharded")) == [2, 2, 1, 0][rank % 4]
        checkpoints.write_shard(1, 1, rank, content)
    checkpoints.commit(1, 1)
    reader = CheckpointReader(checkpoints.open(1), checkpoints.open(1).verify())
    assert exact(read_tensor(reader, "sharded")) == exact(whole)
    assert exact(read_tensor(reader, "sharded", (1, 2), (4, 1))) == exact(whole[1:, 2:3])
    assert read_tensor(reader, "own") == 3
    with pytest.raises(UserError, match="only a part of sharded"):
        read_tensor(reader, "sharded", (4, 0), (2, 4))
    with pytest.raises(UserError, match="does not hold other"):
        read_tensor(reader, "other")


def test_a_state_that_outgrows_the_node_says_so(slot, monkeypatch):
    staged = slot(state := {"history": torch.zeros(1)})
    monkeypatch.setattr(host_memory, "free_memory", lambda: 1000)
    state["history"] = torch.zeros(10_000)
    with pytest.raises(KnownFailure, match=r"has grown.*more of main memory") as failure:
        staged.stage()
    assert failure.value.message.cause == "host_oom"


@pytest.mark.slow
def test_saving_and_restoring_import_no_megatron():
    modules = ", ".join(f"outlast.train.checkpoint.{name}" for name in ("saving", "restoring"))
    code = f"import sys, {modules}; sys.exit('megatron' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
