"""A network card stalls under Transformer Engine's user buffers, on live emulated GPUs."""

import pytest

from outlast.run.journal import events as ev
from support.emulator import emulated
from support.runs import faults

pytestmark = pytest.mark.slow

TWO_STAGES = [
    "model={layers: 2, hidden: 256, ffn: 256, heads: 4, kv_heads: 2}",
    "train={steps: 1000000, seq_len: 128, global_batch: 1, micro_batch: 1, precision: bf16}",
    "train.kernels=transformer_engine",
    "parallel={tensor: 2, pipeline: 2}",
    "cluster={nodes: 2, spares: 1, ranks_per_node: 2}",
    "numerics.matmul_every_steps=0",
    "numerics.replay_every_steps=0",
    "recovery.standby=false",
    "watchdog.hang_seconds=10",
    # A pause in which to take the link down, so that the step's first send is what stalls. Rank 3
    # then has its input, and waits in user buffers for rank 2, while rank 1 waits for rank 3.
    faults({"kind": "slow", "step": 3, "rank": 0, "seconds": 5}),
]


def test_a_stalled_link_under_user_buffers_starts_the_fabric_test(run, tmp_path, engine):
    machine = tmp_path / "machine"
    command = [engine / "outlast", "run", "toy", f"run.dir={run.path}", *TWO_STAGES]
    run.spawn([*emulated("--transformer-engine", "--machine", machine), *command])
    run.until(lambda: run.events(ev.FaultFired))
    (machine / "gpu0.link_down").touch()
    assert "MC initialized" in run.directory.rank_log(1, 0).read_text()  # multicast user buffers

    def is_testing():
        return any("3 nodes are tested in pairs" in each.text for each in run.events(ev.Notice))

    run.until(lambda: is_testing() or run.events(ev.Incident))
    assert is_testing(), run.output
