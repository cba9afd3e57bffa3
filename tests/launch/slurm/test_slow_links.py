import pytest

from outlast.run.journal import events as ev
from support.cluster import ClusterRun, start_cluster
from support.runs import OUTLAST, TINY

RATE = "4mbit"


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_a_throttled_link_is_named_and_swapped_and_throttling_every_link_blames_nobody():
    with start_cluster(nodes=4) as cluster:
        run = ClusterRun(cluster)
        job = run.submit(
            *(*TINY, "train.steps=1000000", "cluster.nodes=2", "cluster.spares=2"),
            *("checkpoint.every_steps=1000000", "checkpoint.memory_every_steps=1000000"),
            # Only the throttle is this slow, and not a machine that is busy with other tests.
            *("watchdog.straggler_seconds=4", "watchdog.slowdown_ratio=6"),
            *("watchdog.straggler_ratio=1000", "watchdog.node_seconds=30", "slurm.replenish=false"),
        )
        _, active = run.until_training()
        run.until(lambda: run.events(ev.BestSteps))
        slow = next(node for node in active if node != cluster.job(job, "BatchHost"))
        cluster.do("throttle", slow, RATE)
        _, after = run.until_training()
        assert run.story() == [("straggler", "swap")]
        assert run.events(ev.Incident)[0].nodes == [slow]
        assert slow not in after
        run.until(lambda: run.events(ev.Slowdown)[-1].cause == "over")

        for node in ("n1", "n2", "n3", "n4"):
            cluster.do("throttle", node, RATE)
        assert run.until_training() == (job, after)
        assert run.story()[1:] == [("straggler", "restart")]
        assert "single out none" in run.events(ev.Incident)[1].evidence[-1]
        assert [each.node for each in run.events(ev.NodeExcluded)] == [slow]

        made = [each.step for each in run.events(ev.Step)]
        assert made == list(range(1, len(made) + 1))
        report = cluster.login(OUTLAST, "report", run.path)
        print(report)
        assert f"{slow} reaches at most" in " ".join(report.split())
        cluster.clear()
