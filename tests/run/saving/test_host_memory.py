import pytest

from outlast.run.errors import UserError
from outlast.run.saving.host_memory import allow, host_memory
from outlast.run.settings import load_settings

EIGHT_NODES = ["cluster.nodes=8", "cluster.min_nodes=8"]


def test_snapshots_take_four_more_slots_of_twelve_bytes_a_parameter():
    need = host_memory(load_settings("llama3-30b", EIGHT_NODES))
    assert need.snapshots == pytest.approx(4 * 12 * 30.64e9 / 8, rel=1e-3)


def test_auto_goes_without_what_does_not_fit_and_says_so():
    settings = load_settings("llama3-30b", EIGHT_NODES)
    need = host_memory(settings)
    ample, short, tight = (allow(settings, need.base + room) for room in (10**12, need.standby, 0))
    assert (ample.snapshots, ample.standby, ample.notices) == (True, True, ())
    assert (short.snapshots, short.standby) == (False, True)
    assert "memory snapshots are off" in short.notices[0]
    assert (tight.snapshots, tight.standby, len(tight.notices)) == (False, False, 2)


def test_what_was_asked_for_must_fit():
    settings = load_settings("llama3-30b", [*EIGHT_NODES, "checkpoint.memory_every_steps=1"])
    with pytest.raises(UserError, match="memory_every_steps=0"):
        allow(settings, host_memory(settings).base)
