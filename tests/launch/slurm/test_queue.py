"""Reading squeue's answers, from a stand-in."""

from pathlib import Path

import pytest

from outlast.launch.slurm import queue
from outlast.launch.slurm.commands import SlurmRefused
from outlast.run.directory import RunDirectory


def refusing(message):
    def call(*command):
        raise SlurmRefused(message)

    return call


def test_each_task_of_an_array_has_a_state_and_a_banner_has_none(monkeypatch):
    answer = "Maintenance on Monday\n8\x1fCOMPLETED\x1f\n9\x1fFAILED\x1f\n"
    monkeypatch.setattr(queue, "call", lambda *command: answer)
    assert queue.job_states("7") == ["COMPLETED", "FAILED"]


def test_only_an_unknown_id_means_that_the_job_is_forgotten(monkeypatch):
    monkeypatch.setattr(queue, "call", refusing("Invalid job id specified"))
    assert (queue.job_states("7"), queue.find_job("7")) == ([], None)
    monkeypatch.setattr(queue, "call", refusing("Access denied"))
    with pytest.raises(SlurmRefused, match="denied"):
        queue.job_states("7")


def test_a_users_own_script_in_the_jobs_folder_is_no_job_of_the_run(monkeypatch):
    scripts = "0001/train.sbatch", "evaluate.sbatch", "0001/evaluate.sbatch", "0002/train.sbatch"
    rows = [
        {"JobID": str(number), "State": "PENDING", "Command": f"/run/jobs/{script}"}
        for number, script in enumerate(scripts)
    ]
    monkeypatch.setattr(queue, "_jobs", lambda *filters: list(map(queue.JobRecord, rows)))
    assert [job["JobID"] for job in queue.jobs_from(Path("/run/jobs"))] == ["0", "3"]


def test_only_the_runs_own_waiting_jobs_are_explained(tmp_path, monkeypatch):
    (tmp_path / "run/jobs").mkdir(parents=True)
    (tmp_path / "link").symlink_to("run")
    run = RunDirectory(tmp_path / "link")
    jobs = {
        "1": ("run/jobs/0001/train.sbatch /a/b", "Licenses"),
        "2": ("run/jobs/0001/resize.sbatch", "BeginTime"),
        "3": ("other/jobs/0001/train.sbatch", "Priority"),
        "4": ("run/jobs/0001/spare.sbatch", "None"),
    }
    records = [
        queue.JobRecord({"JobID": job, "Command": f"{tmp_path}/{script}", "Reason": reason})
        for job, (script, reason) in jobs.items()
    ]
    monkeypatch.setattr(queue, "call_once", lambda *command, seconds: "")
    monkeypatch.setattr(queue, "_records", lambda output: records)
    assert queue.waiting_jobs(run, ["4"]) == {"1": "Licenses", "4": None}
    monkeypatch.setattr(queue, "call_once", lambda *command, seconds: refusing("down")())
    assert queue.waiting_jobs(run, ["4"]) is None
