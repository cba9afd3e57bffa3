"""Spare jobs on a real Slurm: Megatron trains on their nodes, and none outlives its run."""

import shutil
import stat
from pathlib import Path

import pytest

from outlast.launch.slurm.spare_jobs import Invitation
from outlast.launch.topology.hostlist import expand
from outlast.run.journal import events as ev
from support.cluster import ClusterRun, start_cluster
from support.runs import SCRIPTS, TINY

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

SETTINGS = [*TINY, "optimizer.lr=1e-4", "checkpoint.every_steps=1000"]
ENDLESS = [*SETTINGS, "train.steps=1000000", "checkpoint.memory_every_steps=1", "cluster.nodes=2"]
on_both_profiles = pytest.mark.parametrize("production", [False, True], ids=["basic", "production"])


def undisturbed_losses(cluster, steps):
    """On the same cluster, since each profile has libraries of its own."""
    run = ClusterRun(cluster, "undisturbed")
    run.submit(*ENDLESS, f"train.steps={steps}")
    run.until(lambda: run.events(ev.Ended))
    return run.losses()


def until_joined(run, count):
    """Gives the node of the spare job that is the `count`th to have passed its checks."""

    def newcomers():
        started = {each.node for each in run.events(ev.SpareJobStarted)}
        return [each.node for each in run.events(ev.NodeJoined) if each.node in started]

    run.until(lambda: len(newcomers()) >= count)
    return newcomers()[count - 1]


def explained_jobs(run):
    """Gives the jobs for whose wait `status` has Slurm's reason, by purpose."""
    return {each["purpose"]: each["job"] for each in run.status()["pending_jobs"] if each["reason"]}


def released(run):
    return [each.node for each in run.events(ev.NodeReleased)]


@on_both_profiles
def test_a_run_with_one_spare_loses_three_nodes_and_ends_at_full_size(production):
    # With a short SlurmdTimeout, Slurm can give up a live node while it waits for a dead one.
    with start_cluster(nodes=6, conf="SlurmdTimeout=3000", production=production) as cluster:

        def set_down(node):
            cluster.admin("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=silent")

        queued = ClusterRun(cluster)
        main = queued.submit(*ENDLESS, "cluster.spares=1", "slurm.time=2:00:00")
        _, active = queued.until_training()
        host = cluster.job(main, "BatchHost")

        drained = next(node for node in active if node != host)
        cluster.admin("scontrol", "update", f"NodeName={drained}", "State=DRAIN", "Reason=repair")
        _, active = queued.until_training()
        first = until_joined(queued, 1)
        queued.until(lambda: released(queued) == [drained])
        assert drained not in expand(cluster.job(main, "NodeList"))

        dead = next(node for node in active if node != host)
        cluster.do("kill", dead)
        assert first in queued.until_training()[1]
        set_down(dead)
        second = until_joined(queued, 2)

        cluster.do("kill", first)
        assert set(queued.until_training()[1]) == {host, second}
        set_down(first)
        queued.until(lambda: set(released(queued)) == {drained, dead, first})
        assert cluster.spare_jobs("pending,running")

        cluster.login("outlast", "stop", queued.path)
        assert cluster.spare_jobs("pending,running") == []
        assert [each.job for each in queued.events(ev.Started)] == [main]
        assert queued.story() == [("node_lost", "swap")] * 3
        assert {each.ranks for each in queued.events(ev.Launched)} == {2}
        losses = queued.losses()
        assert losses == undisturbed_losses(cluster, len(losses))


@on_both_profiles
def test_a_shrunken_run_grows_onto_a_spare_job_and_loses_no_step_to_its_preemption(production):
    with start_cluster(nodes=4, conf="SlurmdTimeout=3000", production=production) as cluster:
        others = cluster.occupy("n[3-4]")
        queued = ClusterRun(cluster)
        # One partition preempts with a warning to the steps, and the other with SIGTERM to all.
        partition = f"slurm.partition={'gentle' if production else 'train'}"
        stays = "slurm.options=[--nodes=2]"  # and so does not move to a full-size job
        main = queued.submit(*ENDLESS, "cluster.min_nodes=1", partition, stays)
        queued.until_training()
        cluster.do("kill", "n2")
        assert queued.until_training() == (main, ["n1"])
        (waiting,) = queued.until(lambda: cluster.spare_jobs("pending"))
        assert cluster.excluded_from(waiting) == "n2"
        queued.until(lambda: explained_jobs(queued).get("spare") == waiting)

        cluster.login("scancel", others)
        newcomer = until_joined(queued, 1)
        assert queued.until_training() == (main, ["n1", newcomer])

        urgent = "--partition=urgent", "--nodelist=n[3-4]", "--exclusive", "--wrap=sleep infinity"
        others = cluster.sbatch(*urgent)
        assert queued.until_training() == (main, ["n1"])
        assert queued.story() == [
            ("node_lost", "shrink"),
            ("none", "grow"),
            ("node_lost", "shrink"),
        ]
        assert queued.events(ev.Incident)[-1].planned
        made = [each.step for each in queued.events(ev.Step) if each.attempt > 1]
        assert made == list(range(made[0], made[-1] + 1))
        assert newcomer not in cluster.login("outlast", "nodes", "exclude-list")

        queued.until(lambda: cluster.spare_jobs("pending") not in ([], [waiting]))
        assert waiting not in cluster.spare_jobs("pending"), "it is not requeued"
        cluster.login("scancel", main)
        cluster.until(lambda: queued.events(ev.Ended))
        assert cluster.spare_jobs("pending,running") == []


@pytest.fixture
def cluster():
    with start_cluster(nodes=3) as cluster:
        shutil.copy(SCRIPTS / "steps.py", cluster.work)
        yield cluster


@pytest.fixture
def small(cluster):
    """A run that began on one node of three, with a spare job that runs and one that waits."""
    run = ClusterRun(cluster)
    on_n2, _ = map(cluster.occupy, ["n2", "n3"])
    run.job = run.submit("cluster.spares=2", script=[cluster.work / "steps.py", cluster.work])
    run.until(lambda: len(cluster.spare_jobs("pending")) == 2)
    cluster.login("scancel", on_n2)
    assert until_joined(run, 1) == "n2"
    run.spare_jobs = cluster.spare_jobs()
    return run


@pytest.mark.parametrize("end", ["finish", "dead_supervisor"])
def test_no_spare_job_outlives_its_supervisor(cluster, small, end):
    if end == "finish":
        (cluster.work / "finish").touch()
    else:
        cluster.do("on", "n1", "kill", "-KILL", small.status()["supervisor_pid"])
    cluster.until(lambda: small.job not in cluster.jobs("running,completing"))
    assert set(small.spare_jobs).isdisjoint(cluster.spare_jobs("pending,running"))
    assert not (small.path / f"jobs/{small.job}-invitation.json").exists()


def test_slurm_stores_no_secret_and_jobs_end_by_themselves_if_nothing_is_left(cluster, small):
    invitation = small.path / f"jobs/{small.job}-invitation.json"
    assert stat.S_IMODE(invitation.stat().st_mode) == 0o600
    secret = Invitation.read(invitation).secret
    forms = secret.hex().encode(), invitation.read_bytes().split(b'"secret":"')[1][:40]
    stored = Path(cluster.environment["CLUSTER_DIR"], "saved").glob("hash.*/job.*/*")
    files = [*stored, *(path for path in small.path.rglob("*.log"))]
    assert any(b"spare_node" in path.read_bytes() for path in files)
    assert not any(form in path.read_bytes() for path in files for form in forms)

    cluster.do("kill", "n1")  # with the supervisor, the batch script and the only sentinel
    cluster.login("scancel", small.job)
    cluster.until(lambda: cluster.spare_jobs() == [])
    assert [cluster.job(job, "State") for job in small.spare_jobs] == ["COMPLETED"] * 2


def test_a_script_is_asked_to_save_when_the_spare_job_that_it_trains_in_ends(cluster):
    run, on_n3 = ClusterRun(cluster), cluster.occupy("n3")
    script = [cluster.work / "steps.py", cluster.work]
    main = run.submit("cluster.nodes=2", "cluster.spares=1", script=script)
    run.until_training()
    cluster.login("scancel", on_n3)
    assert until_joined(run, 1) == "n3"
    cluster.do("kill", "n2")
    assert run.until_training() == (main, ["n1", "n3"])
    cluster.login("scancel", *cluster.spare_jobs("running"))
    run.until(lambda: run.events(ev.Ended))
    assert run.story() == [("node_lost", "swap"), ("preempted", "requeue")]
    assert run.events(ev.Incident)[-1].planned
    assert run.events(ev.Ended)[0].state == "queued"
