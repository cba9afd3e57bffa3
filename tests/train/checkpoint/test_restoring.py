from types import SimpleNamespace

import pytest

from support.one_rank import one_rank

# isort: split
from outlast.run.checkpoint.snapshot import Counters, Snapshot
from outlast.train.checkpoint import restoring
from support.snapshots import snapshot_bytes


def test_a_snapshot_staged_in_another_layout_gives_way_only_to_its_own_steps_checkpoint(
    monkeypatch,
):
    def restore(in_memory, disk_steps):
        config = SimpleNamespace(ranks=1, memory_step=5, disk_steps=disk_steps)
        client = SimpleNamespace(assignment=SimpleNamespace(rank=0, config=config))
        return rank.state.restore(in_memory, client)[1]

    monkeypatch.setattr(restoring, "_load_newest", lambda *_: Counters(1, 5, 0))
    with one_rank() as rank:
        other = Snapshot(snapshot_bytes(5))
        assert restore(other, [5, 3]) == "disk"
        with pytest.raises(RuntimeError, match="another layout"):
            restore(other, [3])
