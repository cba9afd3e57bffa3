import json
import os
import subprocess

import pytest

from outlast.report.status import read_status, status_text
from outlast.run import requests
from outlast.run.directory import RunDirectory
from outlast.run.errors import UserError
from outlast.run.journal import events as ev
from outlast.run.journal.state import RunState
from outlast.run.journal.writing import Journal
from outlast.run.system.processes import ProcessId
from support.journals import running
from support.runs import OUTLAST
from support.scripted_run import ScriptedRun, settings_for


def status(run):
    return read_status(RunDirectory.existing(run))


def submit(run, job, time):
    (run / "journal").mkdir(exist_ok=True)
    (run / "submitted.json").write_text(json.dumps({"version": 1, "job": job, "time": time}))


def test_a_submitted_run_is_queued_before_it_has_a_segment(tmp_path):
    submit(tmp_path, "41", 5.0)
    assert status_text(status(tmp_path)) == "queued at step 0, attempt 0 (job 41)"


@pytest.mark.parametrize(
    ("job", "time", "state"),
    [("42", 2e6, "queued"), ("40", 5.0, "stopped"), ("41", 2e6, "stopped")],
)
def test_only_a_job_that_has_not_started_is_queued(tmp_path, job, time, state):
    running(job="41").train(3).end("stopped").write(tmp_path)
    submit(tmp_path, job, time)
    assert status(tmp_path).as_json().items() >= {"state": state, "step": 3, "ranks": []}.items()


def test_a_run_that_waits_for_its_successor_is_queued(tmp_path):
    assert status(running().end("queued").write(tmp_path)).state == "queued"


@pytest.mark.parametrize(
    ("answer", "state"), [(True, "queued"), (None, "queued"), (False, "stopped")]
)
def test_a_job_that_slurm_no_longer_has_is_not_queued(tmp_path, answer, state):
    submit(tmp_path, "41", 5.0)
    found = read_status(RunDirectory(tmp_path), lambda run, job: answer)
    assert (found.state, found.in_queue) == (state, answer)
    assert ("job 41 left the queue" in status_text(found)) == (answer is False)


def test_a_job_that_ran_while_slurm_was_asked_was_not_cancelled(tmp_path):
    def has_job(run, job):
        running(job=job).train(3).end().write(tmp_path)
        return False

    submit(tmp_path, "41", 5.0)
    assert read_status(RunDirectory(tmp_path), has_job).state == "finished"


def test_a_damaged_submission_is_named(tmp_path):
    submit(tmp_path, "41", "noon")
    with pytest.raises(UserError, match=r"submitted\.json"):
        status(tmp_path)


def test_a_run_with_no_pulse_is_lost(tmp_path):
    running().train(3).write(tmp_path)
    os.utime(tmp_path / "journal" / "0001", (0, 0))
    assert status(tmp_path).as_json().items() >= {"state": "lost", "ranks": []}.items()


def test_a_live_run_shows_its_nodes_and_ranks_until_its_supervisor_goes(tmp_path):
    story = running().train(3).fail(0, "node_lost", "swap", ["node1"])
    story.launch(1, ["node0", "node2"]).restore(3).train(1)
    story.events[0].supervisor = ProcessId.current()
    journal = Journal(tmp_path / "journal", 1, RunState(), lambda event: None)
    for event in story.events:
        journal.write(event)
    assert journal.sync()
    (tmp_path / "requests").mkdir()
    (tmp_path / "requests" / "stop").touch()
    found = status(tmp_path).as_json()
    journal.close()
    assert [request["kind"] for request in found["requests"]] == ["stop"]
    assert (found["state"], found["step"], found["attempt"]) == ("training", 4, 2)
    assert found["supervisor_pid"] == os.getpid()
    assert [node["role"] for node in found["nodes"]] == ["active", "excluded", "active"]
    assert found["ranks"][1] == {
        "rank": 1,
        "node": "node2",
        "pid": 7,
        "step": 4,
        "phase": "training",
    }
    assert status(tmp_path).as_json().items() >= {"state": "lost", "requests": []}.items()


def test_requests_show_until_they_are_answered(tmp_path):
    run, me = RunDirectory(tmp_path), requests.user_name(os.getuid())
    answered = requests.leave(run, requests.Save())
    rewind = requests.leave(run, requests.Rewind(1000, (1190, 1230)))
    requests.leave(run, requests.Change({"optimizer.lr": 0.001}, cool_down=50))
    requests.leave(run, requests.Swap("node1\nfinished"))
    requests.leave(run, requests.RecordNorms())
    (run.requests / requests.leave(run, requests.Save())).write_text("[]")
    running().add(ev.Answered(answered, me, True, "saved")).end("queued").write(tmp_path)
    found = status(tmp_path)
    first = {"name": rewind, "by": me, "kind": "rewind", "step": 1000, "skip": [1190, 1230]}
    assert json.loads(json.dumps(found.as_json()))["requests"][0] == first
    lines = status_text(found).splitlines()[1:]
    assert lines[1].endswith(f" ({me}, requests/{rewind})")
    assert [line.partition(f" ({me}")[0] for line in lines] == [
        "5 requests waiting",
        "  rewind to step 1,000, skipping the batches of 1,190 to 1,230",
        "  change from the next step: optimizer.lr=0.001, cool down over 50 steps",
        "  swap node1\\nfinished",
        "  norms",
        "  no request: it cannot be read: Expected `object`, got `array`",
    ]


def test_requests_that_may_not_be_read_are_not_taken_for_none(tmp_path, monkeypatch):
    def refuse(folder):
        raise PermissionError

    monkeypatch.setattr(requests, "look_again", refuse)
    found = status(running().end().write(tmp_path))
    assert found.as_json()["requests"] is None and "may not read" in status_text(found)


def test_watching_through_a_pipe_prints_each_change_until_the_run_ends(tmp_path):
    run = ScriptedRun(settings_for(tmp_path / "run"))
    run.launch()
    run.train(3)
    command = [OUTLAST, "status", tmp_path / "run", "--watch"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watcher:
        first = watcher.stdout.readline()
        run.end()
        rest = watcher.stdout.read()
    assert first.startswith("training at step 3") and "finished at step 3" in rest


@pytest.mark.parametrize("asked", [True, False])
def test_the_reason_is_shown_unless_the_stop_was_asked_for_whatever_its_words(tmp_path, asked):
    reason = "by ada" if asked else "as asked by nobody"
    found = status(running().add(ev.Ended("stopped", reason, asked=asked)).write(tmp_path))
    assert found.stopped_as_asked == asked
    assert (reason in status_text(found)) == (not asked)
    assert "stopped_as_asked" not in found.as_json()
