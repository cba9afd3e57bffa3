import pytest

from outlast.run.journal import events as ev
from support.checkout import Checkout
from support.cluster import ClusterRun, start_cluster
from support.runs import OUTLAST, SCRIPTS, TINY

pytestmark = pytest.mark.slow

SETTINGS = [*TINY, "train.steps=1000000", "cluster.nodes=2", "slurm.queue_ahead=true"]


def test_new_code_takes_over_in_the_same_job_and_broken_code_does_not():
    with start_cluster(nodes=2) as cluster, ClusterRun(cluster) as run:
        checkout = Checkout(cluster.work / "checkout")

        def ask(*arguments):
            """Gives what the command says, and last its exit status."""
            command = ["env", f"PYTHONPATH={checkout.folder}", OUTLAST, *arguments]
            return cluster.login("sh", "-c", '"$@" 2>&1; echo $?', "sh", *command).strip()

        def output_of(attempt):
            return run.directory.rank_log(attempt, 1).read_text()

        job = run.submit(*SETTINGS)
        run.until_step(3)
        (successor,) = run.until(lambda: cluster.jobs("pending"))

        checkout.in_each_step("raise KeyError('a one-line bug')")
        said = ask("restart", run.path, "train.micro_batch=1")
        assert "a one-line bug" in said
        assert said.endswith("\n1")
        run.until_step(attempt=3)
        assert run.events(ev.Restarted) == []
        assert run.directory.read_settings().train.micro_batch == 2

        checkout.in_each_step("print('a one-line fix')")
        assert ask("restart", run.path, "train.gc_every_steps=7").endswith("\n0")
        (restarted,) = run.events(ev.Restarted)
        first = run.until_step(attempt=4)
        assert (restarted.step + 1, restarted.values) == (first.step, {"train.gc_every_steps": 7})
        assert "a one-line fix" in output_of(4)
        assert run.directory.read_settings().train.gc_every_steps == 7
        old, *_, new = run.events(ev.Restored)
        assert new.source == "memory"
        assert old.software["code"] != new.software["code"] == restarted.software["code"]

        assert [each.job for each in run.events(ev.Started)] == [job]
        steps = [each.step for each in run.events(ev.Step)]
        assert steps == list(range(1, len(steps) + 1))
        incidents = run.events(ev.Incident)
        assert [(each.planned, each.suspect, each.nodes) for each in incidents] == [
            (True, None, [])
        ] * 3
        assert cluster.jobs("pending") == [successor]

        # The job that was queued with the old code runs the new, though no supervisor tells it to.
        host = cluster.job(job, "BatchHost")
        cluster.do("on", host, "kill", "-KILL", run.events(ev.Started)[-1].supervisor.pid)
        assert run.until_training()[0] == successor
        assert "a one-line fix" in output_of(5)
        assert run.events(ev.Started)[-1].settings["train"]["gc_every_steps"] == 7
        cluster.login(OUTLAST, "stop", run.path)
        cluster.until_empty()


def test_an_unchanged_script_trains_on_while_its_next_job_is_staged():
    with start_cluster(nodes=2) as cluster, ClusterRun(cluster) as run:
        script = [SCRIPTS / "steps.py", cluster.work]

        def stage(override, status=0):
            arguments = run.arguments("slurm.queue_ahead=true", override, script=script)
            return cluster.login(OUTLAST, "submit", *arguments, status=status)

        run.submit("slurm.queue_ahead=true", script=script)
        run.until_step()
        (waiting,) = run.until(lambda: cluster.jobs("pending"))
        assert "invalid partition" in stage("slurm.partition=none", status=2).lower()

        stage("slurm.time=77")
        (replaced,) = run.until(lambda: set(cluster.jobs("pending")) - {waiting})
        assert cluster.jobs("pending") == [replaced]
        assert cluster.job(replaced, "TimeLimit") == "1:17:00"
        assert [each.submission for each in run.events(ev.Staged)] == [2]
        assert [each.submission for each in run.events(ev.Launched)] == [1]
        cluster.login(OUTLAST, "stop", run.path)
        cluster.until_empty()
