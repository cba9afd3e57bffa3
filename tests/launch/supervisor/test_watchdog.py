"""Real hangs and stragglers among four Megatron ranks."""

import contextlib
import itertools
import os
import signal
import time

import pytest

from outlast.run.journal import events as ev
from support.nvml import GpuMachine
from support.runs import TINY, faults, wait_for

pytestmark = pytest.mark.slow

LIMIT = 4
ONE_NODE = [*TINY, "model.layers=4", "cluster.ranks_per_node=4", "recovery.standby=false"]


def stop(run):
    run.process.terminate()
    run.finish()


@pytest.mark.parametrize(
    ("layout", "culprits"),
    [
        (["parallel.pipeline=4"], {"hang": 2, "wrong_collective": 1, "cut_off": 3}),
        (["parallel.pipeline=2", "parallel.tensor=2"], {"hang": 3, "spin": 2}),
    ],
)
def test_each_kind_of_hang_is_blamed_on_its_rank(run, layout, culprits):
    injected = [
        {"kind": kind, "rank": rank, "step": 5 * place}
        for place, (kind, rank) in enumerate(culprits.items(), 1)
    ]
    steps = f"train.steps={5 * len(culprits)}"
    limits = [f"watchdog.hang_seconds={LIMIT}", "checkpoint.memory_every_steps=1"]
    run.start("toy", *ONE_NODE, *layout, *limits, steps, faults(*injected))
    run.until(lambda: len(run.events(ev.Incident)) == len(culprits))
    stop(run)
    incidents = run.events(ev.Incident)
    assert [(each.cause, each.rank) for each in incidents] == [
        ("hang", r) for r in culprits.values()
    ]
    assert all(each.nodes == [] and each.collateral for each in incidents)


def test_a_straggler_is_swapped_at_a_step_boundary_and_nothing_is_lost(run):
    slow = faults({"kind": "slow", "step": 2, "rank": 1, "seconds": 0.5})
    cluster = ["cluster.nodes=2", "cluster.spares=1", "recovery.standby=false"]
    run.start("toy", *TINY, *cluster, "watchdog.straggler_seconds=3", "train.steps=100000", slow)
    run.until_step(attempt=2)
    stop(run)
    incident = run.report()["incidents"][0]
    assert (incident["cause"], incident["rank"], incident["nodes"]) == ("straggler", 1, ["node1"])
    assert (incident["action"], incident["steps_lost"]) == ("swap", 0)


def test_overload_a_stalled_supervisor_and_a_slow_save_are_no_hang_and_a_stopped_rank_is(run):
    slow_disk = faults({"kind": "slow_disk", "step": 1, "node": "node0", "seconds": 1.6 * LIMIT})
    settings = [f"watchdog.hang_seconds={LIMIT}", f"watchdog.node_seconds={LIMIT}", slow_disk]
    settings += [
        "checkpoint.keep_steps=[3, 4]",
        "checkpoint.every_steps=auto",
        "train.steps=100000",
    ]
    run.start("toy", *ONE_NODE, *settings).until_attempt(1)
    for process in run.processes():  # only now, so that the imports have had every core
        for thread in process.threads():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, [min(os.sched_getaffinity(0))])
    stalled_at = run.until_step(8).t
    run.process.send_signal(signal.SIGSTOP)
    wait_for(lambda: time.time() > stalled_at + 1.5 * LIMIT)
    run.process.send_signal(signal.SIGCONT)
    run.until(lambda: run.events(ev.Step)[-1].t > stalled_at + 2 * LIMIT)
    assert run.events(ev.Incident) == []
    assert any("waiting for storage" in warning for warning in run.warnings())

    os.kill(run.rank_pids()[1], signal.SIGSTOP)
    (incident,) = run.until(lambda: run.events(ev.Incident))
    assert (incident.cause, incident.rank, incident.nodes) == ("hang", 1, [])


def test_rising_correctable_errors_get_a_planned_swap_that_loses_nothing(run, tmp_path):
    machine = GpuMachine(tmp_path / "nvml", gpus=2)
    # The ranks train on the CPU, while the agents watch the stand-in GPUs as if they did not.
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "if 'outlast.launch.agent' in sys.orig_argv:\n"
        "    from outlast.launch.health.monitor import HealthMonitor\n"
        "    make = HealthMonitor.__init__\n"
        "    HealthMonitor.__init__ = lambda self, health, _, *rest: make(self, health, 1, *rest)\n"
    )
    settings = [
        "train.device=cpu",
        "cluster.spares=1",
        "recovery.standby=false",
        "train.steps=100000",
    ]
    settings += ["health.poll_seconds=0.2", f"health.kernel_log={machine.kernel_log}"]
    environment = machine.environment | {"PYTHONPATH": str(tmp_path)}
    run.start("toy", *TINY, *settings, environment=environment).until_step()
    errors = itertools.count(step=1000)
    run.until(lambda: machine.set(0, ecc_corrected=next(errors)) or run.events(ev.Incident))
    run.until_step(attempt=2)
    stop(run)
    (incident,) = run.report()["incidents"]
    assert (incident["cause"], incident["nodes"]) == ("gpu_hardware", ["node0"])
    assert (incident["planned"], incident["steps_lost"]) == (True, 0)
