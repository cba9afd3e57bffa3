"""Megatron training through sbatch, on a real Slurm whose nodes really die."""

import re
import time

import pytest

from outlast.launch.topology.hostlist import expand
from outlast.run.journal import events as ev
from support.cluster import ClusterRun, start_cluster
from support.runs import TINY

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

SETTINGS = [*TINY, "optimizer.lr=1e-4", "checkpoint.every_steps=1000"]
ENDLESS = "train.steps=1000000"


def finish_in_the_next_job(run):
    """How far a run gets between faults depends on the machine, so its end is chosen last."""
    last = run.events(ev.Step)[-1].step + 5
    frozen = run.path / "jobs/0001/settings.yaml"
    frozen.write_text(frozen.read_text().replace("steps: 1000000", f"steps: {last}"))
    return last


def undisturbed(run, ranks, steps):
    size = f"cluster.ranks_per_node={ranks}", f"train.steps={steps}"
    return run.start("toy", *SETTINGS, *size, "recovery.standby=false").finish()


def test_dead_and_drained_nodes_a_dead_batch_host_and_preemption_change_nothing(run):
    with start_cluster(nodes=7, conf="SlurmdTimeout=10") as cluster:
        queued = ClusterRun(cluster)
        first = queued.submit(
            *SETTINGS,
            ENDLESS,
            "cluster.nodes=2",
            "cluster.spares=2",
            "slurm.replenish=false",  # the free nodes are for the jobs that follow
            "checkpoint.memory_every_steps=1",
        )
        _, active = queued.until_training()
        host = cluster.job(first, "BatchHost")
        assert re.search("placed 2 nodes and 2 spares: .* crosses leaf switches", queued.notices())
        assert re.search("all-reduce over 2 ranks: .* through sockets", queued.notices())

        dead = next(node for node in active if node != host)
        cluster.do("kill", dead)
        job, after_swap = queued.until_training()
        assert job == first
        assert [new != old for new, old in zip(after_swap, active, strict=True)] == [
            node == dead for node in active
        ]

        drained = next(node for node in after_swap if node != host)
        cluster.login("scontrol", "update", f"NodeName={drained}", "State=DRAIN", "Reason=firmware")
        assert drained not in queued.until_training()[1]
        assert "the site is draining it: firmware" in queued.notices()

        cluster.do("boot", dead)
        cluster.do("kill", host)
        second, _ = queued.until_training()
        assert second != first
        assert set(expand(cluster.excluded_from(second))) == {dead, host}
        assert not {dead, host} & set(expand(cluster.job(second, "NodeList")))
        assert cluster.login("outlast", "nodes", "exclude-list") == ",".join(sorted([dead, host]))

        everywhere = ["--nodes=5", "--exclusive", f"--exclude={host},{drained}"]
        urgent = cluster.sbatch("--partition=urgent", *everywhere, "--wrap=sleep infinity")
        third = queued.until_queued()
        assert queued.status()["state"] == "queued"
        assert queued.events(ev.Saved)[-1].step == queued.events(ev.Step)[-1].step
        last = finish_in_the_next_job(queued)
        cluster.login("scancel", urgent)
        cluster.until_empty()

        assert queued.status()["state"] == "finished"
        assert [each.job for each in queued.events(ev.Started)] == [first, second, third]
        assert cluster.jobs() == [first, second, urgent, third]
        assert queued.story() == [
            ("node_lost", "swap"),
            ("node_lost", "swap"),
            ("node_lost", "requeue"),
            ("preempted", "requeue"),
        ]
        report = queued.report()
        assert report["seconds"]["queued"] > 0
        assert all(incident["steps_lost"] <= 10 for incident in report["incidents"])
        assert queued.losses() == undisturbed(run, 2, last).losses()
        assert queued.state() == run.state()


def test_a_cut_link_shrinks_the_run_a_mended_one_grows_it_and_the_time_limit_moves_it(run):
    with start_cluster(nodes=4, conf="SlurmdTimeout=3000") as cluster:
        queued = ClusterRun(cluster)
        first = queued.submit(
            *(*SETTINGS, ENDLESS, "cluster.nodes=4", "cluster.min_nodes=1", "slurm.time=2:00:00"),
            *("checkpoint.memory_every_steps=1", "recovery.revive_seconds=2"),
        )
        _, active = queued.until_training()
        cut = next(node for node in active if node != cluster.job(first, "BatchHost"))
        cluster.do("cut", cut)
        queued.until(queued.story)
        cluster.do("mend", cut)
        queued.until_step(attempt=3)
        layouts = [(each.layout, cut in each.pids) for each in queued.events(ev.Launched)]
        assert layouts == [("DP 4", True), ("DP 3", False), ("DP 4", True)]

        cluster.login("scontrol", "update", "NodeName=n[1-4]", "State=DRAIN", "Reason=power")
        queued.until(lambda: "draining 4 of the job's 4 nodes" in queued.notices())
        # The run leaves half of so short a limit for saving, and the other half is over.
        minutes = 2 * int(time.time() - queued.events(ev.Started)[0].t) // 60
        cluster.login("scontrol", "update", f"JobId={first}", f"TimeLimit={max(minutes, 2)}")
        second = queued.until_queued()
        last = finish_in_the_next_job(queued)
        cluster.login("scontrol", "update", f"NodeName={cut}", "State=RESUME")
        cluster.until_empty()

        assert queued.status()["state"] == "finished"
        assert cluster.job(second, "TimeLimit") == "2:00:00"
        assert list(queued.events(ev.Launched)[-1].pids) == [cut]
        assert cluster.login("outlast", "nodes", "exclude-list") == "", "it came back"
        assert queued.story() == [
            ("node_lost", "shrink"),
            ("none", "grow"),
            ("time_limit", "requeue"),
        ]
        assert queued.losses() == pytest.approx(undisturbed(run, 1, last).losses(), abs=1e-4)
