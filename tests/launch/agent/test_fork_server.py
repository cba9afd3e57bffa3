"""A node imports torch once: each torchrun leaves a fork server, and forks its ranks."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from outlast.run.journal import events as ev
from support.runs import TINY, outlast

pytestmark = pytest.mark.slow

ENDLESS = [*TINY, "train.steps=1000000", "train.device=cpu", "recovery.standby=false"]
DRIVER = """
static int started = STARTED;
int cuInit(unsigned flags) { started = 1; return 0; }
int cuDeviceGetCount(int *count) { *count = 0; return started ? 0 : 3; }
"""


def driver(folder, started):
    path = folder / "libcuda.so.1"
    flags = ["-shared", "-fPIC", f"-DSTARTED={started:d}", f"-Wl,-soname,{path.name}"]
    subprocess.run(["gcc", *flags, "-o", path, "-xc", "-"], input=DRIVER, text=True, check=True)
    return path


def python(code):
    return subprocess.check_output([sys.executable, "-c", code], text=True).split()


def fork_server_of(run):
    agent = psutil.Process(run.agent_pid("node0"))
    (server,) = run.until(lambda: [p for p in agent.children() if p.name() == "outlast-reserve"])
    return server


def restart(run, number=signal.SIGKILL):
    """Gives the new rank's torchrun."""
    attempt = run.events(ev.Launched)[-1].attempt
    os.kill(run.rank_pids()[0], number)
    run.until_step(attempt=attempt + 1)
    return psutil.Process(run.rank_pids()[0]).parent()


def test_the_fork_server_is_the_next_torchrun_and_losing_it_costs_only_its_imports(run):
    # Enough threads for OpenMP to start a pool, which a fork would not inherit.
    run.start("toy", *ENDLESS, environment={"OMP_NUM_THREADS": "2"}).until_step()
    rank = psutil.Process(run.rank_pids()[0])
    assert (rank.name(), os.getpgid(rank.pid)) == ("outlast-rank", rank.pid)
    # With torchrun's handlers, these would pass for a user's error or for a clean exit.
    for number in (signal.SIGINT, signal.SIGTERM):
        server = fork_server_of(run)
        assert restart(run, number) == server
        assert number.name in run.events(ev.Incident)[-1].evidence[0]
    for harm in (signal.SIGKILL, signal.SIGSTOP):
        server = fork_server_of(run)
        server.send_signal(harm)
        run.until_step(run.events(ev.Step)[-1].step + 5)
        assert restart(run) != server and not server.is_running()

    assert [each.cause for each in run.events(ev.Incident)] == ["crash"] * 4
    family = psutil.Process(run.agent_pid("node0")).children(recursive=True)
    assert len(family) == 3, family  # zombies would count
    outlast("stop", run.path)
    run.finish()


def test_a_rank_that_fails_as_it_starts_is_tried_again_with_new_imports(run, tmp_path):
    """As if the storage had spoilt the first torchrun's imports."""
    (tmp_path / "sitecustomize.py").write_text(f"""
import os, sys
if "outlast.train.entry.torchrun" in sys.orig_argv and not os.path.exists("{tmp_path}/spoilt"):
    os.mkdir("{tmp_path}/spoilt")
    sys.modules["megatron"] = None
""")
    run.start("toy", *ENDLESS, "train.steps=1", environment={"PYTHONPATH": str(tmp_path)}).finish()
    (incident,) = run.events(ev.Incident)
    assert "megatron" in " ".join(incident.evidence)


def test_where_cuda_has_started_ranks_get_interpreters_of_their_own_and_a_warning(run, tmp_path):
    run.start("toy", *ENDLESS, environment={"LD_PRELOAD": str(driver(tmp_path, started=True))})
    run.until_step()
    assert psutil.Process(run.rank_pids()[0]).cmdline()[-1] == "outlast.train.entry.supervised"
    assert sum("ranks cannot be forked" in text for text in run.warnings()) == 1


def test_a_driver_that_is_only_loaded_has_not_started(tmp_path):
    assert python(f"""
import ctypes
from outlast.train.entry.torchrun import cuda_has_started
print(cuda_has_started())
driver = ctypes.CDLL("{driver(tmp_path, started=False)}")
print(cuda_has_started())
driver.cuInit(0)
print(cuda_has_started())
""") == ["False", "False", "True"]


def test_the_shared_imports_leave_a_fork_able_to_use_cuda():
    """torch marks forks once it has tried to start CUDA, whether or not there is a GPU."""
    answers = python("""
import os
from outlast.train.entry.imports import import_shared
import_shared()
import torch
for _ in range(2):
    if not os.fork():
        print(torch.cuda._is_in_bad_fork(), flush=True)
        os._exit(0)
    os.wait()
    torch.cuda.is_available()
print(torch.backends.cuda.is_built(), flush=True)
os._exit(0)
""")
    if answers[2] == "False":
        pytest.skip("needs a CUDA build of torch")
    assert answers[:2] == ["False", "True"]
