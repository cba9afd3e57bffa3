"""What `status` says of training, checkpoints, incidents and waiting jobs."""

import json
import time

import pytest

from outlast.report.status import ask_why_jobs_wait, read_status, status_text, with_waiting_jobs
from outlast.run.directory import RunDirectory
from outlast.run.journal import events as ev
from outlast.run.journal import reading
from outlast.run.journal.state import RunState
from outlast.run.journal.writing import Journal
from outlast.run.settings import Settings
from outlast.run.system.processes import ProcessId
from support.journals import GONE, Story, running


@pytest.fixture
def live(tmp_path):
    """Gives the status of a story whose supervisor is alive, through the real writer."""
    journal = Journal(tmp_path / "journal", 1, RunState(), lambda event: None)

    def status(story):
        story.events[0].supervisor = ProcessId.current()
        for event in story.events:
            journal.write(event, event.t)
        assert journal.sync()
        return read_status(RunDirectory(tmp_path))

    yield status
    journal.close()


def ended(story, folder):
    return read_status(RunDirectory(story.write(folder))).as_json()


def to_step_100(story):
    for event in story.events:
        if isinstance(event, ev.Launched):
            event.last_step = 100
    return story


def test_a_run_that_trains(live, monkeypatch):
    story = running().train(30, 9).add(ev.Saved(30, 1, 1)).train(19, 2).train(1, 2, save=2)
    status = live(to_step_100(story))
    monkeypatch.setattr(time, "time", lambda: story.now + 3)
    wanted = {
        "state": "training",
        "loss": 1 / 50,
        "tokens_per_second": 2.5,
        "mfu": 0.125,
        "last_step": 100,
        "seconds_left": pytest.approx(50 * 2.1),
        "seconds_since_step": 3,
        "checkpoint_step": 30,
        "seconds_since_checkpoint": 45,
        "spares": 1,
        "pending_jobs": [],
        "last_incident": None,
    }
    found = json.loads(json.dumps(status.as_json()))
    assert {name: found[name] for name in wanted} == wanted
    assert status_text(status).splitlines()[:5] == [
        "training at step 50, attempt 1",
        "last step   3.0 s ago, loss 0.0200, 2.5 tokens/s, MFU 12.5%",
        "left        1.8 min of training, to step 100",
        "checkpoint  step 30, 45.0 s ago",
        "nodes       2 of 2 active, 1 spare",
    ]
    monkeypatch.setattr(time, "time", lambda: story.now - 60)
    assert status.as_json()["seconds_since_step"] == 0, "this host's clock is behind"


def test_a_run_that_recovers_keeps_the_speed_of_the_ranks_that_made_its_last_step(live):
    story = running().train(9).fail(1, "node_lost", "shrink", ["node1"]).launch(1, ["node0"])
    found = live(story).as_json()
    assert (found["state"], found["loss"], found["mfu"]) == ("recovering", 1 / 9, 0.5)


def test_the_loss_of_a_step_that_was_undone_is_not_shown(tmp_path):
    story = running().train(5).add(ev.Saved(5, 1, 1)).train(5).add(ev.Saved(10, 1, 1))
    assert ended(story.end("stopped"), tmp_path)["loss"] == 1 / 10
    found = ended(to_step_100(story.offline(ev.Rewound(5, 1))), tmp_path)
    assert (found["loss"], found["seconds_left"]) == (None, 95)
    assert (found["checkpoint_step"], found["seconds_since_checkpoint"]) == (5, None)
    story.offline(ev.Changed(6, {"train.steps": 50}))
    assert ended(story, tmp_path)["seconds_left"] == 45


@pytest.mark.parametrize("ending", ["queued", "stopped", "failed"])
def test_a_run_with_no_supervisor_keeps_its_figures_but_has_no_spares(ending, tmp_path):
    story = running(job="7").train(4).add(ev.SpareJobSubmitted("8")).end(ending)
    found = ended(story, tmp_path)
    assert (found["state"], found["loss"], found["tokens_per_second"]) == (ending, 0.25, 10)
    assert (found["spares"], found["pending_jobs"], found["checkpoint_step"]) == (0, [], None)


def test_an_incident_names_the_nearest_log_and_a_planned_one_hides_no_failure(tmp_path):
    story = running().train(3).fail(1, "hang").launch().restore(3).train(2)
    story.fail(0, "none", "grow", planned=True).end("stopped")
    run = RunDirectory(tmp_path)
    assert ended(story, tmp_path)["last_failure"]["log"] is None
    run.rank_log(1, 1).parent.mkdir(parents=True)
    for log in (run.rank_log(1, 1).parent, run.node_log("node1"), run.rank_log(1, 1)):
        log.touch()
        found = ended(story, tmp_path)
        assert found["last_failure"]["log"] == str(log)
    assert (found["last_failure"]["cause"], found["last_incident"]["action"]) == ("hang", "grow")
    assert str(log) in status_text(read_status(run))


def test_waiting_jobs_have_slurms_reasons(live, tmp_path):
    story = running(job="7")
    for job in ("8", "9", "10"):
        story.add(ev.SpareJobSubmitted(job))
    story.add(ev.SpareJobStarted("8", "ready")).add(ev.NodeJoined("ready", GONE))
    status = live(story.add(ev.SpareJobStarted("9", "late")))
    assert ask_why_jobs_wait(RunDirectory(tmp_path), status, lambda _, ids: ids) == ["7", "9", "10"]
    found = with_waiting_jobs(status, {"10": "Priority", "11": "Dependency"}).as_json()
    checked, spare, successor = found["pending_jobs"]
    assert (checked["job"], found["spares"]) == ("9", 2) and "late" in checked["reason"]
    assert spare == {"job": "10", "purpose": "spare", "reason": "Priority"}
    assert successor == {"job": "11", "purpose": "successor", "reason": "Dependency"}
    silent = with_waiting_jobs(status, None)
    assert silent.slurm_is_silent and "spare job 10" in status_text(silent)


def test_a_full_size_job_is_not_taken_for_the_successor(live):
    status = live(running(job="7").add(ev.MoveQueued("9")))
    jobs = with_waiting_jobs(status, {"8": "Dependency", "9": "Resources"}).pending_jobs
    assert [(each.purpose, each.reason) for each in jobs] == [
        ("full_size", "Resources"),
        ("successor", "Dependency"),
    ]


def test_slurm_is_not_asked_about_a_run_that_can_have_no_job(live, tmp_path):
    assert ask_why_jobs_wait(RunDirectory(tmp_path), live(running()), None) == {}


def test_a_large_run_in_trouble_fits_one_screen(live):
    story = Story(Settings.model_validate({"cluster": {"nodes": 8, "spares": 120}})).start(job="7")
    story.launch().restore(0).train(3).add(ev.Saved(3, 1, 1))
    story.fail(nodes=[f"node{n}" for n in range(40)]).fail(planned=True)
    for job in range(40):
        story.add(ev.SpareJobSubmitted(str(100 + job)))
    text = status_text(with_waiting_jobs(live(to_step_100(story)), {"8": "Dependency"}))
    assert len(text.splitlines()) <= 24 and "successor 8" in text


def test_it_reads_only_the_end_of_a_long_journal(live, tmp_path, monkeypatch):
    story = running().train(3).fail(1, "hang").launch().restore(3).add(ev.Saved(3, 1, 1))
    live(story.train(30_000))
    run, decoded, decode = RunDirectory(tmp_path), [], reading._decode_event
    monkeypatch.setattr(reading, "_decode_event", lambda *a: decoded.append(a) or decode(*a))
    found = read_status(run)
    assert len(decoded) < 15_000
    (run.journal / "0001" / "fold.json").unlink()
    assert read_status(run) == found and len(decoded) > 30_000
    assert (found.last_incident.incident.cause, found.training.checkpoint_step) == ("hang", 3)
