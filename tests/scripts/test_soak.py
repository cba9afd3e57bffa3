"""A short soak, and that each of its checks can fail."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from outlast.run.journal import events as ev

SCRIPTS = Path(__file__).parents[2] / "scripts"
sys.path.append(str(SCRIPTS / "checks"))

from soak import checks, leaks  # noqa: E402
from soak.faults import KINDS  # noqa: E402
from soak.plan import draw_plan  # noqa: E402
from soak.ports import Ports  # noqa: E402
from soak.sites import Local  # noqa: E402
from soak.trial import Hit, Notes  # noqa: E402
from soak.workloads import WORKLOADS  # noqa: E402


@pytest.mark.slow
def test_a_short_soak_meets_the_bar(tmp_path):
    options = ["--sites=local", "--seed=43", "--runs=1", "--faults=6", f"--keep={tmp_path}"]
    ended = subprocess.run([SCRIPTS / "soak", *options], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert int(re.search(r"(\d+) of 7 planned faults", ended.stdout)[1]) >= 5
    assert ended.stdout.count("| 1 | 0 | 0 |\n") >= 1 + len(checks.CHECKS)


def test_a_seed_gives_one_plan_which_has_only_what_its_site_can_do():
    plan = draw_plan("slurm", 1, 300, ["mounts"])
    assert plan == draw_plan("slurm", 1, 300, ["mounts"]) != draw_plan("slurm", 2, 300, ["mounts"])
    assert len(plan.faults) == 300 and {fault.kind for fault in plan.faults} == KINDS.keys()
    assert {KINDS[fault.kind].needs for fault in draw_plan("local", 1, 300, []).faults} == {""}


def test_eight_runs_have_every_workload_on_both_sites():
    plans = [draw_plan(("local", "slurm")[seed % 2], seed, 30, []) for seed in range(61, 69)]
    assert len({(plan.site, plan.workload) for plan in plans}) == 2 * len(WORKLOADS)


def test_the_soaks_agents_see_their_own_port_go_down(tmp_path):
    ports = Ports(tmp_path, ["node0", "node1"])
    ports.take_down("node1")
    look = (
        "from outlast.launch.health.monitor import HealthMonitor\n"
        "from outlast.run.settings.schema import Health\n"
        "print([each.message for each in HealthMonitor(Health(), 0).poll()])"
    )

    def seen_by(node):
        command = [sys.executable, "-c", look, "outlast.launch.agent", node, "host", "port"]
        return subprocess.check_output(command, env=os.environ | ports.environment, text=True)

    assert seen_by("node0") == "[]\n" and "port is active" in seen_by("node1")


def test_a_process_that_is_not_the_runs_is_never_a_target(tmp_path):
    site = Local(tmp_path, [])
    with site.run, subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stranger:
        own = site.run.spawn(["sleep", "infinity"]).process.pid
        site.run.until(site.run.processes)
        assert site.process("node0", own).pid == own
        with pytest.raises(psutil.NoSuchProcess):
            site.process("node0", stranger.pid)


def test_other_losses_a_gap_in_them_or_other_weights_are_a_miss():
    calm = SimpleNamespace(losses=lambda: [3.0, 2.0, 1.0], state=lambda step: "weights")
    calm = checks.Undisturbed(WORKLOADS[0], calm)

    def misses(losses, state="weights"):
        steps = [{"step": step, "loss": loss} for step, loss in losses.items()]
        run = SimpleNamespace(steps=lambda: steps, state=lambda step: state)
        site = SimpleNamespace(run=run, status=lambda: {"step": 2})
        return len(list(checks.same_training(site, Notes(), calm)))

    assert misses({1: 3.0, 2: 2.0}) == 0
    assert misses({1: 3.0, 2: 2.0000001}) == misses({2: 2.0}) == misses({1: 3.0, 2: 2.0}, "") == 1


def test_a_node_is_innocent_unless_it_was_just_harmed():
    def misses(hit, *later, history=()):
        events = [ev.NodeExcluded("a", "silent", t=1010), *later]
        return len(list(checks.unfair_exclusions(events, [hit], history)))

    killed = Hit("kill an agent", "a", "singly", 1000, 1000, on_home=False)
    assert misses(killed, history=["a"]) == 0
    assert misses(killed, history=["b"]) == 1
    assert misses(replace(killed, began=0, ended=0)) == 1
    assert misses(replace(killed, kind="pause an agent")) == 1
    assert misses(replace(killed, node="b")) == 1
    assert misses(replace(killed, node="b"), ev.NodeReadmitted("a", "fit", t=1020)) == 0
    cut_off = replace(killed, kind="cut a link", node="b", on_home=True)
    assert (misses(cut_off, history=["b"]), misses(cut_off, history=["a"])) == (0, 1)
    assert misses(cut_off, ev.Restored(2, 9, "disk", "cpu", "", 1, "", 1, 1)) == 1


@pytest.mark.parametrize(
    ("wall", "productive", "restart", "misses"),
    [
        (100, 60, 40, 0),
        (100, 60, 39, 1),
        (90, 60, 30, 1),
        (105, 60, 45, 1),
        (100, 70, 30, 1),
        (100, -1, 101, 1),
    ],
)
def test_seconds_must_add_up_and_agree_with_what_was_seen(wall, productive, restart, misses):
    report = {"wall_seconds": wall, "seconds": {"productive": productive, "restart": restart}}
    seen = Notes(asked=999, began=1000, unfinished=1099.5, finished=1100, idle_seconds=40)
    assert len(list(checks.unaccounted(report, seen))) == misses


def test_a_real_leak_of_file_handles_or_memory_is_seen(tmp_path):
    leaky = "kept = [input(), *(open('/dev/null') for _ in range(9)), b'x' * 30_000_000]; print()"
    command = [sys.executable, "-uc", f"print(); {leaky}; input()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        site = SimpleNamespace(home=lambda: None, process=lambda node, pid: psutil.Process(pid))
        status, readings = {"nodes": [], "supervisor_pid": child.pid}, []
        for _ in range(2):
            child.stdout.readline()
            readings += leaks.read_holdings(site, status)
            child.stdin.write(b"\n")
            child.stdin.flush()
    handles, memory = leaks.leaks(readings)
    assert handles == "the supervisor grew by 9 file handles" and memory.endswith(" MB")
