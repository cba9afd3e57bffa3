"""The supervisor with users' own scripts, which start far sooner than Megatron does."""

import contextlib
import json
import os
import signal
import time

import psutil
import pytest

from outlast.run.journal import events as ev
from support.nvml import GpuMachine
from support.runs import SCRIPTS, faults, outlast

pytestmark = pytest.mark.slow

COLD = "recovery.standby=false"
TWO_RANKS = "cluster.ranks_per_node=2"
DIE = "os.kill(os.getpid(), 9)"


def outcomes(run):
    return [(each.cause, each.rank, each.nodes, each.action) for each in run.events(ev.Incident)]


def test_an_unchanged_script_is_watched_restarted_and_finished(run, tmp_path):
    command = [SCRIPTS / "unchanged.py", tmp_path, "--lr=1", "a b"]
    run.start("toy", "cluster.nodes=2", COLD, "watchdog.hang_seconds=4", script=command).finish()
    assert outcomes(run) == [("hang", 1, [], "restart")]
    assert (tmp_path / "result").read_text() == "2 ['--lr=1', 'a b']"
    assert [each.step for each in run.events(ev.Incident)] == [None]
    unwrapped = " ".join(run.output.split())
    assert "at an unknown step" in run.output and "steps lost unknown" in unwrapped


def test_a_loss_that_is_not_finite_is_replayed_and_then_stops_the_run(run, script):
    script.do(
        "loss = None if step < 3 else loss\n"
        "saved = folder / 'never read' if step >= 6 else saved\n"
        "if step >= 6 and rank == 1:\n"
        "    loss = torch.tensor(torch.inf if os.environ['TORCHELASTIC_RESTART_COUNT'] == '0'\n"
        "                        else torch.nan)\n"
    )
    # A script's batches are its own, so none can be skipped.
    run.start("toy", TWO_RANKS, COLD, "numerics.on_nan=skip", script=script.command).finish(1)
    assert outcomes(run) == [("numerics", None, [], "replay"), ("numerics", None, [], "stop")]
    assert "rank 1: step 6 has loss inf" in run.output and "has loss nan" in run.output
    assert run.losses() == [None, None, 1 + 1 / 3, 1 + 1 / 4, 1 + 1 / 5]
    assert run.status()["state"] == "failed"


def test_a_suspension_is_not_productive_and_a_kill_at_a_stop_is_reported(run, script):
    script.do("import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN)")
    run.start("toy", "cluster.nodes=2", COLD, "slurm.save_seconds=2", script=script.command)
    run.until_step(10)
    for process in (job := run.processes()):
        process.suspend()
    time.sleep(4)
    for process in job:
        process.resume()
    run.until(lambda: run.events(ev.Suspended))
    assert "was killed" in outlast("stop", run.path, status=1).stdout
    run.finish(1)
    report = run.report()
    assert report["seconds"]["suspended"] >= 3.5 > max(step["seconds"] for step in run.steps())
    (incident,) = report["incidents"]
    assert (incident["killed_saving"], incident["steps_lost"]) == (True, None)

    (script.folder / "saved").write_text("4")
    script.finish()
    run.start("toy", COLD, script=script.command).finish()
    assert run.report()["incidents"][0]["steps_lost"] == report["steps"] - 4


@pytest.mark.parametrize(
    ("code", "cause", "words"),
    [
        ("1 / 0", "user_error", "ZeroDivisionError"),
        ("raise torch.OutOfMemoryError('CUDA out of memory.')", "gpu_oom", "out of memory"),
    ],
)
def test_a_bug_or_running_out_of_memory_stops_the_run_at_the_second_attempt(
    run, script, code, cause, words
):
    script.do(f"if step == 3 and rank == 1: {code}")
    run.start("toy", TWO_RANKS, "cluster.spares=1", COLD, script=script.command).finish(1)
    assert outcomes(run) == [(cause, 1, [], "restart"), (cause, 1, [], "stop")]
    assert "Traceback" in run.output and words in run.output
    assert json.loads(outlast("diagnose", run.path, "--json").stdout)["cause"] == cause


def test_a_run_that_makes_no_progress_stops_and_says_why(run, script):
    script.do(DIE)
    run.start("toy", COLD, "recovery.max_restarts=1", script=script.command).finish(1)
    assert [each.action for each in run.events(ev.Incident)] == ["restart", "stop"]
    assert "2 attempts in a row reached no new step" in run.output


def test_a_second_strike_swaps_a_node_until_the_fault_follows_its_rank(run, script, tmp_path):
    history = tmp_path / "history"
    run.start("toy", "cluster.spares=1", COLD, f"cluster.history={history}", script=script.command)
    suspected = []
    for attempt in (1, 2, 3):
        run.until_step(attempt=attempt)
        suspected.append("node0: suspect" in outlast("nodes", "--history", history).stdout)
        script.do(DIE, rank=0)
    run.until_step(attempt=4)
    script.finish()
    run.finish()
    assert [nodes for _, _, nodes, _ in outcomes(run)] == [[], ["node0"], []]
    assert suspected == [False, False, True]
    assert [each.node for each in run.events(ev.NodeReadmitted)] == ["node0"]
    assert "node0: good" in outlast("nodes", "--history", history).stdout
    report = run.report()
    assert report["tokens"] == 100 * report["steps"] and 0 < report["mfu"] < 1 > report["ettr"] > 0


def test_a_silent_node_is_replaced_and_an_injected_fault_leaves_no_history(run, script, tmp_path):
    frozen = faults({"kind": "freeze_node", "step": 3, "node": "node0"})
    settings = ["cluster.spares=1", "watchdog.node_seconds=5", f"cluster.history={tmp_path / 'h'}"]
    run.start("toy", *settings, COLD, frozen, script=script.command).until_step(attempt=2)
    outlast("stop", run.path)
    run.finish()
    assert outcomes(run) == [("node_lost", None, ["node0"], "swap")]
    assert run.status()["state"] == "stopped"
    assert not (tmp_path / "h").exists()


def test_a_check_that_fails_on_every_node_is_waited_out(run, script, tmp_path):
    check, broken, history = tmp_path / "check", tmp_path / "broken", tmp_path / "history"
    check.write_text(f"#!/bin/sh\ntest ! -e {broken}\n")
    check.chmod(0o755)
    settings = [
        f"health.script={check}",
        f"cluster.history={history}",
        "recovery.outage_seconds=16",
    ]
    run.start("toy", "cluster.nodes=2", COLD, *settings, script=script.command).until_step()
    broken.touch()
    script.do(DIE, rank=0)
    run.until(lambda: any("for node[0-1] to recover" in warning for warning in run.warnings()))
    broken.unlink()
    run.until_step(attempt=3)
    script.finish()
    run.finish()
    assert [action for *_, action in outcomes(run)] == ["restart", "restart"]
    assert run.events(ev.NodeExcluded) == []
    assert "node1" not in outlast("nodes", "--history", history).stdout


def test_xid_79_excludes_its_node_and_xid_13_does_not(run, script, tmp_path):
    machine = GpuMachine(tmp_path / "nvml", gpus=2)
    settings = ["cluster.spares=1", COLD, f"health.kernel_log={machine.kernel_log}"]
    settings += ["health.poll_seconds=0.2", f"cluster.history={tmp_path / 'history'}"]
    run.start("toy", *settings, script=script.command, environment=machine.environment)
    run.until_step()
    machine.xid(0, 13)
    run.until(lambda: any("Xid 13" in warning for warning in run.warnings()))
    run.until_step(run.events(ev.Step)[-1].step + 20)
    assert outcomes(run) == []

    machine.set(1, memory_used=40_000_000_000)  # the spare's GPU, not yet freed
    machine.xid(0, 79)
    run.until(lambda: run.events(ev.Incident))
    (agent,) = (each for each in run.processes() if each.pid == run.agent_pid("node1"))
    run.until(lambda: [p for p in agent.children(recursive=True) if p.net_connections("tcp")])
    assert len(run.events(ev.Launched)) == 1
    machine.set(1, memory_used=0)
    run.until_step(attempt=2)
    assert run.until(lambda: run.events(ev.NodeHealth))[0].readings["node1"]["gpus"] == 1
    script.finish()
    run.finish()
    assert outcomes(run) == [("gpu_hardware", None, ["node0"], "swap")]

    run.start("toy", *settings, script=script.command).finish()
    assert list(run.events(ev.Launched)[-1].pids) == ["node1"]


def standby_ranks(run):
    active = run.rank_pids()
    return [
        process
        for process in run.processes()
        if "outlast.train.entry.script" in process.cmdline()[:4]
        and "outlast.train.entry.torchrun" not in process.cmdline()
        and process.pid not in active
    ]


def test_the_standby_serves_the_next_attempt_at_full_priority(run, script):
    run.start("toy", script=script.command).until_step()
    (standby,) = run.until(lambda: standby_ranks(run))
    run.until(lambda: standby.net_connections("tcp"))  # its store: the imports are done
    os.kill(run.rank_pids()[0], signal.SIGKILL)
    run.until_step(attempt=2)
    assert run.rank_pids() == [standby.pid]
    assert {os.getpriority(os.PRIO_PROCESS, thread.id) for thread in standby.threads()} == {
        os.nice(0)
    }
    script.finish()
    run.finish()


def test_a_user_who_cannot_raise_priorities_gets_a_cold_start_for_an_unready_standby(run, script):
    ordinary = ["setpriv", "--bounding-set=-sys_nice"] if os.geteuid() == 0 else []
    run.start("toy", script=script.command, prefix=["prlimit", "--nice=0", *ordinary]).until_step()

    def importing_politely():
        for process in run.processes():
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                if any(os.getpriority(os.PRIO_PROCESS, t.id) == 19 for t in process.threads()):
                    return process
        return None

    standby = run.until(importing_politely)
    standby.suspend()
    os.kill(run.rank_pids()[0], signal.SIGKILL)
    run.until_step(attempt=2)
    assert not standby.is_running()
    script.finish()
    run.finish()


def test_a_fabric_fault_that_names_no_node_gets_pair_tests_and_no_exclusion(run, script):
    run.start("toy", "cluster.spares=2", COLD, script=script.command).until_step()
    error = "NCCL WARN NET/IB: Got completion from peer 10.0.0.2<1> with status=12 opcode=0"
    script.do(f"raise dist.DistBackendError({error!r})", rank=0)
    (incident,) = run.until(lambda: run.events(ev.Incident))
    outlast("stop", run.path)
    run.finish()
    assert (incident.cause, incident.nodes) == ("interconnect", [])
    assert "pair tests named no node" in incident.evidence


def test_a_long_evaluation_a_long_save_and_a_spike_go_by_and_only_divergence_stops(run, script):
    script.do(
        "for _ in range(45 * (step == 3)):\n"
        "    time.sleep(0.1); dist.barrier()\n"
        "with tracker.pause():\n"
        "    time.sleep(4.5 * (step == 4 and rank == 0)); dist.barrier()\n"
        "loss += 9 * (45 <= step < 48 or step >= 60)\n"
    )
    settings = ["watchdog.hang_seconds=3", "numerics.divergence_steps=10"]
    run.start("toy", TWO_RANKS, COLD, *settings, script=script.command).finish(1)
    assert [warning.partition(",")[0] for warning in run.warnings()] == ["at step 45", "at step 60"]
    assert outcomes(run) == [("numerics", None, [], "stop")]
    assert "since step 60" in run.output
    assert run.report()["seconds"]["saving"] >= 4.5, "the pause"
