"""One emulated GPU sticks at each point of a step in turn, and the verdict must name it."""

import json

import pytest

from support.emulator import PROGRAMS, run_emulated

pytestmark = pytest.mark.slow

# As in the 30B recipe, transfers, gathers and reductions are under way during the matmuls.
INTERLEAVED = [
    "model={layers: 4, hidden: 32, ffn: 48}",
    "train={seq_len: 16, global_batch: 4, micro_batch: 1}",
    "parallel={pipeline: 2, virtual_stages: 2, bucket_size: 5000}",
    "cluster.nodes=4",
]


def test_a_gpu_that_sticks_between_any_two_operations_is_named():
    ended = run_emulated("python", PROGRAMS / "stick_everywhere.py", "[1, 2]", *INTERLEAVED)
    for stuck, verdicts in json.loads(ended.stdout.splitlines()[-1]).items():
        assert len(verdicts) > 25
        assert [each for each in verdicts if each["rank"] != int(stuck)] == []
