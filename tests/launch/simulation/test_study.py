import json
import subprocess
import sys
from pathlib import Path

import pytest

from outlast.launch.simulation.costs import parse_costs, settle_costs
from outlast.launch.simulation.faults import DAY, read_trace
from outlast.launch.simulation.replay import replay
from outlast.launch.simulation.study import AS_CONFIGURED, Failures, load_at_any_size, plan_study
from outlast.report.ledger import Ledger
from outlast.run.errors import UserError
from outlast.run.plan.cards import find_card
from support.journals import running

FIXED_SIZE = "slurm.options=[--nodes=132]"


def simulate(*arguments):
    command = [Path(sys.executable).with_name("outlast"), "simulate", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.fixture
def trace(tmp_path):
    rows = [
        ("a", 1.0, "start", "GPU"),
        ("a", 1.5, "start", "NIC"),  # while it is out of service
        ("a", 2.0, "end", "GPU"),
        ("a", 2.5, "end", "NIC"),
        ("b", 3.0, "start", "Fan"),
        ("b", 3.0, "end", "Fan"),
        ("b", 9.0, "start", "NIC"),
    ]
    entries = [
        {"node_id": n, "event_time": t, "event_type": f"fault_{e}", "fault_type": {"Class": part}}
        for n, t, e, part in rows
    ]
    (path := tmp_path / "trace.json").write_text(json.dumps(entries))
    return path


def test_a_trace_is_replayed_at_its_own_times(trace):
    found = json.loads(simulate("toy", "cluster.nodes=2", "--trace", trace, "--json"))
    incidents = [(round(each["noticed_at"] / DAY), each["cause"]) for each in found["incidents"]]
    assert incidents == [(1, "gpu_hardware"), (3, "node_lost"), (9, "interconnect")]
    assert found["wall_seconds"] == pytest.approx(10 * DAY)


def test_a_trace_keeps_its_rate_on_more_nodes_and_for_longer(trace):
    faults = read_trace(trace, servers=4).faults(nodes=400, seconds=30 * DAY, seed=1)
    assert len(faults) == 3 * 100 * 3
    assert len({fault.at for fault in faults}) == len(faults)


def test_the_policies_meet_the_same_faults_and_differ_as_they_should():
    costs = "--assume", "snapshot=1", "--assume", "write=120", "--assume", "queue=1800"
    own_nodes = "cluster.spares=4", "slurm.replenish=false", FIXED_SIZE
    found = json.loads(simulate("llama3-30b", *own_nodes, "--mttf-days", "0.33", *costs, "--json"))
    ettr = {each["policy"]: each["ettr"] for each in found["policies"]}
    assert found["ettr"] == ettr["as configured"] > ettr["disk only"] + 0.005
    assert ettr["as configured"] > ettr["no shrinking"] > ettr["no spares or shrinking"]
    assert found["mttf_seconds"]["low"] < 0.33 * DAY < found["mttf_seconds"]["high"]
    assert found["assumptions"]["costs"]["queue"] == {"seconds": 1800, "source": "given"}
    assert sum(found["seconds"].values()) == pytest.approx(found["wall_seconds"])


def test_the_30b_keeps_its_goodput_with_spare_jobs_and_most_of_it_by_moving():
    def goodput(*overrides):
        settings = load_at_any_size("llama3-30b", overrides)
        study = plan_study(settings, find_card("h100"), parse_costs(["queue=1800"]), Failures(0.33))
        return Ledger.of(replay(study.scenarios[AS_CONFIGURED])).goodput

    unchecked, no_spare_jobs = "numerics.replay_every_steps=0", "slurm.replenish=false"
    best, moving = goodput(unchecked), goodput(unchecked, no_spare_jobs)
    assert best > 0.993 > moving > 0.98 > 0.95 > goodput(unchecked, no_spare_jobs, FIXED_SIZE)
    assert 0 < best - goodput() < 0.005  # the checks for silent corruption, which are on by default


def test_the_drill_is_simulated_with_a_runs_costs_which_are_printed(tmp_path):
    running().train(9, 2).fail(1).launch(6).restore(9).train(2, 2).end().write(tmp_path)
    text = simulate("drill", "--costs-from", tmp_path, "--html", tmp_path / "page.html")
    words = " ".join(text.split())
    assert "restart 6 s measured in" in words
    assert "steps 160," in words and "3 failures" in words
    assert "Assumptions" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("time", "seconds"), [("'90'", 5400), ("'90:30'", 5430), ("'4:00:00'", 14_400), ("1-2", 93_600)]
)
def test_the_time_limit_is_the_jobs(time, seconds):
    settings = load_at_any_size("toy", [f"slurm.time={time}", "slurm.save_seconds=100"])
    assert settle_costs(settings, find_card("h100"), {})["time_limit"][0] == seconds - 100


def test_the_batch_grows_with_the_nodes_only_where_it_must():
    assert load_at_any_size("llama3-30b", ["cluster.nodes=2048"]).train.global_batch == 16_384
    assert load_at_any_size("llama3-30b", ["cluster.nodes=256"]).train.global_batch == 1024
    with pytest.raises(UserError, match=r"train\.global_batch"):
        load_at_any_size("llama3-30b", ["cluster.nodes=2048", "train.global_batch=1024"])


@pytest.mark.parametrize(
    ("failures", "assume", "overrides", "message"),
    [
        ({"mttf_days": 0}, [], [], "--mttf-days 0"),
        ({"mttf_days": float("nan")}, [], [], "--mttf-days nan"),
        ({"mttf_days": 1e-9}, [], [], "lower --days"),
        ({"mttf_days": 1, "trace": Path("a")}, [], [], "not both"),
        ({"trace": Path("missing.json")}, [], [], "cannot read missing.json"),
        ({"trace": Path(__file__)}, [], [], "not a trace"),
        ({}, ["reboot=1"], [], "the costs are step, "),
        ({}, ["restart=-1"], [], "should be seconds"),
        ({}, ["time_limit=60"], [], "no time to train"),
        ({}, [], ["faults=[{kind: nan, step: 3, rank: 0}]"], "cannot be simulated"),
    ],
)
def test_bad_input_is_named(failures, assume, overrides, message):
    with pytest.raises(UserError, match=message):
        settings = load_at_any_size("toy", overrides)
        plan_study(settings, find_card("h100"), parse_costs(assume), Failures(**failures))
