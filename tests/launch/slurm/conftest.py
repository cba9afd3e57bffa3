import os
import shlex
import shutil
import tempfile
from pathlib import Path

import pytest

from outlast.launch.scheduler import Exclusions
from outlast.launch.slurm import commands
from outlast.launch.slurm.batch_script import SUBMISSION
from outlast.launch.slurm.job_chain import JobChain
from outlast.launch.slurm.queue import find_job
from outlast.launch.slurm.submission import Submission
from outlast.run.directory import RunDirectory
from outlast.run.settings import load_settings
from outlast.run.system.backoff import Backoff
from support.cluster import SCRIPT, start_cluster

# A job that resizes another goes on to its work, with Slurm's own commands. Any other sleeps.
# It ends on SIGTERM, but not while a file says to stay, as a job that saves does.
IDLE = (
    "case $SLURM_JOB_NAME in outlast-resize*) PATH=/usr/bin; exit; esac; "
    "trap warned=1 TERM; while test -z $warned || test -e saving; do sleep .1 || :; done; exit"
)


class Site:
    """A job that only sleeps, for which this process calls the cluster's commands."""

    def __init__(self, cluster, monkeypatch):
        self.cluster, self.folder = cluster, Path(tempfile.mkdtemp(dir=cluster.work))
        self._path, self._monkeypatch = os.environ["PATH"], monkeypatch
        for name in ("sbatch", "squeue", "scontrol", "scancel", "sinfo", "srun"):
            self.wrap(name)
        monkeypatch.setenv("CLUSTER_DIR", cluster.environment["CLUSTER_DIR"])
        monkeypatch.setenv("PATH", f"{self.folder}:{self._path}")
        monkeypatch.setattr(commands, "BACKOFF", Backoff(0.01, 0.01))
        monkeypatch.chdir(self.folder)
        self.saving = self.folder / "saving"

    def start(self, *overrides):
        self.running(self.submit(*overrides))
        self._monkeypatch.setenv("SLURM_JOB_ID", self.job)
        self._monkeypatch.setenv(SUBMISSION, str(self.submission.folder))
        return self

    def submit(self, *overrides):
        own = [f"slurm.setup=['{IDLE}']", "recovery.max_restarts=1", "slurm.options=[--exclude=n4]"]
        self.settings = load_settings("toy", [*own, *overrides])
        self.submission = Submission.next_of(RunDirectory.of(self.settings))
        self.submission.freeze(self.settings, [])
        self.job = self.submission.submit(Exclusions())
        return self.job

    def wrap(self, name, line="REAL"):
        real = shlex.join([str(SCRIPT), "root", shutil.which(name, path=self._path)]) + ' "$@"'
        (self.folder / name).write_text(f"#!/bin/sh\n{line.replace('REAL', real)}\n")
        (self.folder / name).chmod(0o755)

    def running(self, job):
        """And past the line that traps SIGTERM."""
        self.until_state(job, "RUNNING")
        node = self.cluster.job(job, "BatchHost")
        self.cluster.until(lambda: "sleep .1" in self.cluster.do("on", node, "ps", "-eo", "args"))
        return job

    def until_state(self, job, state):
        self.cluster.until(lambda: self.cluster.job(job, "State") == state)

    def jobs(self, states="all"):
        return [job for job in self.cluster.jobs(states) if int(job) >= int(self.job)]

    def preempt(self):
        urgent = self.cluster.sbatch("-purgent", "-N4", "--exclusive", "--wrap=sleep infinity")
        self.cluster.until(lambda: find_job(self.job).ending(restarts=0))
        return urgent

    def chain(self, job=None):
        """The chain as this job sees it, or else as the first job does."""
        return JobChain(self.settings, self.submission, job or self.job, restarts=0)


@pytest.fixture(scope="module")
def shared_cluster():
    with start_cluster() as cluster:
        yield cluster


@pytest.fixture
def empty_site(shared_cluster, monkeypatch):
    yield (site := Site(shared_cluster, monkeypatch))
    site.saving.unlink(missing_ok=True)
    shared_cluster.clear()


@pytest.fixture
def site(empty_site):
    return empty_site.start()
