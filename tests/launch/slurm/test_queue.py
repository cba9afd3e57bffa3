"""Reading squeue's answers, from a stand-in."""

from pathlib import Path

import pytest

from outlast.launch.slurm import queue
from outlast.launch.slurm.commands import SlurmRefused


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
