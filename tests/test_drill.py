"""The drill, as the README runs it, against a run that nothing disturbs."""

import math
import time
from collections import Counter
from importlib import resources
from pathlib import Path

import psutil
import pytest

from outlast.run.journal import events as ev
from support.runs import Run, outlast

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def drill(tmp_path_factory):
    with Run(tmp_path_factory.mktemp("drill") / "run") as run:
        run.shared_memory = set(Path("/dev/shm").iterdir())
        began = time.time()
        run.start("drill").until_step()
        run.live_status = run.status()
        pids = {process.pid for process in run.processes()}
        run.listening = {
            connection.laddr.ip
            for connection in psutil.net_connections("tcp")
            if connection.pid in pids and connection.status == psutil.CONN_LISTEN
        }
        run.process.wait()
        run.clock = began, time.time()
        yield run.finish()


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    with Run(tmp_path_factory.mktemp("undisturbed") / "run") as run:
        plain = ["faults=[]", "recovery.standby=false", "recovery.fork_ranks=false"]
        plain += ["cluster={nodes: 1, ranks_per_node: 2, spares: 0}"]
        yield run.start("drill", *plain, "checkpoint.memory_every_steps=0").finish()


def test_it_recovers_from_each_fault(drill):
    incidents = drill.report()["incidents"]
    assert [(each["cause"], each["rank"], each["nodes"], each["action"]) for each in incidents] == [
        ("crash", 1, [], "restart"),
        ("hang", 0, [], "restart"),
        ("node_lost", None, ["node1"], "swap"),
    ]
    assert all(each["evidence"] and each["downtime_seconds"] > 0 for each in incidents)
    assert [each.source for each in drill.events(ev.Restored)] == ["start", *["memory"] * 3]


def test_losses_and_weights_equal_an_undisturbed_runs_exactly(drill, undisturbed):
    assert len(drill.losses()) == 160
    assert drill.losses() == undisturbed.losses()
    assert drill.state() == undisturbed.state()
    assert undisturbed.report()["incidents"] == []


def test_the_loss_falls_well_below_that_of_byte_frequencies(undisturbed):
    counts = Counter(resources.files("outlast.configs").joinpath("sample.txt").read_bytes())
    shares = [count / counts.total() for count in counts.values()]
    entropy = -sum(share * math.log(share) for share in shares)
    assert sum(undisturbed.losses()[-20:]) / 20 < entropy - 0.5


def test_the_seconds_sum_to_the_wall_time_and_agree_with_an_outside_clock(drill):
    report, (began, ended) = drill.report(), drill.clock
    assert sum(report["seconds"].values()) == pytest.approx(report["wall_seconds"])
    assert min(report["seconds"].values()) >= 0
    assert report["wall_seconds"] == pytest.approx(ended - began, rel=0.05)
    assert report["ettr"] == pytest.approx(report["seconds"]["productive"] / report["wall_seconds"])
    assert report["seconds"]["undetected"] >= 4.5  # the hang
    assert all(began < step["ended_at"] < ended for step in drill.steps())


def test_each_start_is_split_into_phases_that_sum_to_the_ledgers_seconds(drill):
    report = drill.report()
    starts, seconds = report["starts"], report["seconds"]
    assert [each["after"] for each in starts] == [None, "crash", "hang", "node_lost"]
    totals = [sum(each["phases"].values()) for each in starts]
    assert (totals[0], sum(totals[1:])) == pytest.approx((seconds["startup"], seconds["restart"]))
    for each in starts:
        assert all(each["phases"][name] > 0 for name in ("launch", "building", "restoring"))
    assert len(drill.events(ev.Starting)) == 4 * 7, "once, though both nodes tell"
    assert "communicators" in drill.output


def test_mfu_is_against_a_measured_peak_and_says_so(drill):
    report = drill.report()
    achieved = report["tokens_per_second"] * report["flops_per_token"]
    warm_up = sum(step["seconds"] for step in drill.steps()) - 160 * report["step_seconds"]
    assert warm_up >= -1e-6
    assert report["tokens_per_second"] == pytest.approx(
        report["tokens"] / 160 / report["step_seconds"]
    )
    # The ranks time the steps, and the supervisor's clock gives the ledger.
    spent = sum(report["seconds"][name] for name in ("productive", "data", "saving"))
    assert report["tokens_per_second"] == pytest.approx(report["tokens"] / spent, rel=0.25)
    assert report["mfu"] == pytest.approx(achieved / (2 * report["peak_flops"]))
    assert "measured" in report["peak_source"]


def test_the_terminal_shows_progress_and_the_result_and_no_upstream_noise(drill):
    for wanted in ("on the CPU", "grad norm", "160/160", "MFU", "ETTR", "hang of rank 0 on node0"):
        assert wanted in drill.output
    for noise in ("Warning", "Traceback", "DEPRECATED"):
        assert noise not in drill.output
    assert "rank 1" in drill.directory.rank_log(1, 1).read_text()


def test_status_shows_nodes_and_ranks(drill):
    live, final = drill.live_status, drill.status()
    assert (live["state"], live["supervisor_pid"]) == ("training", drill.process.pid)
    assert [node["role"] for node in live["nodes"]] == ["active", "active", "spare"]
    assert [(rank["rank"], rank["node"]) for rank in live["ranks"]] == [(0, "node0"), (1, "node1")]
    assert (final["state"], final["step"], final["ranks"]) == ("finished", 160, [])
    assert [node["role"] for node in final["nodes"]] == ["active", "excluded", "active"]


def test_it_listens_on_loopback_only_and_leaves_no_shared_memory(drill):
    assert drill.listening == {"127.0.0.1"}
    assert set(Path("/dev/shm").iterdir()) <= drill.shared_memory


def test_the_hang_leaves_stacks_and_flight_records(drill):
    evidence = drill.directory.evidence(2)
    assert "fault_injection.py" in (evidence / "rank-0.stacks.txt").read_text()
    assert "entries" in (evidence / "rank-1.flight.json").read_text()


def test_the_same_command_leaves_a_finished_run_alone(drill):
    before = len(drill.events())
    assert "already finished" in outlast("run", "drill", f"run.dir={drill.path}").stdout
    assert len(drill.events()) == before


@pytest.mark.parametrize(
    "change", ["run.seed=2", "model.ffn=128", "optimizer.lr=1e-4", "train.global_batch=8"]
)
def test_a_changed_training_setting_is_refused_by_name(drill, change):
    before = drill.directory.settings.read_text()
    result = outlast("run", "drill", f"run.dir={drill.path}", change, status=2)
    assert f"{change.partition('=')[0]} was" in result.stderr
    assert drill.directory.settings.read_text() == before
