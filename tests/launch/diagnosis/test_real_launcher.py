"""The installed torchrun and gloo write the logs, so a change in their wording shows here."""

import os
import subprocess
import sys

import pytest

from outlast.launch.diagnosis import diagnose, read_logs

SCRIPT = """
import os, signal, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
if dist.get_rank() == 1:
    {fault}
dist.all_reduce(torch.ones(1))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"),
    [("{}['text']", "user_error"), ("os.kill(os.getpid(), signal.SIGKILL)", "crash")],
)
def test_names_the_rank_that_failed_first(fault, cause, tmp_path):
    (script := tmp_path / "job.py").write_text(SCRIPT.format(fault=fault))
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    with (tmp_path / "job.log").open("w") as log:
        subprocess.run(
            [sys.executable, *launcher, *rendezvous, script],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
            stdout=log,
            stderr=log,
        )
    verdict = diagnose(read_logs([tmp_path])[0])
    assert (verdict.cause, verdict.rank, verdict.nodes) == (cause, 1, [])
