"""`outlast score` on runs with no ranks. A supervisor takes them in test_requests.py."""

import json
import subprocess

import pytest

from outlast.run import requests
from outlast.run.control.scoring import record_scores_offline
from outlast.run.directory import RunDirectory
from outlast.run.journal.reading import read_state
from support.in_process import in_process
from support.runs import OUTLAST
from support.scripted_run import ScriptedRun, settings_for


def ended(folder, state):
    settings = settings_for(folder / "run", "wandb.mode=disabled")
    return RunDirectory(ScriptedRun(settings).launch().train(10).save().train(20).end(state).root)


def report_of(run):
    return json.loads(in_process("report", run.root, "--json"))


@pytest.mark.parametrize("state", ["finished", "stopped", "failed"])
def test_a_run_that_has_ended_takes_scores_and_is_otherwise_unchanged(tmp_path, state):
    run = ended(tmp_path, state)
    before = report_of(run)
    rewind = requests.leave(run, requests.Rewind(10))
    assert "2 scores" in in_process("score", run.root, "--step", 10, "a/acc=0.5", "k=v,x=-1e3")
    assert report_of(run) == before | {"scores": {"a/acc": [[10, 0.5]], "k=v,x": [[10, -1000]]}}
    assert read_state(run.journal).ended.reason == "as scripted"
    assert [each.name for each in requests.waiting(run)] == [rewind]


def test_jobs_that_end_together_all_get_their_scores_in(tmp_path):
    run = ended(tmp_path, "finished")
    commands = [[OUTLAST, "score", run.root, "--step", str(n), f"arc={n}"] for n in range(1, 5)]
    assert [job.wait() for job in [subprocess.Popen(each) for each in commands]] == [0] * 4
    assert report_of(run)["scores"] == {"arc": [[n, n] for n in range(1, 5)]}
    assert read_state(run.journal).state == "finished"


def test_scores_wait_for_the_next_job_of_a_queued_run(tmp_path):
    run = ended(tmp_path, "queued")
    assert "when it next starts" in in_process("score", run.root, "--step", 10, "arc=1")
    assert [each.request for each in requests.waiting(run)] == [requests.Score(10, {"arc": 1})]


@pytest.mark.parametrize(
    ("step", "score", "cause"),
    [
        (10, "arc", "is not NAME=VALUE"),
        (10, "=1", "is not NAME=VALUE"),
        (10, "arc=high", "is not NAME=VALUE"),
        (10, "arc=nan", "should be a number"),
        (10, "arc=1e300", "should be a number"),
        (10, "a\x1b[2J=1", "printable"),
        (21, "arc=1", "the run is at step 20"),
    ],
)
def test_bad_scores_are_refused_and_leave_nothing(tmp_path, step, score, cause):
    run = ended(tmp_path, "stopped")
    assert cause in in_process("score", run.root, "--step", step, score, status=2)
    assert (requests.waiting(run), report_of(run)["scores"]) == ([], {})


def test_a_request_is_checked_again_by_whoever_takes_it_in(tmp_path):
    run = ended(tmp_path, "stopped")
    name = requests.leave(run, requests.Score(500, {"arc": 1.0}))
    record_scores_offline(run, run.read_settings())
    assert not read_state(run.journal).answers[name].granted
    assert report_of(run)["scores"] == {}
