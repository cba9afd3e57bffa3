import json
import os

import pytest

from outlast.report.status import read_status, status_text
from outlast.run.directory import RunDirectory
from outlast.run.errors import UserError
from outlast.run.journal.state import RunState
from outlast.run.journal.writing import Journal
from outlast.run.processes import ProcessId
from support.journals import running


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
    assert status(tmp_path).items() >= {"state": state, "step": 3, "ranks": []}.items()


def test_a_run_that_waits_for_its_successor_is_queued(tmp_path):
    assert status(running().end("queued").write(tmp_path))["state"] == "queued"


@pytest.mark.parametrize(
    ("answer", "state"), [(True, "queued"), (None, "queued"), (False, "stopped")]
)
def test_a_job_that_slurm_no_longer_has_is_not_queued(tmp_path, answer, state):
    submit(tmp_path, "41", 5.0)
    found = read_status(RunDirectory(tmp_path), lambda run, job: answer)
    assert (found["state"], found["in_queue"]) == (state, answer)
    assert ("job 41 left the queue" in status_text(found)) == (answer is False)


def test_a_job_that_ran_while_slurm_was_asked_was_not_cancelled(tmp_path):
    def has_job(run, job):
        running(job=job).train(3).end().write(tmp_path)
        return False

    submit(tmp_path, "41", 5.0)
    assert read_status(RunDirectory(tmp_path), has_job)["state"] == "finished"


def test_a_damaged_submission_is_named(tmp_path):
    submit(tmp_path, "41", "noon")
    with pytest.raises(UserError, match=r"submitted\.json"):
        status(tmp_path)


def test_a_run_with_no_pulse_is_lost(tmp_path):
    running().train(3).write(tmp_path)
    os.utime(tmp_path / "journal" / "0001", (0, 0))
    assert status(tmp_path).items() >= {"state": "lost", "ranks": []}.items()


def test_a_live_run_shows_its_nodes_and_ranks_until_its_supervisor_goes(tmp_path):
    story = running().train(3).fail(0, "node_lost", "swap", ["node1"])
    story.launch(1, ["node0", "node2"]).restore(3).train(1)
    story.events[0].supervisor = ProcessId.current()
    journal = Journal(tmp_path / "journal", 1, RunState(), lambda event: None)
    for event in story.events:
        journal.write(event)
    assert journal.sync()
    found = status(tmp_path)
    journal.close()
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
    assert status(tmp_path)["state"] == "lost"
