"""A private Slurm cluster (scripts/cluster), and runs on it."""

import contextlib
import functools
import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from outlast.run.journal import events as ev
from support.runs import OUTLAST, PATIENCE, Run

SCRIPT = Path(__file__).parents[2] / "scripts/cluster"
QUICK = [
    *("wandb.mode=disabled", "recovery.standby=false", "watchdog.node_seconds=6"),
    *("watchdog.hang_seconds=300", "slurm.poll_seconds=1"),
]


@functools.cache
def why_there_is_no_cluster():
    path = f"{os.environ['PATH']}:/usr/sbin"
    programs = ("slurmctld", "slurmd", "sbatch", "munged", "ip", "pgrep")
    if missing := [name for name in programs if not shutil.which(name, path=path)]:
        return f"{missing[0]} is not installed (see scripts/cluster --help)"
    if os.getuid():
        return "a private Slurm cluster needs root"
    trial = ["unshare", "--net", "--pid", "--mount", "--mount-proc", "--fork", "true"]
    return "namespaces are not allowed here" if subprocess.run(trial).returncode else None


@functools.cache
def why_there_is_no_production_profile():
    done = subprocess.run([SCRIPT, "installed"], capture_output=True, text=True)
    return done.stderr.strip() if done.returncode else None


@contextlib.contextmanager
def start_cluster(nodes=4, conf="", production=False):
    """With `production`, commands run as the ordinary user, except through `admin`."""
    if reason := why_there_is_no_cluster() or (production and why_there_is_no_production_profile()):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    # Not under pytest's folder, which is closed to other users and too long for a socket.
    with tempfile.TemporaryDirectory(prefix="outlast-", dir="/tmp") as name:
        Path(name).chmod(0o755)
        cluster = Cluster(Path(name), nodes, conf, production)
        cluster.do("start")
        try:
            yield cluster
        except BaseException:
            for log in sorted([*cluster.work.rglob("*.log"), *cluster.work.glob("*.out")]):
                print(f"--- {log}", *log.read_text(errors="replace").splitlines()[-40:], sep="\n")
            raise
        finally:
            cluster.do("stop")


class Cluster:
    def __init__(self, folder, nodes, conf, production=False):
        self.user = "trainer" if production else "root"
        self.work, self.history = folder / "work", folder / "work/history"
        self.work.mkdir()
        self.work.chmod(0o777)
        self.environment = os.environ | {
            "CLUSTER_DIR": str(folder / "cluster"),
            "CLUSTER_NODES": str(nodes),
            "CLUSTER_CONF": conf,
            "CLUSTER_PROFILE": "production" if production else "basic",
            "OUTLAST_HISTORY": str(self.history),
            "PATH": f"{Path(OUTLAST).parent}:{os.environ['PATH']}",
        }

    def do(self, *arguments, status=0):
        done = subprocess.run(
            [SCRIPT, *map(str, arguments)],
            env=self.environment,
            cwd=self.work,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return (done.stderr if status else done.stdout).strip()

    def login(self, *command, status=0):
        return self.do("root" if self.user == "root" else "user", *command, status=status)

    def admin(self, *command):
        return self.do("root", *command)

    def sbatch(self, *arguments):
        return self.login("sbatch", "--parsable", *arguments)

    def job(self, job, column):
        return self.login("squeue", "-h", "--states=all", f"--jobs={job}", f"--Format={column}:")

    def jobs(self, states="all"):
        """Without spare jobs, and those that only adjust another's size."""
        return self._jobs(states, lambda name: not re.match("outlast-(resize|spare)-", name))

    def spare_jobs(self, states="pending,running,completing"):
        return self._jobs(states, lambda name: name.startswith("outlast-spare-"))

    def _jobs(self, states, chosen):
        rows = self.login("squeue", "-h", f"--states={states}", "-o%i %j").splitlines()
        pairs = (row.split(maxsplit=1) for row in rows)
        return sorted((job for job, name in pairs if chosen(name)), key=int)

    def occupy(self, nodes, *options):
        job = self.sbatch(f"--nodelist={nodes}", "--exclusive", *options, "--wrap=sleep infinity")
        self.until(lambda: self.job(job, "State") == "RUNNING")
        return job

    def excluded_from(self, job):
        return self.login("squeue", "-h", "--states=all", f"--jobs={job}", "--format=%x")

    def until(self, condition):
        deadline, pause = time.monotonic() + PATIENCE, 0.03
        while not (value := condition()):
            assert time.monotonic() < deadline, "gave up waiting"
            time.sleep(pause)
            pause = min(pause * 1.5, 0.5)
        return value

    def until_empty(self):
        self.until(lambda: not self.login("squeue", "-h"))

    def clear(self):
        self.login("scancel", f"--user={self.user}")
        self.until_empty()


class ClusterRun(Run):
    def __init__(self, cluster, name="run"):
        super().__init__(cluster.work / name)
        self.cluster = cluster

    def arguments(self, *overrides, script=()):
        return ["toy", f"run.dir={self.path}", *QUICK, *overrides, *(script and ["--", *script])]

    def submit(self, *overrides, script=()):
        output = self.cluster.login(OUTLAST, "submit", *self.arguments(*overrides, script=script))
        return re.match(r"Submitted job (\d+)", output)[1]

    def until(self, condition):
        def holds():
            alive = self.cluster.login("squeue", "-h")
            value = condition()
            assert value or alive, "the queue emptied first"
            return value

        return self.cluster.until(holds)

    def until_training(self):
        """In an attempt later than any so far. Gives its job and its nodes."""
        last = max((each.attempt for each in self.events(ev.Step)), default=0)
        self.until_step(attempt=last + 1)
        return self.events(ev.Started)[-1].job, list(self.events(ev.Launched)[-1].pids)

    def until_queued(self):
        self.until(
            lambda: isinstance(last := self.events()[-1], ev.Ended) and last.state == "queued"
        )
        return json.loads((self.path / "submitted.json").read_text())["job"]

    def status(self):
        """On the login node, since it may ask Slurm."""
        return json.loads(self.cluster.login(OUTLAST, "status", self.path, "--json"))

    def story(self):
        return [(each.cause, each.action) for each in self.events(ev.Incident)]

    def notices(self):
        return "\n".join(notice.text for notice in self.events(ev.Notice))
