"""Moving to a full-size job, on a real Slurm: with the toy, and with jobs that only sleep."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from outlast.launch.policy.moving import QueueForecast
from outlast.launch.scheduler import Exclusions
from outlast.launch.slurm.full_size import forecast_full_size
from outlast.run.journal import events as ev
from support.cluster import ClusterRun, start_cluster

pytestmark = pytest.mark.slow

NONE = Exclusions()


def occupy(cluster, nodes, *options):
    job = cluster.sbatch(f"--nodelist={nodes}", "--exclusive", *options, "--wrap=sleep infinity")
    cluster.until(lambda: cluster.job(job, "State") == "RUNNING")
    return job


def start_small(site, *overrides):
    """Starts a run of two nodes on n1. Another job has n2 and n3, and n4 is left out."""
    other = occupy(site.cluster, "n[2-3]", "--time=60")
    site.start("cluster.nodes=2", "cluster.min_nodes=1", *overrides)
    assert site.cluster.job(site.job, "NodeList") == "n1"
    return other


@pytest.mark.timeout(1200)
def test_a_run_that_started_small_trains_until_a_full_size_job_takes_it_over():
    with start_cluster(nodes=3) as cluster:
        run, other = ClusterRun(cluster), occupy(cluster, "n[2-3]")
        first = run.submit(
            *("cluster.nodes=2", "cluster.min_nodes=1", "slurm.replenish=false"),
            "train.steps=100000",
        )
        (move,) = run.until(lambda: run.events(ev.MoveQueued))
        assert (move.wait_limit, cluster.job(move.job, "Dependency")) == (None, "(null)")
        steps = len(run.events(ev.Step))
        run.until(lambda: len(run.events(ev.Step)) > steps + 5)
        assert cluster.jobs("pending") == [move.job]

        cluster.login("scancel", other)
        job, active = run.until_training()
        assert (job, sorted(active)) == (move.job, ["n2", "n3"])
        assert run.story() == [("none", "requeue")]
        numbers = [step.step for step in run.events(ev.Step)]
        assert numbers == list(range(1, len(numbers) + 1))
        turns = [type(each) for each in run.events() if isinstance(each, ev.Started | ev.Ended)]
        assert turns == [ev.Started, ev.Ended, ev.Started]
        cluster.until(lambda: cluster.job(first, "State") == "COMPLETED")

        cluster.login("outlast", "stop", run.path)
        cluster.until_empty()
        assert cluster.jobs() == [other, first, job]


def test_slurm_says_whether_the_job_needs_our_nodes_and_when_the_missing_ones_are_free(empty_site):
    start_small(site := empty_site)
    assert forecast_full_size(site.submission, ["n1"], NONE, True) == QueueForecast(True)
    without_n3 = Exclusions(frozenset({"n3"}))
    for exclude, within_quota in [(without_n3, True), (NONE, False)]:
        forecast = forecast_full_size(site.submission, ["n1"], exclude, within_quota)
        assert not forecast.can_start_beside
        assert 0 < forecast.wait <= 3700  # the other job's hour
    nowhere = Exclusions(frozenset({"n2", "n3"}))
    assert forecast_full_size(site.submission, ["n1"], nowhere, True) == QueueForecast(False)


def test_a_job_that_starts_beside_waits_for_the_run_and_ends_with_it(empty_site):
    other = start_small(site := empty_site)
    chain = site.chain()
    job = chain.queue_full_size(NONE, None)
    assert chain.full_size_state() == "waiting"
    site.cluster.login("scancel", other)
    site.running(job)
    with ThreadPoolExecutor() as pool:
        turn = pool.submit(site.chain(job).await_turn)
        site.cluster.until(lambda: chain.full_size_state() == "started")
        assert not turn.done()
        site.cluster.login("scancel", site.job)  # and no supervisor lives to call the job off
        turn.result()
    assert site.chain(job).is_unwanted()


def test_a_waiting_job_is_the_one_successor_and_settles_for_less_at_this_jobs_end(empty_site):
    start_small(site := empty_site)
    chain = site.chain()
    ahead = chain.queue(NONE)
    withdrawn = chain.queue_full_size(NONE, None)
    chain.withdraw_full_size()
    assert [site.cluster.job(each, "State") for each in (ahead, withdrawn)] == ["CANCELLED"] * 2
    job = chain.queue_full_size(NONE, None)
    assert chain.hand_over(NONE, None) == job
    assert site.jobs("pending") == [job]
    chain.end_job()
    assert site.cluster.job(site.running(job), "NodeList") == "n1"


def test_a_cancelled_full_size_job_does_not_end_the_chain(empty_site):
    start_small(site := empty_site)
    site.cluster.login("scancel", site.chain().queue_full_size(NONE, None))
    assert site.chain().full_size_state() == "cancelled"
    assert [site.chain().hand_over(NONE, None)] == site.jobs("pending")


def test_a_run_that_gave_up_its_nodes_settles_for_fewer_after_the_limit(empty_site):
    start_small(site := empty_site)
    began = int(time.time())
    job = site.chain().queue_full_size(NONE, wait_limit=6)
    assert site.chain().hand_over(NONE, None) == job
    site.chain().end_job()
    assert site.cluster.job(site.running(job), "NodeList") == "n1"
    assert site.cluster.login("date", "+%s", "-d", site.cluster.job(job, "StartTime")) >= str(
        began + 6
    )
