import json

import pytest

from outlast.run import requests
from outlast.run.journal import events as ev
from support.cluster import ClusterRun, start_cluster
from support.runs import OUTLAST, TINY

pytestmark = pytest.mark.slow


def test_a_queued_run_takes_requests_and_a_milestone_waits_for_its_slurm_job():
    with start_cluster(nodes=2) as cluster, ClusterRun(cluster) as run:
        evaluate = cluster.work / "evaluate.sbatch"
        evaluate.write_text('#!/bin/sh\nls "$3" >"$1/seen"\nexit 3\n')
        command = json.dumps(["sbatch", "--hold", "--job-name=evaluate", str(evaluate)])
        saves = f"every_steps: 5, keep: 1, milestone_every_steps: 7, milestone_command: {command}"
        options = [*TINY, "train.steps=12", f"checkpoint={{{saves}}}", "slurm.options=[--hold]"]

        # As a teammate's `outlast stop` does, who cannot cancel the job.
        job = run.submit(*options)
        requests.leave(run.directory, requests.StopJob(job))
        cluster.login("scontrol", "release", job)
        cluster.until_empty()
        assert (run.status()["state"], run.events(ev.Launched)) == ("stopped", [])

        job = run.submit(*options)
        said = cluster.login(OUTLAST, "change", run.path, "--from", 10, "train.steps=13")
        assert "when it next starts" in said
        cluster.login("scontrol", "release", job)
        run.until(lambda: run.events(ev.Ended)[-1].state == "finished")
        assert run.directory.checkpoints.steps() == [7, 13]

        cluster.until(lambda: job not in cluster.jobs("running,completing"))
        (held,) = cluster.jobs("pending")
        cluster.login("scontrol", "release", held)
        cluster.until_empty()
        assert "manifest.json" in (run.path / "seen").read_text()
        cluster.login(OUTLAST, "change", run.path, "--cool-down", 1)
        run.submit(*options[:-1], "checkpoint.milestone_every_steps=0")
        cluster.until_empty()
        assert run.directory.checkpoints.steps() == [14]
        assert f"the job for step 7 failed: job {held} ended as FAILED" in run.notices()
