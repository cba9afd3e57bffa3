import json
import subprocess
import sys

import pytest

from support.runs import PATIENCE

pytestmark = pytest.mark.slow

# Two real ranks, each with a clock that only its own work moves.
TWO_RANKS = """
import json, os, sys
from types import SimpleNamespace as Fake
import torch.distributed as dist
from outlast.train.setup import timer as start_timer

rank, now, told = int(os.fork() == 0), 0, []
start_timer.time = Fake(monotonic=lambda: now)
client = Fake(record=told.append, assignment=Fake(config=Fake(attempt=1)))
timer = start_timer.StartTimer(client)

def end(phase, *by_rank):
    global now
    now = by_rank[rank]
    timer.end(phase)

end("data", 1, 1)
end("context", 2, 31)
dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
end("communicators", 33, 33)
end("compiling", 34, 53)
end("restoring", 57, 54)
dist.destroy_process_group()
if rank == 0:
    os.wait()
    print(json.dumps(told[-1].seconds))
"""


def test_a_slow_ranks_time_goes_to_its_phase_and_not_to_the_others_wait(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    command = [sys.executable, "-c", TWO_RANKS, tmp_path / "store"]
    seconds = json.loads(subprocess.check_output(command, timeout=PATIENCE))
    assert seconds == {
        "data": 1,
        "context": 30,
        "communicators": 2,
        "compiling": 20,
        "restoring": 4,
    }
